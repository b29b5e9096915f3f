# The fast path over a finite horizon: one sweep forward for d_t, and one back for v_t.
#
# v_t is kept as a level plus differences u, centred afresh at each step, with a running bound e
# on the error of u. `pairs` sums d_t(s)·u_{t+1}(s′) over time on the pattern of the flows, so
# that the actions are visited once and not at every step.

cdef double settled_rate(
    const double* before, const double* after, index length, double noise
) noexcept nogil:
    """The factor by which one step scaled every entry, to within `noise`; or 0 if there is none.

    The flows are not negative, so k more steps then scale them by its k-th power, to k·noise.
    """
    cdef double rate = summed(after, length) / summed(before, length)
    cdef index s
    for s in range(length):
        if not fabs(after[s] - rate * before[s]) <= noise * after[s]:
            return 0
    return rate


cdef real sweep_forward(
    const Model* m, Work* w, real* occupancy, real rounding, Interrupt* interrupt
) noexcept nogil:
    """Set each step's visits, the occupancy and J, and return the visits' relative error."""
    cdef real* d = <real*>w.visits
    cdef double rate = 0, noise = 2 * m.rounding * EPS
    cdef index s, t
    memset(w.anchored, 0, m.n)
    factor(m, w, <real*>w.leak, m.gamma, 1 - m.gamma, interrupt)
    fill_padded(d, m.length)
    for s in range(m.n):
        d[s] = constant(d, m.start[s])
    memcpy(occupancy, d, m.length * sizeof(real))
    for t in range(1, m.horizon):
        fill_padded(d + m.length, m.length)
        if rate:
            axpy(constant(d, rate), d, d + m.length, m.length)
        else:
            accumulate(&m.pattern, <real*>w.flow, 0, m.n, d, d + m.length)
        d += m.length
        d[m.n] = constant(d, 0)
        add_vector(d, occupancy, m.length)
        if real is double:
            if not rate and t % 4 == 0 and m.horizon * noise <= TOLERANCE / 10:
                rate = settled_rate(d - m.length, d, m.length, noise)
        if stopped(interrupt, row_start(&m.pattern, m.n) + 20):
            break
    # On average, a scaled visit lies at most this many steps past the last product.
    cdef double steps = min(<double>m.horizon, 1 / (1 - rate + TINY)) if rate < 1 else m.horizon
    cdef real error = rounding + summed(occupancy, m.length) * EPS + (rate > 0) * steps * noise
    for s in range(m.n):
        (<real*>w.d_error)[s] = occupancy[s] * error
    report_objective(m, w, occupancy, <real*>w.d_error)
    return error


cdef inline void step_back_sparse(
    const Model* m, Work* w, const real* d, const real* u, real* earlier
) noexcept nogil:
    cdef const real* flow = <real*>w.flow
    cdef real* pairs = <real*>w.pairs
    cdef const int32_t* column = m.pattern.column
    cdef lanes total, ahead
    cdef real value, weight
    cdef index s, k, last, step = WIDTH // lane_count(d)
    for s in range(m.n):
        total, weight, k, last = splat(0), d[s], m.pattern.start[s], m.pattern.start[s + 1]
        while k + step <= last:
            if real is double:
                ahead = gather(u, column + k)
            else:
                ahead = u[column[k]]
            total += (<const lanes*>(flow + k))[0] * ahead
            (<lanes*>(pairs + k))[0] += weight * ahead
            k += step
        if real is double:
            value = 0
            for k in range(k, last):
                value += flow[k] * u[column[k]]
                pairs[k] += weight * u[column[k]]
            earlier[s] = lane_sum(total) + value
        else:
            earlier[s] = total


cdef inline void step_back_dense(
    const Model* m, Work* w, index t, real* earlier, index first, index last
) noexcept nogil:
    """As above for these states, with `pairs` brought up to date at every fourth step."""
    cdef const real* d = <real*>w.visits + t * m.length
    cdef const real* ring = <real*>w.local
    cdef real[4] weight
    cdef index s, i
    for s in range(first, first if t % 4 else last):
        for i in range(4):
            weight[i] = d[i * m.length + s] if t + i < m.horizon else constant(d, 0)
        axpy4(<real*>weight, ring, m.length, <real*>w.pairs + s * m.width, m.width)
    multiply(
        &m.pattern, <real*>w.flow, first, last - first, ring + t % 4 * m.length, earlier + first
    )


cdef struct StepBack:
    const Model* m
    Work* w
    index t

cdef enum:
    ROWS_IN_TASK = 64
    SHARED_STEP = 700  # the fewest dense states whose step repays starting a thread


cdef void step_back_part(void* job, index part, index _worker, Interrupt* _watch) noexcept nogil:
    cdef StepBack* p = <StepBack*>job
    cdef index first = part * ROWS_IN_TASK
    step_back_dense(p.m, p.w, p.t, p.w.v, first, min(first + ROWS_IN_TASK, p.m.n))


cdef void evaluate_horizon(
    const Model* m, Work* w, real rounding, Wanted wanted, Interrupt* interrupt
) noexcept nogil:
    cdef real* occupancy = <real*>w.d
    sweep_forward(m, w, occupancy, rounding, interrupt)
    if wanted == OBJECTIVE_ONLY or interrupt.halted:
        return

    cdef index s, a, t, n = m.n, A = m.actions, length = m.length
    cdef real* ring = <real*>w.local  # u_{t+1} is row t % 4
    cdef real* e = ring + 4 * length
    cdef real* error = e + length
    cdef real* earlier = <real*>w.v
    cdef real* worst = <real*>w.v_error
    cdef real* reward = <real*>w.reward
    cdef real* size = <real*>w.reward_size
    cdef real* d
    cdef real* u
    cdef StepBack job
    cdef real level = constant(ring, 0), level_error = level, shift
    fill_padded(ring, 6 * length)
    fill_padded(worst, length)
    fill(<real*>w.pairs, row_start(&m.pattern, n), 0)
    for t in range(m.horizon - 1, -1, -1):
        d = <real*>w.visits + t * length
        for s in range(n + 1):
            worst[s] = larger(e[s], worst[s])
        if m.pattern.width >= SHARED_STEP and w.threads > 1:
            job = StepBack(m, w, t)
            run_tasks(step_back_part, &job, (n - 1) // ROWS_IN_TASK + 1, w.threads, interrupt)
        elif m.pattern.width:
            step_back_dense(m, w, t, earlier, 0, n)
        else:
            step_back_sparse(m, w, d, ring + t % 4 * length, earlier)
        if m.even:  # the largest error will do for all states, and is cheaper
            shift = largest(e, length) * m.gamma
            for s in range(n):
                error[s] = shift
        else:
            multiply(&m.pattern, <real*>w.flow, 0, n, e, error)
        add_vector(reward, earlier, length)
        shift = constant(d, 0)
        if not w.history:  # centring helps the differences, but would drown a small value
            shift = dot(d, earlier, length) * reciprocal(summed(d, length) + TINY)
        level = level * m.gamma + shift + m.offset
        level_error = level_error * m.gamma + magnitude(level) * (2 * EPS)
        u = ring + (t + 3) % 4 * length
        for s in range(n):
            u[s] = earlier[s] - shift
            e[s] = error[s] + (size[s] + magnitude(u[s])) * rounding
        if m.ends:
            u[n], e[n] = -level, level_error + magnitude(level) * rounding
        if w.history:
            for s in range(n):
                (<real*>w.history)[t * n + s] = u[s] + level
        if stopped(interrupt, 3 * row_start(&m.pattern, n) + 50):
            return

    cdef real* q = <real*>w.q
    for s in range(n):
        u = <real*>w.pairs + row_start(&m.pattern, s)
        multiply(&m.slots, m.slots.value, s * A, A, u, q + s * A)
        shift = reciprocal(occupancy[s] + TINY) * m.gamma
        for a in range(s * A, (s + 1) * A):
            q[a] = q[a] * shift + m.offset_rewards[a]
    set_gradient(m, w, occupancy, worst, rounding)
