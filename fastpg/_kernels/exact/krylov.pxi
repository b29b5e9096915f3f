# Gauss–Seidel sweeps and BiCGSTAB (van der Vorst, 1992) for M x = b, where M = diag(pivot) − W,
# without the chain's slowest mode.
#
# M·1 = leak, so with ℓ = leak / mean(leak) the system (M + ℓ·1ᵀ/n) u = b gives x = u + level for
# level = mean(u) / mean(leak). It is as well conditioned as the chain mixes, whatever the discount.

from libc.math cimport INFINITY
from libc.string cimport memcpy

from fastpg._kernels.common.rows cimport (
    Rows, accumulate, add_vector, axpy, dot, fill, fill_padded, largest, multiply, row_start,
    summed,
)
from fastpg._kernels.common.simd cimport EPS, index
from fastpg._kernels.common.threads cimport Interrupt, stopped

cdef enum:
    KRYLOV_VECTORS = 6
    PATIENCE = 400  # products without halving the residual, before giving up

cdef struct System:
    const Rows* pattern
    const double* flow  # W, with a zero diagonal
    const double* pivot
    const double* leak
    const double* shadow  # a fixed random vector; b itself breaks down on a one-state start
    double total_leak
    index n, length, budget

cdef struct Solved:
    double level
    double residual  # a bound on max |b − M x|; infinite if the method did not converge
    double scale  # b − M x itself is this times the second vector of the scratch


cdef void apply_system(
    const System* m, bint transposed, const double* x, double* y
) noexcept nogil:
    cdef index i
    cdef double shared
    if transposed:
        fill(y, m.length, 0)
        accumulate(m.pattern, m.flow, 0, m.n, x, y)
        shared = dot(m.leak, x, m.length) / m.total_leak
        for i in range(m.n):
            y[i] = m.pivot[i] * x[i] - y[i] + shared
    else:
        multiply(m.pattern, m.flow, 0, m.n, x, y)
        shared = summed(x, m.length) / m.total_leak
        for i in range(m.n):
            y[i] = m.pivot[i] * x[i] - y[i] + m.leak[i] * shared


cdef void sweep(const System* m, const double* b, double* x) noexcept nogil:
    """One sweep towards the solution, where NULL stands for b = 0."""
    cdef Rows rows = m.pattern[0]
    cdef index s
    cdef double inflow, share, per_leak = 1 / m.total_leak, total = summed(x, m.length)
    for s in range(m.n):
        multiply(&rows, m.flow, s, 1, x, &inflow)
        share, total = per_leak * m.leak[s], total - x[s]
        x[s] = (inflow + (b[s] if b else 0) - total * share) * (1 / (m.pivot[s] + share))
        total += x[s]


cdef void sweep_transposed(const System* m, double* residual, double* step) noexcept nogil:
    """One sweep for the transpose: send each state's residual on, as a step of x."""
    cdef Rows rows = m.pattern[0]
    cdef index s
    cdef double amount, share, per_leak = 1 / m.total_leak, owed = 0  # by every state's residual
    for s in range(m.n):
        share = per_leak * m.leak[s]
        amount = (residual[s] - owed) * (1 / (m.pivot[s] + share))
        owed += amount * share
        step[s], residual[s] = amount, owed
        accumulate(&rows, m.flow, s, 1, &amount, residual)
    for s in range(m.n):
        residual[s] -= owed


cdef const double* precondition_and_apply(
    const System* m, bint transposed, const double* p, double* scratch, double* image
) noexcept nogil:
    """Return the step that the direction p stands for, and set what it takes off the residual."""
    cdef index s
    memcpy(image, p, 8 * m.length)
    if transposed:  # from the right
        sweep_transposed(m, image, scratch)
    else:  # from the left
        sweep(m, NULL, image)
    for s in range(m.n):
        image[s] = p[s] - image[s]
    return <const double*>scratch if transposed else p


cdef struct Progress:
    double target
    index products
    bint failed


cdef void relax(
    const System* m, bint transposed, double* x, double* r, double* step, Progress* progress,
    Interrupt* interrupt,
) noexcept nogil:
    """Plain sweeps, for as long as they halve the residual: on such a chain nothing is faster."""
    cdef double size = largest(r, m.length), allowed = 8 * size
    while progress.target < size <= allowed and not stopped(interrupt, sweep_cost(m)):
        if transposed:
            sweep_transposed(m, r, step)
        add_vector(step if transposed else r, x, m.length)
        if not transposed:
            sweep(m, NULL, r)
        allowed, size = min(allowed, 4 * size) / 2, largest(r, m.length)
        progress.products += 1


cdef void accelerate(
    const System* m, bint transposed, double* x, double* r, double* scratch, Progress* progress,
    Interrupt* interrupt,
) noexcept nogil:
    """BiCGSTAB, with a sweep as the preconditioner."""
    cdef index i, n = m.length, last_gain = progress.products
    cdef double* p = scratch + n
    cdef double* v = p + n
    cdef double* t = v + n
    cdef const double* step
    cdef double previous, alpha, omega, rho = dot(m.shadow, r, n), size = largest(r, n), best = size
    memcpy(p, r, 8 * n)
    while size > progress.target:
        step = precondition_and_apply(m, transposed, p, scratch, v)
        alpha = rho / dot(m.shadow, v, n)
        axpy(alpha, step, x, n)
        axpy(-alpha, v, r, n)
        if largest(r, n) <= progress.target:
            return
        step = precondition_and_apply(m, transposed, r, scratch, t)
        omega = dot(t, r, n) / dot(t, t, n)
        axpy(omega, step, x, n)
        axpy(-omega, t, r, n)
        previous, rho, size = rho, dot(m.shadow, r, n), largest(r, n)
        progress.products += 2
        if size < best / 2:
            best, last_gain = size, progress.products
        progress.failed = progress.products > min(m.budget, last_gain + PATIENCE)
        if progress.failed or stopped(interrupt, 2 * sweep_cost(m)):
            progress.failed = True
            return
        alpha *= rho / previous / omega
        for i in range(m.n):
            p[i] = r[i] + alpha * (p[i] - omega * v[i])


cdef inline double sweep_cost(const System* m) noexcept nogil:
    return 4.0 * row_start(m.pattern, m.n)


cdef Solved iterate(
    const System* m, bint transposed, double* x, double tolerance, double* scratch,
    Interrupt* interrupt,
) noexcept nogil:
    """Replace the right-hand side in x by the solution, less its level.

    Aims at a residual of `tolerance` times the largest entry of the right-hand side.
    """
    cdef index i, n = m.length
    cdef double* b = scratch
    cdef double* r = b + n
    cdef double* spare = r + n
    cdef double size, guard, scale = largest(x, n)
    if scale == 0:
        return Solved(0, 0, 0)
    cdef double known = summed(x, n) / scale / m.total_leak if transposed else 0
    for i in range(m.n):
        b[i] = r[i] = x[i] / scale + known
        x[i] = 0
    cdef Progress progress = Progress(max(tolerance, EPS * largest(b, n)), 0, False)

    while True:  # each round begins from the true residual
        if not transposed:
            memcpy(spare, r, 8 * n)
            fill_padded(r, n)
            sweep(m, spare, r)
        relax(m, transposed, x, r, spare, &progress, interrupt)
        accelerate(m, transposed, x, r, spare, &progress, interrupt)
        apply_system(m, transposed, x, r)
        for i in range(m.n):
            r[i], spare[i] = b[i] - r[i], m.pivot[i] * x[i]
        size, guard = largest(r, n), 4 * EPS * (largest(b, n) + 2 * largest(spare, n))
        progress.products += 2
        if progress.failed or progress.products > m.budget or summed(r, n) * 0 != 0:
            return Solved(0, INFINITY, 0)
        if size <= 2 * tolerance + 4 * guard:
            break

    for i in range(m.n):
        x[i] *= scale
    if transposed:  # the rank-one term can hide half of the original system's residual
        return Solved(0, 2 * (size + guard) * scale, scale)
    return Solved(summed(x, n) / m.total_leak, (size + guard) * scale, scale)
