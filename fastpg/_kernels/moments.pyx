"""The passes of the exact moments that are long enough to need SIMD or threads."""

cimport numpy as cnp
from libc.stdint cimport int32_t, int64_t

from fastpg._kernels.common.memory cimport Memory, data
from fastpg._kernels.common.rows cimport (
    Rows, fill, fill_padded, largest, multiply, row_start, rows_of,
)
from fastpg._kernels.common.simd cimport (
    WIDTH, gather, index, lane_at, lane_sum, lanes, larger, padded, real, smaller, splat,
    vectors_in,
)
from fastpg._kernels.common.threads cimport (
    Interrupt, raise_if_stopped, run_tasks, start_listening, stopped,
)
from fastpg._kernels.common.twofold cimport Twofold, exact_product, lost_in_sum

import numpy as np

cnp.import_array()


cdef inline real residual(real high, real low, real here, real rewards) noexcept nogil:
    """paid + (high + low) − here. The values cancel exactly, so that an offset costs nothing."""
    return ((high - here) + rewards) + (lost_in_sum[real](high, -here) + low)


cdef inline double mean_residual(
    const Rows* outcomes, index pair, const double* rewards, double reward, double gain,
    double here, const double* high, const double* low, double* each,
) noexcept nogil:
    cdef index j, k, first = outcomes.start[pair], last = outcomes.start[pair + 1]
    cdef index vectors = vectors_in(high, last - first)
    cdef const int32_t* column = outcomes.column
    cdef lanes deltas, totals = splat(0)
    cdef double delta, total = 0
    for j in range(vectors):
        k = first + j * WIDTH
        deltas = residual(
            gather(high, column + k), gather(low, column + k), splat(here),
            ((<const lanes*>(rewards + k))[0] if rewards else splat(reward)) - gain,
        )
        totals += (<const lanes*>(outcomes.value + k))[0] * deltas
        if each:
            (<lanes*>(each + k))[0] = deltas
    for k in range(first + vectors * WIDTH, last):
        delta = (rewards[k] if rewards else reward) - gain
        delta = residual(high[column[k]], low[column[k]], here, delta)
        total += outcomes.value[k] * delta
        if each:
            each[k] = delta
    return total + lane_sum(totals)


cdef inline double variance_about(
    double mean, const double* probability, double* x, index count
) noexcept nogil:
    """Replace x by p·(x − mean), and return the variance."""
    cdef index k, vectors = vectors_in(x, count)
    cdef lanes* y = <lanes*>x
    cdef lanes deltas, squares = splat(0)
    cdef double delta, square = 0
    for k in range(vectors):
        deltas = y[k] - mean
        y[k] = (<const lanes*>probability)[k] * deltas
        squares += y[k] * deltas
    for k in range(vectors * WIDTH, count):
        delta = x[k] - mean
        x[k] = probability[k] * delta
        square += x[k] * delta
    return square + lane_sum(squares)


def residuals(
    model,
    double gamma,
    const double[:, :] here not None,
    const double[:, :] ahead not None,
    const double[:] gain,
    const double[:, :] carry=None,
    double[:, ::1] noise=None,
):
    """The mean of δ = r − gain(s) + γ·ahead(s′) − here(s) + carry(s′) for each time and pair.

    With no `gain`, the rewards are left out too.
    Given `noise`, fill it with p·(δ − mean) for each outcome, and return the variances instead.
    """
    cdef Memory memory = Memory()
    cdef Rows outcomes = rows_of(memory, model.outcomes)
    cdef const double* rewards = <double*>data(None if gain is None else model.varying_rewards)
    cdef const double* reward = <double*>data(None if gain is None else model.reward)
    cdef index t, s, i, k, n = model.n, A = model.actions
    cdef double* high = memory.take(n + 1)
    cdef double* low = memory.take(n + 1)
    cdef double* each = NULL
    cdef double[:, ::1] result = np.empty((len(here), n * A))
    cdef double mean
    cdef Twofold later
    cdef Interrupt interrupt
    start_listening(&interrupt)
    with nogil:
        for t in range(here.shape[0]):
            for s in range(n):
                later = exact_product(gamma, ahead[t, s])
                high[s], low[s] = later.high, later.low + (0 if carry is None else carry[t, s])
            if noise is not None:
                each = &noise[t, 0]
            for s in range(n):
                for i in range(s * A, (s + 1) * A):
                    mean = mean_residual(
                        &outcomes, i, rewards, reward[i] if reward else 0, gain[s] if reward else 0,
                        here[t, s], high, low, each,
                    )
                    k = outcomes.start[i]
                    result[t, i] = mean if not each else variance_about(
                        mean, outcomes.value + k, each + k, outcomes.start[i + 1] - k
                    )
            if stopped(&interrupt, 4 * outcomes.start[n * A]):
                break
    raise_if_stopped(&interrupt)
    return np.asarray(result).reshape(-1, n, A)


cdef struct Returns:
    Rows transitions, outcomes
    index n, actions, lags
    bint ends
    const double* negligible
    lanes* scratch
    double* chances
    int64_t* needed


cdef void returns_task(void* job, index task, index worker, Interrupt* interrupt) noexcept nogil:
    """Each lane follows the chance of being in one state k steps later, from every state."""
    cdef const Returns* r = <Returns*>job
    cdef index s, a, k, n = r.n, A = r.actions, length = padded(n + 1), first = task * WIDTH
    cdef lanes* x = r.scratch + 2 * worker * length
    cdef lanes* y = x + length
    cdef lanes chance, most, least
    fill_padded(x, 2 * length)
    for s in range(first, min(first + WIDTH, n)):
        lane_at(x + s, s - first)[0] = 1
    for k in range(r.lags):
        most, least = x[0], splat(0) if r.ends else x[0]
        for s in range(n):
            most, least = larger(x[s], most), smaller(x[s], least)
        most -= least
        if largest(<double*>&most, WIDTH) <= r.negligible[k]:
            return
        for s in range(first, min(first + WIDTH, n)):
            for a in range(s * A, (s + 1) * A):
                multiply(&r.outcomes, r.outcomes.value, a, 1, x, &chance)
                r.chances[k * n * A + a] = lane_at(&chance, s - first)[0]
        r.needed[task] = k + 1
        multiply(&r.transitions, r.transitions.value, 0, n, x, y)
        x, y = y, x
        if stopped(interrupt, 4 * (row_start(&r.transitions, n) + n) + 20):
            return


def return_chances(model, transitions, negligible, index workers):
    """Pr(s_{k+1} = s | s_0 = s, a_0 = a), as (lags, n, A).

    A state's chances are 0 from the lag k at which no start changes them by over negligible[k].
    """
    cdef Memory memory = Memory()
    cdef Returns job
    cdef Interrupt interrupt
    cdef index tasks = (model.n + WIDTH - 1) // WIDTH
    chances, needed = np.zeros((len(negligible), *model.reward.shape)), np.zeros(tasks, np.int64)
    job.transitions, job.outcomes = rows_of(memory, transitions), rows_of(memory, model.outcomes)
    job.n, job.actions, job.lags, job.ends = model.n, model.actions, len(negligible), model.ends
    job.negligible, job.chances = <double*>data(negligible), <double*>data(chances)
    job.scratch = <lanes*>memory.take(2 * workers * padded(job.n + 1) * WIDTH)
    job.needed = <int64_t*>data(needed, cnp.NPY_INT64)
    start_listening(&interrupt)
    with nogil:
        run_tasks(returns_task, &job, tasks, workers, &interrupt)
    raise_if_stopped(&interrupt)
    return chances[: needed.max()]


cdef struct CrossMoments:
    Rows outcomes
    index n, actions, steps
    double weight, coupling, cross_discount
    const double* flow  # by outcome: π·Pr
    const double* drift_flow  # (T, outcomes): E[ε] over each outcome, times its flow
    const double* noise
    const double* terms  # (5, T, n·A): the sources of m and x; by_mean, by_noise and by_cross
    lanes* scratch
    double* sums


cdef inline void step_cross_moments(
    const CrossMoments* e, const double* drift_flow, const lanes* later, lanes* now
) noexcept nogil:
    """m and x, which alternate, one step earlier and before their sources."""
    cdef const int32_t* column = e.outcomes.column
    cdef const double* flow = e.flow
    cdef index s, k, A = e.actions
    cdef lanes m, x, coupled
    for s in range(e.n):
        m = x = coupled = splat(0)
        for k in range(e.outcomes.start[s * A], e.outcomes.start[(s + 1) * A]):
            m += flow[k] * later[2 * column[k]]
            coupled += drift_flow[k] * later[2 * column[k]]
            x += flow[k] * later[2 * column[k] + 1]
        now[2 * s], now[2 * s + 1] = m * e.weight, coupled * e.coupling + x * e.cross_discount


cdef void cross_moments_task(
    void* job, index task, index worker, Interrupt* interrupt
) noexcept nogil:
    """Each lane carries m and x for one entry of theta, which only its own state's steps meet."""
    cdef const CrossMoments* e = <CrossMoments*>job
    cdef index t, cell, a, k, s, lane, pair, A = e.actions, pairs = e.n * A
    cdef index count = e.outcomes.start[pairs], apart = e.steps * pairs
    cdef lanes* later = e.scratch + 4 * worker * (e.n + 1)
    cdef lanes* now = later + 2 * (e.n + 1)
    cdef const double* term
    cdef const double* ahead
    cdef double total
    fill(later, 4 * (e.n + 1), 0)
    for t in range(e.steps - 1, -1, -1):
        step_cross_moments(e, e.drift_flow + t * count, later, now)
        term = e.terms + t * pairs
        for cell in range(task * WIDTH, min((task + 1) * WIDTH, pairs)):
            s, lane = cell // A, cell - task * WIDTH
            lane_at(now + 2 * s, lane)[0] += term[cell]
            lane_at(now + 2 * s + 1, lane)[0] += term[apart + cell]
            for a in range(A):
                pair, total = s * A + a, 0
                for k in range(e.outcomes.start[pair], e.outcomes.start[pair + 1]):
                    ahead = lane_at(later + 2 * e.outcomes.column[k], lane)
                    total += term[3 * apart + pair] * e.noise[t * count + k] * ahead[0]
                    total += e.outcomes.value[k] * (
                        term[2 * apart + pair] * ahead[0] + term[4 * apart + pair] * ahead[WIDTH]
                    )
                e.sums[cell * A + a] += total
        later, now = now, later
        if stopped(interrupt, 12 * count + 50):
            return


def cross_moments(model, flow, drift_flow, noise, terms, discounts, index workers):
    """Σ_t by_mean·E[m′] + by_noise·E[η·m′] + by_cross·E[x′] over a horizon, as (n, A, A).

    Entry (s, b, a) is that of theta's entry (s, b), after action a in state s.
    """
    cdef Memory memory = Memory()
    cdef CrossMoments job
    cdef Interrupt interrupt
    sums = np.zeros((model.n, model.actions, model.actions))
    job.outcomes = rows_of(memory, model.outcomes)
    job.n, job.actions, job.steps = model.n, model.actions, len(noise)
    job.weight, job.coupling, job.cross_discount = discounts
    job.flow, job.drift_flow = <double*>data(flow), <double*>data(drift_flow)
    job.noise, job.terms, job.sums = <double*>data(noise), <double*>data(terms), <double*>data(sums)
    job.scratch = <lanes*>memory.take(4 * workers * (job.n + 1) * WIDTH)
    start_listening(&interrupt)
    with nogil:
        run_tasks(
            cross_moments_task, &job, (job.n * job.actions + WIDTH - 1) // WIDTH, workers,
            &interrupt,
        )
    raise_if_stopped(&interrupt)
    return sums
