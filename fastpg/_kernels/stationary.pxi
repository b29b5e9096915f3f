# The fast path without a horizon: factor M = I − γ·P_π, and solve M·v = r and Mᵀ·d = start.
#
# Under average reward, M is made regular by an anchor: a state that absorbs whatever reaches it.

cdef struct Pass:
    const Model* m
    Work* w
    index parts
    double rounding, level


cdef inline void assemble_rows(
    const Model* m, Work* w, real* leak, index A, index first, index last
) noexcept nogil:
    cdef index s, length, stride = front_stride(leak, m.width)
    cdef double discount
    cdef real* row
    for s in range(first, last):
        mix_rewards(m, w, <real*>w.reward, A, s)
        discount = 0 if w.anchored[s] else w.discount
        leak[s] = constant(leak, 1 - discount)
        if is_one_front(m):
            row = <real*>w.factors + s * stride
            set_flow(m, w, &m.moves, A, s, discount, row, m.width)
            (<lanes*>(row + m.width))[0] = splat(0)
            row[m.width] = leak[s]
        else:
            length = row_start(&m.pattern, s + 1) - row_start(&m.pattern, s)
            row = <real*>w.flow + row_start(&m.pattern, s)
            set_flow(m, w, &m.slots, A, s, discount, row, length)
            if real is double:
                if m.budget:
                    set_pivot(m, w, s, row)


cdef inline void set_pivot(const Model* m, Work* w, index s, double* row) noexcept nogil:
    """Move a row's exit into the leak, drop its self-loop, and sum what is left."""
    cdef index k, first = row_start(&m.pattern, s)
    cdef double total = 0
    if m.pattern.width:
        if m.ends:
            w.leak[s] += row[m.n]
            row[m.n] = 0
        row[s] = 0
        total = summed(row, m.width)
    else:
        for k in range(m.pattern.start[s + 1] - first):
            if m.pattern.column[first + k] == m.n:
                w.leak[s] += row[k]
                row[k] = 0
            elif m.pattern.column[first + k] == s:
                row[k] = 0
            total += row[k]
    w.pivot[s] = total + w.leak[s]


cdef void assemble(const Model* m, Work* w, real* leak, index first, index last) noexcept nogil:
    if m.actions == 4:
        assemble_rows(m, w, leak, 4, first, last)
    elif m.actions == 2:
        assemble_rows(m, w, leak, 2, first, last)
    else:
        assemble_rows(m, w, leak, m.actions, first, last)


cdef void assemble_part(void* job, index part, index _worker, Watch* _watch) noexcept nogil:
    cdef Pass* p = <Pass*>job
    assemble(p.m, p.w, p.w.leak, p.m.n * part // p.parts, p.m.n * (part + 1) // p.parts)


cdef void factor(const Model* m, Work* w, real* leak, double discount, Watch* watch) noexcept nogil:
    """Form the flows at this discount, and factor them if the solver is a direct one."""
    cdef index s, stride = front_stride(leak, m.width)
    cdef real* factors = <real*>w.factors
    cdef Pass job = Pass(m, w, 8 * w.threads, 0, 0)
    w.discount = discount
    if w.threads > 1:
        run_tasks(assemble_part, &job, job.parts, w.threads, watch)
    else:
        assemble(m, w, leak, 0, m.n)
    if is_one_front(m):
        for s in range(m.n, m.width):  # the end of the episode, and padding
            fill_padded(factors + s * stride, stride)
            factors[s * stride + m.width] = constant(leak, 1)
        eliminate(factors, m.width, m.width, watch)
    elif m.fronts.count:
        eliminate_fronts(
            &m.fronts, m.n, <real*>w.flow, leak, factors, <real*>w.stack, w.waiting, watch
        )
    if watch.halted:
        w.discount = -1


cdef void solve(const Model* m, Work* w, bint transposed, real* x) noexcept nogil:
    """x ← M⁻¹ x, or M⁻ᵀ x, from the factors."""
    cdef const real* factors = <real*>w.factors
    if m.fronts.count:
        solve_fronts(
            &m.fronts, factors, transposed, x, <real*>w.local + transposed * m.fronts.largest
        )
    elif transposed:
        carry_down(factors, m.width, m.width, x)
        carry_up(factors, m.width, m.width, x)
    else:
        substitute_down(factors, m.width, m.width, x)
        substitute_up(factors, m.width, m.width, x)
    x[m.n] = constant(x, 0)


cdef Solved solve_iteratively(
    const Model* m, Work* w, bint transposed, double* x, double tolerance, Watch* watch
) noexcept nogil:
    cdef System system = System(
        &m.pattern, w.flow, w.pivot, w.leak, m.shadow, summed(w.leak, m.length),
        m.n, m.length, m.budget,
    )
    cdef double* scratch = w.krylov + transposed * KRYLOV_VECTORS * m.length
    return iterate(&system, transposed, x, tolerance, scratch, watch)


cdef double solve_with_bound(
    const Model* m, Work* w, bint transposed, double* x, double noise, double* error, Watch* watch
) noexcept nogil:
    """Solve iteratively, and return the level. The error is (max|residual| + noise)·M⁻¹·1."""
    cdef Solved rough = Solved(0, 0), fine = Solved(0, INFINITY)
    cdef double tolerance
    cdef index s
    if transposed or m.gamma == 1:
        fill(error, m.n, 1)
        rough = solve_iteratively(m, w, transposed, error, 0.2, watch)
    else:
        fill(error, m.n, 1 / (1 - m.gamma))
    if rough.residual < 1:
        for s in range(m.n):
            error[s] = (error[s] + rough.level) / (1 - rough.residual)
        tolerance = 1 / largest(error, m.length)
        if transposed:  # a start that is spread out gives visits as large as the bound's own
            tolerance = max(tolerance, summed(x, m.length) / m.n / largest(x, m.length) / 2)
        fine = solve_iteratively(m, w, transposed, x, 4e-12 * tolerance, watch)
    for s in range(m.n):
        error[s] *= fine.residual + noise
    return fine.level


cdef void solve_occupancy(
    const Model* m, Work* w, real* d, real rounding, Watch* watch
) noexcept nogil:
    cdef real* d_error = <real*>w.d_error
    cdef real scale, error
    cdef index s
    if m.classes:  # visits in one round trip from the anchor, which is state 0
        set_flow(m, w, &m.moves, m.actions, 0, 1, d, m.width)
    else:
        for s in range(m.n):
            d[s] = constant(d, m.start[s])
    if m.budget:
        if real is double:
            solve_with_bound(m, w, True, d, 0, d_error, watch)
    else:
        solve(m, w, True, d)
        fill_padded(d_error, m.length)
    error = visit_error(m, rounding, d)
    if m.classes:
        scale = reciprocal(summed(d, m.length))
        error += summed(d_error, m.length) * scale
        for s in range(m.n):
            d[s], d_error[s] = d[s] * scale, d_error[s] * scale
    for s in range(m.n):
        d_error[s] += magnitude(d[s]) * error


cdef real solve_values(
    const Model* m, Work* w, real* v, real rounding, Watch* watch
) noexcept nogil:
    """Set v, less the level that is returned, and its error."""
    cdef real* v_error = <real*>w.v_error
    cdef real* size = <real*>w.reward_size
    cdef real gain = constant(v, 0), gain_error = gain, level = gain
    cdef index s
    if m.classes:
        gain = dot(<real*>w.d, <real*>w.reward, m.length)
        gain_error = dot(<real*>w.d_error, size, m.length)
    for s in range(m.n):
        v[s], v_error[s] = (<real*>w.reward)[s] - gain, size[s] * rounding + gain_error
    if m.classes:
        v[0] = v_error[0] = constant(v, 0)
    v[m.n] = v_error[m.n] = constant(v, 0)
    if not m.budget:
        solve(m, w, False, v)
        if m.moves.width and m.gamma < 1 and not m.ends:  # only the largest error will be used
            v_error[0] = largest(v_error, m.length) * (1 / (1 - m.gamma))
        else:
            solve(m, w, False, v_error)
    elif real is double:
        level = solve_with_bound(m, w, False, v, largest(v_error, m.length), v_error, watch)
    return level


cdef void solve_part(void* job, index part, index _worker, Watch* watch) noexcept nogil:
    cdef Pass* p = <Pass*>job
    if part == 0:
        solve_occupancy(p.m, p.w, p.w.d, p.rounding, watch)
    else:
        p.level = solve_values(p.m, p.w, p.w.v, p.rounding, watch)


cdef void back_up(const Model* m, Work* w, real* q, index first, index last) noexcept nogil:
    """Q = R + γ·P·v for these states."""
    cdef index i, A = m.actions
    cdef const double* reward = m.centred
    cdef double gamma = m.gamma
    multiply(&m.moves, m.moves.value, first * A, (last - first) * A, <real*>w.v, q + first * A)
    for i in range(first * A, last * A):
        q[i] = q[i] * gamma + reward[i]


cdef inline void back_up_contrasts(const Model* m, Work* w, real* q, index A) noexcept nogil:
    """The same less the first action's γ·P·v, which saves a product in each state."""
    cdef index s, a
    cdef real* ahead = <real*>w.q_error
    cdef const double* reward = m.centred
    cdef double gamma = m.gamma
    multiply(&m.contrasts, m.contrasts.value, 0, m.n * (A - 1), <real*>w.v, ahead)
    for s in range(m.n):
        q[s * A] = constant(q, reward[s * A])
        for a in range(1, A):
            q[s * A + a] = ahead[s * (A - 1) + a - 1] * gamma + reward[s * A + a]


cdef void back_up_part(void* job, index part, index _worker, Watch* _watch) noexcept nogil:
    cdef Pass* p = <Pass*>job
    back_up(p.m, p.w, p.w.q, p.m.n * part // p.parts, p.m.n * (part + 1) // p.parts)


cdef void evaluate_stationary(
    const Model* m, Work* w, real rounding, Wanted wanted, Watch* watch
) noexcept nogil:
    cdef real* d = <real*>w.d
    cdef real* v = <real*>w.v
    cdef real level = constant(d, 0)
    cdef Pass job = Pass(m, w, 8 * w.threads, lane_at(&rounding, 0)[0], 0)
    cdef index s
    if real is double:  # lanes never have other anchors
        memset(w.anchored, 0, m.n)
    w.anchored[0] = m.classes > 0
    factor(m, w, <real*>w.leak, m.gamma, watch)
    if watch.halted:
        return
    if w.threads > 1 and wanted != OBJECTIVE_ONLY and not m.classes:
        run_tasks(solve_part, &job, 2, w.threads, watch)
        level = constant(d, job.level)
    else:
        solve_occupancy(m, w, d, rounding, watch)
        if wanted != OBJECTIVE_ONLY:
            level = solve_values(m, w, v, rounding, watch)
    report_objective(m, w, d, <real*>w.d_error)
    if wanted == OBJECTIVE_ONLY:
        return

    if m.ends:
        v[m.n], (<real*>w.v_error)[m.n] = -level, magnitude(level) * rounding
    if w.threads > 1:
        run_tasks(back_up_part, &job, job.parts, w.threads, watch)
    elif m.contrasts.width and m.actions == 4:
        back_up_contrasts(m, w, <real*>w.q, 4)
    elif m.contrasts.width:
        back_up_contrasts(m, w, <real*>w.q, m.actions)
    else:
        back_up(m, w, <real*>w.q, 0, m.n)
    set_gradient(m, w, d, <real*>w.v_error, rounding)
    if wanted >= DETAILS:
        if m.classes:
            level = -dot(d, v, m.length)
        elif m.offset:
            level = level + m.offset / (1 - m.gamma)
        for s in range(m.n):
            v[s] += level
