# Learning from samples. The policy changes as it goes, so actions are drawn from its current
# probabilities, and only the model's outcomes from alias tables.
#
# Needs random.pxi, tape.pxi.

from libc.math cimport exp
from libc.stdint cimport int32_t, int64_t, uint64_t
from libc.stdlib cimport free
from libc.string cimport memcpy

from fastpg._kernels.common.memory cimport zeroed
from fastpg._kernels.common.rows cimport Rows, accumulate, fill
from fastpg._kernels.common.simd cimport EPS, index, padded
from fastpg._kernels.common.softmax cimport (
    Policy, exponentials, log_partition, logit_gaps, logits_of, mask_of, normalise, softmax,
)
from fastpg._kernels.common.threads cimport Interrupt, stopped

cdef struct LearnModel:
    Policy policy
    Rows observation_matrix, outcomes
    const Slot* observations
    const Slot* moves
    const Slot* starts
    const double* reward  # by outcome
    index n, limit  # limit: the horizon, or the step at which γ^t is negligible
    double gamma, entropy
    bint noisy, ragged

cdef struct LearnJob:
    LearnModel* learn_model
    Rule rule
    double* theta  # (runs, padded size)
    uint64_t* seeds  # (tasks, SEED_WORDS)
    const double* step_sizes
    const int64_t* record_at
    double* snapshots  # (runs, records, size)
    int64_t* endless  # by run: the step at which its episodes did not end, or −1
    index keys  # that each run has in the rule's table, or 0 if they share it
    index runs, group, steps, records, episodes, most, failed
    bint lazily  # work out only the rows of π that the episodes need
    # For the actor–critic:
    Rows critic_features  # value is NULL for a table
    const double* critic_step_sizes
    double* critic  # (runs, padded critic_size)
    double* memory  # (runs, 3): the gain, the state (−1 between episodes) and the time
    index critic_size
    bint average

cdef struct Scratch:
    double *pi
    double *gap
    double *logits
    double *weight


cdef inline index observe(const LearnModel* w, index s, uint64_t random) noexcept nogil:
    cdef const Rows* rows = &w.observation_matrix
    return rows.column[draw(w.observations, span_of(rows.start, s), random) if w.noisy else s]


cdef inline void refresh(
    const LearnModel* w, const double* theta, index o, Scratch* work, double* gap, double* pi
) noexcept nogil:
    """Work out π(·|o)."""
    cdef const double* available = mask_of(&w.policy, o)
    cdef index a, A = w.policy.actions
    logit_gaps(logits_of(&w.policy, theta, o, 1, work.logits), available, A, gap)
    if A > 8:
        exponentials(gap, A, work.weight)
    else:  # the next action waits for these, and here libm's are done sooner
        for a in range(A):
            work.weight[a] = exp(gap[a])
    normalise(work.weight, available, A, pi)


cdef inline index choose(const double* pi, index A, uint64_t random) noexcept nogil:
    cdef double u = uniform(random) * (1 - 4 * EPS * A), below = 0  # so that u < Σ π
    cdef index a, action = 0
    for a in range(A - 1):
        below += pi[a]
        action += u >= below
    return action


cdef inline double entropy_reward(
    const LearnModel* w, const double* gap, const double* pi, index a
) noexcept nogil:
    return w.entropy * (log_partition(pi, 1, w.policy.actions) - gap[a]) if w.entropy else 0


cdef inline void step_logits(
    const LearnModel* w, index o, index A, double* sums, const double* pi, double size,
    double* theta,
) noexcept nogil:
    """theta += size·Σ_a sums[a]·∇ log π(a|o), and clear the sums."""
    cdef const Rows* features = &w.policy.features
    cdef index a
    apply_scores(sums, pi, A)
    for a in range(A):
        sums[a] *= size
    if features.value:
        accumulate(features, features.value, o * A, A, sums, theta)
    for a in range(A):
        if features.value == NULL:
            theta[o * A + a] += sums[a]
        sums[a] = 0


cdef inline index record(
    const LearnJob* job, const double* theta, index first, index count, index t, index done
) noexcept nogil:
    """Keep these runs' thetas if step t is the next to be recorded; return the records done."""
    cdef index run, size = job.learn_model.policy.size
    if done == job.records or job.record_at[done] != t:
        return done
    for run in range(count):
        memcpy(
            job.snapshots + ((first + run) * job.records + done) * size,
            theta + run * padded(size), 8 * size,
        )
    return done + 1


cdef struct Group:
    # Runs of REINFORCE that go in step, so that each hides the others' latency. A run's rows of π
    # and of `sums` lie `cells` apart.
    Scratch work
    Tape tape
    double *theta
    double *sums
    double *carry
    uint64_t* random
    int32_t* at  # each running episode's state
    int32_t* episode
    index *stamp  # the update at which each row of π was last worked out, if only as needed
    index *stale
    index runs, cells, update, touched
    const int64_t* endless
    index first_key, keys
    bint by_pair


cdef inline void act(
    const LearnModel* shared, Group* g, Step* step, index alive, index A, bint simple
) noexcept nogil:
    """Take one step in each running episode. `simple`: π is current, with no noise or entropy."""
    cdef LearnModel w = shared[0]  # which no store can change
    cdef const uint64_t* random = g.random
    cdef index i, s, run, o, a, k, row, O = w.policy.observations
    cdef double reward
    for i in range(alive):
        s, run = g.at[i], g.episode[i] if g.runs > 1 else 0
        o = w.observation_matrix.column[s] if simple else observe(shared, s, random[2 * alive + i])
        row = run * g.cells + o * A
        if not simple and g.stamp != NULL and g.stamp[run * O + o] <= g.update:
            refresh(
                shared, g.theta + run * padded(w.policy.size), o, &g.work,
                g.work.gap + row, g.work.pi + row,
            )
            g.stamp[run * O + o], g.stale[g.touched] = g.update + 1, run * O + o
            g.touched += 1
        a = choose(g.work.pi + row, A, random[i])
        k = draw(w.moves, span_of(w.outcomes.start, s * A + a), random[alive + i])
        reward = w.reward[k]
        if not simple:
            reward += entropy_reward(shared, g.work.gap + row, g.work.pi + row, a)
        step[i] = Step(reward, row + a, s * A + a if g.by_pair else g.first_key + run * g.keys + s)
        g.at[i] = w.outcomes.column[k]


cdef index play(const LearnModel* w, Group* g, uint64_t* seed, Interrupt* interrupt) noexcept nogil:
    """Put one update's episodes on the tape. Returns how many found no room, first in g.episode."""
    cdef index e, s, used, alive = 0, A = w.policy.actions
    cdef Step* step
    cdef bint simple = not (g.stamp != NULL or w.noisy or w.entropy)
    g.touched = g.tape.length = 0
    fill_random(seed, g.random, g.tape.episodes)
    for e in range(g.tape.episodes):
        s, g.carry[e] = draw(w.starts, Span(0, w.n + w.ragged), g.random[e]), 0
        g.at[alive], g.episode[alive] = s, e
        alive += s < w.n and g.endless[e if g.runs > 1 else 0] < 0
    while alive and g.tape.length < w.limit:
        used = extend(&g.tape, alive)
        if used < 0 or stopped(interrupt, 50 * alive):
            return alive
        step = g.tape.steps + used
        fill_random(seed, g.random, (2 + w.noisy) * alive)
        if simple and A == 4:
            act(w, g, step, alive, 4, True)
        elif simple:
            act(w, g, step, alive, A, True)
        else:
            act(w, g, step, alive, A, False)
        if g.tape.ragged:
            alive = drop_ended(&g.tape, g.at, w.n, g.episode, alive)
    return 0


cdef inline void update(const LearnModel* w, Group* g, index A, double step_size) noexcept nogil:
    cdef index i, run, o, O = w.policy.observations, size = padded(w.policy.size)
    for run in range(0 if g.stamp else g.runs):
        for o in range(O):
            i = run * g.cells + o * A
            step_logits(w, o, A, g.sums + i, g.work.pi + i, step_size, g.theta + run * size)
    for i in range(g.touched):
        run, o = g.stale[i] // O, g.stale[i] % O
        step_logits(
            w, o, A, g.sums + run * g.cells + o * A, g.work.pi + run * g.cells + o * A,
            step_size, g.theta + run * size,
        )


cdef void reinforce_task(
    void* argument, index task, index _worker, Interrupt* interrupt
) noexcept nogil:
    cdef LearnJob* job = <LearnJob*>argument
    cdef const LearnModel* w = job.learn_model
    cdef index first = task * job.group, runs = min(job.group, job.runs - first)
    cdef index run, e, unfinished, done = 0
    cdef index O = w.policy.observations, A = w.policy.actions, size = padded(w.policy.size)
    cdef index cells = padded(O * A), table = runs * cells + 4, room = padded(runs * job.episodes)
    # The block also holds a copy of the thetas, so that no two threads write to one cache line.
    cdef index doubles = 4 * table + runs * (size + 2 * O) + padded(A) + 7 * room
    cdef double* block = <double*>zeroed(8 * doubles)
    cdef Group g
    cdef uint64_t[SEED_WORDS] seed
    if block == NULL:
        job.failed = True
        return
    g.work = Scratch(block, block + table, block + 2 * table, block + 4 * table)
    g.sums, g.theta = block + 3 * table, g.work.weight + padded(A)
    g.carry = g.theta + runs * size
    g.random, g.at = <uint64_t*>(g.carry + 2 * room), <int32_t*>(g.carry + 5 * room)
    g.episode, g.stale = <int32_t*>(g.carry + 6 * room), <index*>(g.carry + 7 * room)
    g.stamp = g.stale + runs * O if job.lazily else NULL
    g.tape = new_tape(NULL, job.most, runs * job.episodes, w.ragged)
    g.first_key, g.keys, g.endless = first * job.keys, job.keys, job.endless + first
    g.runs, g.cells, g.by_pair = runs, cells, not job.rule.returns
    memcpy(seed, job.seeds + task * SEED_WORDS, sizeof(seed))
    memcpy(g.theta, job.theta + first * size, 8 * runs * size)

    for g.update in range(job.steps):
        done = record(job, g.theta, first, runs, g.update, done)
        for run in range(0 if g.stamp else runs):
            softmax(
                &w.policy, logits_of(&w.policy, g.theta + run * size, 0, O, g.work.logits),
                g.work.gap + run * cells, g.work.pi + run * cells,
            )
        unfinished = play(w, &g, seed, interrupt)
        if stopped(interrupt, cells):
            break
        credit(&job.rule, &g.tape, g.carry, g.sums)
        for e in range(unfinished):  # their runs stop where they are
            run = g.episode[e] if runs > 1 else 0
            job.endless[first + run] = g.update
            fill(g.sums + run * cells, cells, 0)
        if A == 4:
            update(w, &g, 4, job.step_sizes[g.update] / job.episodes)
        else:
            update(w, &g, A, job.step_sizes[g.update] / job.episodes)
    memcpy(job.theta + first * size, g.theta, 8 * runs * size)
    memcpy(job.seeds + task * SEED_WORDS, seed, sizeof(seed))
    free_tape(&g.tape)
    free(block)
