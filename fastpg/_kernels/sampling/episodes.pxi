# Episodes of one fixed policy. Each state has an alias table over its actions' outcomes, so that a
# step is one random number and one lookup, and a cohort's lookups overlap.
#
# Needs random.pxi, tape.pxi.

cimport numpy as cnp
from libc.stdint cimport int32_t, int64_t, uint16_t, uint32_t, uint64_t, uint8_t
from libc.stdlib cimport free
from libc.string cimport memcpy

from fastpg._kernels.common.memory cimport Memory, data, zeroed
from fastpg._kernels.common.simd cimport index, padded
from fastpg._kernels.common.softmax cimport Policy, policy_of, pull_back
from fastpg._kernels.common.threads cimport (
    Interrupt, Task, raise_if_stopped, run_tasks, start_listening, stopped,
)

import numpy as np

# A Slot that holds all that the next step needs. The narrow kind leaves more of the cache.
cdef struct NarrowAliasSlot:
    uint64_t threshold
    uint16_t[2] kind, next

cdef struct WideAliasSlot:
    uint64_t threshold
    uint32_t[2] kind, next

ctypedef fused AliasSlot:
    NarrowAliasSlot
    WideAliasSlot

cdef struct SamplerTables:
    Policy policy
    const double* pi
    const double* bonus  # −τ·log π(a|o), or NULL
    Step* steps  # one for each pair, or for each outcome where they differ within a pair
    void* alias
    const Span* spans  # each state's forks
    const Slot* starts
    # With noisy observations a step's cell is its pair, and the observation is drawn given that.
    const Slot* posterior
    const int64_t* posterior_start
    const int32_t* posterior_cell
    index n, limit, cohort, most
    bint ragged, narrow

cdef struct Cohort:
    Tape tape
    uint64_t[SEED_WORDS] seed
    uint64_t* random
    int32_t* at
    int32_t* episode
    int32_t* origin
    uint32_t* kind
    double* carry

cdef struct Blocks:
    const SamplerTables* sampler
    const uint64_t* seeds
    const int64_t* first  # each block's first episode
    index failed
    # For an estimate:
    Rule rule
    double* rows  # for each block: the sum of its estimates, of its returns and of its steps
    # For trajectories:
    int64_t* place  # by episode: its length; or, when there are columns, its first step
    int32_t* columns[4]  # states, observations and actions by step; the last state by episode
    double* rewards
    uint8_t* running
    const int32_t* label
    const int32_t* arrival


cdef Slot* start_alias(Memory memory, start, bint ragged) except NULL:
    """Over the n states and, if lengths can differ, an empty episode."""
    weights = np.append(start, max(1 - start.sum(), 0)) if ragged else start
    return alias_of(memory, np.array([0, len(weights)], np.int64), weights)


cdef bint open_cohort(const SamplerTables* sampler, const uint64_t* seed, Cohort* c) noexcept nogil:
    cdef index room = padded(sampler.cohort)
    c.tape = new_tape(
        NULL if sampler.posterior_cell else sampler.steps, sampler.most, 0, sampler.ragged
    )
    memcpy(c.seed, seed, sizeof(c.seed))
    c.random = <uint64_t*>zeroed(8 * 5 * room)
    c.at, c.carry = <int32_t*>(c.random + room), <double*>(c.random + 2 * room)
    c.episode = <int32_t*>(c.random + 4 * room)
    c.origin, c.kind = c.episode + room, <uint32_t*>c.at + room
    return c.random != NULL


cdef void close_cohort(Cohort* c) noexcept nogil:
    free_tape(&c.tape)
    free(c.random)


cdef void advance(
    const SamplerTables* sampler, const AliasSlot* alias, Cohort* c, uint32_t* kind, index count
) noexcept nogil:
    """Take one step in each running episode."""
    cdef const Span* spans = sampler.spans
    cdef const uint64_t* random = c.random
    cdef int32_t* at = c.at
    cdef const AliasSlot* slot
    cdef uint64_t coin
    cdef index i, side
    fill_random(c.seed, c.random, count)
    for i in range(count):
        slot = alias + spans[at[i]].first + wide_product(random[i], spans[at[i]].count, &coin)
        side = coin < slot.threshold
        at[i], kind[i] = slot.next[side], slot.kind[side]


cdef void observe_steps(
    const SamplerTables* sampler, Cohort* c, Step* step, index count
) noexcept nogil:
    """Draw the observations behind the latest actions."""
    cdef index i
    fill_random(c.seed, c.random, count)
    for i in range(count):
        step[i] = sampler.steps[c.kind[i]]
        step[i].cell = sampler.posterior_cell[
            draw(sampler.posterior, span_of(sampler.posterior_start, step[i].cell), c.random[i])
        ]
        if sampler.bonus:
            step[i].reward += sampler.bonus[step[i].cell]


cdef index roll_out(
    const SamplerTables* sampler, Cohort* c, index episodes, Interrupt* interrupt
) noexcept nogil:
    """Fill the tape. Returns the episodes that were cut short, which lead c.episode; or −1."""
    cdef index e, used, alive = 0
    cdef uint32_t* kind
    c.tape.length, c.tape.episodes = 0, episodes
    fill_random(c.seed, c.random, episodes)
    for e in range(episodes):
        c.origin[e] = draw(sampler.starts, Span(0, sampler.n + sampler.ragged), c.random[e])
        c.carry[e] = 0
        c.at[alive], c.episode[alive] = c.origin[e], e
        alive += c.origin[e] < sampler.n
    while alive and c.tape.length < sampler.limit:
        used = extend(&c.tape, alive)
        if used < 0 or stopped(interrupt, 10 * alive + 20):
            return -1
        kind = c.kind if sampler.posterior_cell else c.tape.kind + used
        if sampler.narrow:
            advance(sampler, <NarrowAliasSlot*>sampler.alias, c, kind, alive)
        else:
            advance(sampler, <WideAliasSlot*>sampler.alias, c, kind, alive)
        if sampler.posterior_cell:
            observe_steps(sampler, c, c.tape.steps + used, alive)
        if sampler.ragged:
            alive = drop_ended(&c.tape, c.at, sampler.n, c.episode, alive)
    return alive


cdef void finish_gradient(
    const Policy* policy, const double* pi, double* sums, double* scratch, double* gradient
) noexcept nogil:
    cdef index o, A = policy.actions
    for o in range(policy.observations):
        apply_scores(sums + o * A, pi + o * A, A)
        apply_scores(sums + o * A, pi + o * A, A)  # this restores what 1 − π lost to rounding
    if policy.features.value:
        pull_back(policy, sums, scratch)
    memcpy(gradient, scratch if policy.features.value else sums, 8 * policy.size)


cdef void estimate_task(
    void* argument, index block, index _worker, Interrupt* interrupt
) noexcept nogil:
    cdef Blocks* job = <Blocks*>argument
    cdef const SamplerTables* sampler = job.sampler
    cdef const Policy* policy = &sampler.policy
    cdef index cells = policy.observations * policy.actions, count
    cdef index left = job.first[block + 1] - job.first[block]
    cdef index spare = padded(policy.size) if policy.features.value else 0
    cdef double* sums = <double*>zeroed(8 * (cells + spare))
    cdef double objective = 0, steps = 0
    cdef double* row = job.rows + block * (policy.size + 2)
    cdef Cohort c
    if open_cohort(sampler, job.seeds + block * SEED_WORDS, &c) and sums:
        while left:
            count = min(left, padded(left // ((left + sampler.cohort - 1) // sampler.cohort)))
            if roll_out(sampler, &c, count, interrupt) < 0 or stopped(interrupt, 10 * count):
                break
            objective += credit(&job.rule, &c.tape, c.carry, sums)
            steps += c.tape.first[min(c.tape.length, job.rule.scored)] if c.tape.length else 0
            left -= count
        finish_gradient(policy, sampler.pi, sums, sums + cells, row)
    row[policy.size], row[policy.size + 1] = objective, steps
    if left:
        job.failed = True
    close_cohort(&c)
    free(sums)


cdef void write_out(const Blocks* job, Cohort* c, index base, index running) noexcept nogil:
    """Turn a tape whose keys are outcomes into whole episodes, or only count their steps."""
    cdef const Tape* tape = &c.tape
    cdef index t, k, e, i
    cdef uint32_t cell, A = job.sampler.policy.actions
    cdef int32_t* state = job.columns[3] + base
    for e in range(tape.episodes if job.rewards else 0):
        state[e] = job.label[c.origin[e]]
    for t in range(tape.length):
        for k in range(tape.first[t], tape.first[t + 1]):
            e = tape.episode[k] if tape.ragged else k - tape.first[t]
            if job.rewards == NULL:
                job.place[base + e] += 1
                continue
            i, cell = job.place[base + e] + t, step_at(tape, k).cell
            job.columns[0][i], job.columns[1][i], job.columns[2][i] = state[e], cell // A, cell % A
            job.rewards[i], state[e] = step_at(tape, k).reward, job.arrival[step_at(tape, k).key]
    for i in range(running if job.rewards else 0):
        job.running[base + c.episode[i]] = True


cdef void sample_task(
    void* argument, index block, index _worker, Interrupt* interrupt
) noexcept nogil:
    cdef Blocks* job = <Blocks*>argument
    cdef index count, running, base = job.first[block], last = job.first[block + 1]
    cdef Cohort c
    if open_cohort(job.sampler, job.seeds + block * SEED_WORDS, &c):
        while base < last:
            count = min(job.sampler.cohort, last - base)
            running = roll_out(job.sampler, &c, count, interrupt)
            if running < 0:
                break
            write_out(job, &c, base, running)
            base += count
    if base < last:
        job.failed = True
    close_cohort(&c)


cdef void set_alias_slots(
    AliasSlot* alias, const Slot* slots, const uint32_t[::1] kind, const int32_t[::1] target
) noexcept:
    cdef index k, side
    for k in range(target.shape[0]):
        alias[k].threshold = slots[k].threshold
        for side in range(2):
            alias[k].kind[side] = kind[slots[k].entry[side]]
            alias[k].next[side] = target[slots[k].entry[side]]


cdef class Sampler:
    """One policy's tables. A step's key is its "state", its "pair" or its "outcome"."""

    cdef SamplerTables sampler
    cdef Memory memory

    def __init__(self, model, table, start, pi, action_probabilities, bonus, posterior, key, plan):
        cdef SamplerTables* sampler = &self.sampler
        cdef Memory memory = Memory()
        self.memory, sampler.policy, sampler.n = memory, policy_of(memory, table), model.n
        sampler.pi, sampler.bonus = <double*>memory.hold(pi), <double*>memory.hold(bonus)
        sampler.starts = start_alias(memory, start, plan.ragged)
        self.set_steps(model, action_probabilities, key)
        if model.noisy:
            sampler.posterior = alias_of(memory, posterior.start, posterior.value)
            sampler.posterior_start = <int64_t*>memory.hold(posterior.start, cnp.NPY_INT64)
            sampler.posterior_cell = <int32_t*>memory.hold(posterior.column, cnp.NPY_INT32)
        sampler.limit, sampler.cohort = plan.limit, plan.cohort
        sampler.most, sampler.ragged = plan.most, plan.ragged

    cdef int set_steps(self, model, const double[:, ::1] share, str key) except -1:
        """List the kinds of step, and give each state an alias table over its outcomes."""
        cdef SamplerTables* sampler = &self.sampler
        cdef Memory memory = self.memory
        cdef const int64_t[::1] first = model.outcomes.start
        cdef const int32_t[::1] target = model.outcomes.column
        cdef const int32_t[::1] seen = model.observation_matrix.column
        cdef const double[::1] probability = model.outcomes.value
        cdef const double[::1] by_outcome = model.varying_rewards
        cdef const double[:, ::1] by_pair = model.reward
        cdef double[::1] weight = np.empty(len(target))
        cdef uint32_t[::1] kind = np.empty(len(target), np.uint32)
        cdef index s, a, k, pair, cell, n = model.n, A = model.actions
        cdef int keyed = ["state", "pair", "outcome"].index(key)
        cdef bint noisy = model.noisy, varies = by_outcome is not None, each = varies or keyed == 2
        cdef Step* steps = <Step*>memory.take(2 * (len(target) if each else n * A))
        cdef Span* spans = <Span*>memory.take(n)
        with nogil:
            for s in range(n):
                spans[s] = Span(first[s * A], first[(s + 1) * A] - first[s * A])
                for a in range(A):
                    pair = s * A + a
                    cell = pair if noisy else seen[s] * A + a
                    for k in range(first[pair], first[pair + 1]):
                        weight[k], kind[k] = share[s, a] * probability[k], k if each else pair
                        steps[kind[k]] = Step(
                            (by_outcome[k] if varies else by_pair[s, a])
                            + (sampler.bonus[cell] if sampler.bonus != NULL and not noisy else 0),
                            cell,
                            s if keyed == 0 else pair if keyed == 1 else k,
                        )
        cdef Memory scratch = Memory()
        cdef const Slot* slots = alias_of(scratch, model.outcomes.start[::A].copy(), weight)
        sampler.narrow = (len(target) if each else n * A) < 2**16
        sampler.alias = memory.take((3 - sampler.narrow) * len(target))
        if sampler.narrow:
            set_alias_slots(<NarrowAliasSlot*>sampler.alias, slots, kind, target)
        else:
            set_alias_slots(<WideAliasSlot*>sampler.alias, slots, kind, target)
        sampler.steps, sampler.spans = steps, spans
        return 0

    cdef int run(self, Task task, Blocks* job, seeds, first, index workers) except -1:
        cdef index blocks = len(seeds)
        cdef Interrupt interrupt
        job.sampler, job.failed = &self.sampler, False
        job.seeds = <uint64_t*>data(seeds, cnp.NPY_UINT64)
        job.first = <int64_t*>data(first, cnp.NPY_INT64)
        start_listening(&interrupt)
        with nogil:
            run_tasks(task, job, blocks, workers, &interrupt)
        raise_if_stopped(&interrupt)
        if job.failed:
            raise MemoryError
        return 0

    def estimate(self, seeds, first, index workers, rule, index scored):
        """For each block, a row: the sum of its estimates, then of its returns and its steps."""
        cdef Blocks job
        cdef Memory memory = Memory()
        rows = np.empty((len(seeds), self.sampler.policy.size + 2))
        job.rule, job.rows = rule_of(memory, rule, scored), <double*>data(rows)
        self.run(estimate_task, &job, seeds, first, workers)
        return rows

    def lengths(self, seeds, first, index workers):
        """The lengths of the episodes that `episodes` will give for these seeds."""
        cdef Blocks job
        lengths = np.zeros(first[len(seeds)], np.int64)
        job.place, job.rewards, job.columns[3] = <int64_t*>data(lengths, cnp.NPY_INT64), NULL, NULL
        self.run(sample_task, &job, seeds, first, workers)
        return lengths

    def episodes(self, seeds, first, index workers, place, label, arrival):
        """States, observations, actions, last states, rewards, and which episodes were cut short.

        Episode e fills place[e] to place[e + 1]. `label` names the n + 1 starts, and `arrival`
        the state that each outcome reaches.
        """
        cdef Blocks job
        cdef index i, count = len(place) - 1
        columns = [np.empty(size, np.int32) for size in [place[count]] * 3 + [count]]
        rewards, running = np.empty(place[count]), np.zeros(count, bool)
        for i in range(4):
            job.columns[i] = <int32_t*>data(columns[i], cnp.NPY_INT32)
        job.place, job.rewards = <int64_t*>data(place, cnp.NPY_INT64), <double*>data(rewards)
        job.running = <uint8_t*>data(running, cnp.NPY_BOOL)
        job.label = <int32_t*>data(label, cnp.NPY_INT32)
        job.arrival = <int32_t*>data(arrival, cnp.NPY_INT32)
        self.run(sample_task, &job, seeds, first, workers)
        return *columns, rewards, running
