# Gaussian elimination without subtraction (Grassmann, Taksar and Heyman, 1985), in blocks of four.
#
# A front holds the flows W between `size` states, and in column `size` the leak out of each. It
# stands for M = diag(leak + Σ W) − W; its diagonal is never read. Every operation below adds
# or multiplies non-negative numbers, so every entry of the factors keeps its relative accuracy.
#
# Taking state k out sends its inflow on: W_ij += W_ik·W_kj / pivot_k, and the same for the leak,
# where pivot_k = leak_k + Σ_j W_kj. Eliminating a block leaves N, the inverse of its part of M, in
# its place, and N·W to its right.

from scipy.linalg.cython_blas cimport dgemm

from fastpg._kernels.common.rows cimport axpy4, dot4, sum4
from fastpg._kernels.common.simd cimport (
    WIDTH, constant, index, lane_count, lanes, real, reciprocal, vectors_in,
)
from fastpg._kernels.common.threads cimport Interrupt, stopped

cdef enum:
    PANEL = 64  # pivots that are passed on together by one dgemm
    BLAS_SIZE = 192  # the smallest front that repays it


cdef inline index front_stride(const real* like, index size) noexcept nogil:
    return size + WIDTH // lane_count(like)  # one more register, for the leak


cdef inline void invert_pair(
    real there, real back, real first, real second, real* n
) noexcept nogil:
    """The 2×2 inverse for two states with flows `there` and `back`, and these ways out.

    Its determinant is a sum. If that underflows the result is infinite, and is caught as such.
    """
    cdef real scale = reciprocal(first * (second + back) + there * second)
    n[0], n[1] = (second + back) * scale, there * scale
    n[2], n[3] = back * scale, (first + there) * scale


cdef inline void times_pair(
    const real* a, index step, const real* b, index b_step, real* out
) noexcept nogil:
    """The product of two 2×2 matrices whose rows lie so far apart."""
    cdef index i, j
    for i in range(2):
        for j in range(2):
            out[2 * i + j] = a[i * step] * b[j] + a[i * step + 1] * b[b_step + j]


cdef inline void eliminate_block(real* block, index stride, index tail) noexcept nogil:
    """Invert a 4×4 block by halves, and apply that to the next `tail` entries of its rows."""
    cdef real[4] leak, first, second, onward, back, loops, corner
    cdef real[16] visits
    cdef real* lower = block + 2 * stride
    cdef index i, j
    sum4(block + 4, stride, tail, <real*>leak)
    invert_pair(
        block[1], block[stride],
        leak[0] + (block[2] + block[3]), leak[1] + (block[stride + 2] + block[stride + 3]), first,
    )
    times_pair(<real*>first, 2, block + 2, stride, onward)
    times_pair(lower, stride, <real*>first, 2, back)
    times_pair(<real*>back, 2, block + 2, stride, loops)
    invert_pair(
        lower[3] + loops[1], lower[stride + 2] + loops[2],
        leak[2] + back[0] * leak[0] + back[1] * leak[1],
        leak[3] + back[2] * leak[0] + back[3] * leak[1], second,
    )
    times_pair(<real*>onward, 2, <real*>second, 2, corner)
    times_pair(<real*>corner, 2, <real*>back, 2, loops)
    times_pair(<real*>second, 2, <real*>back, 2, onward)
    for i in range(2):
        for j in range(2):
            visits[4 * i + j] = first[2 * i + j] + loops[2 * i + j]
            visits[4 * i + j + 2] = corner[2 * i + j]
            visits[4 * i + j + 8], visits[4 * i + j + 10] = onward[2 * i + j], second[2 * i + j]

    cdef lanes* row = <lanes*>(block + 4)
    cdef index step = vectors_in(block, stride)
    cdef lanes a, b, c, d
    for j in range(vectors_in(block, tail)):
        a, b, c, d = row[j], row[step + j], row[2 * step + j], row[3 * step + j]
        for i in range(4):
            row[i * step + j] = (
                visits[4 * i] * a + visits[4 * i + 1] * b
                + visits[4 * i + 2] * c + visits[4 * i + 3] * d
            )
    for i in range(4):
        for j in range(4):
            block[i * stride + j] = visits[4 * i + j]


cdef inline void pass_on(
    const real* block, real* inflow, index stride, index rows, index tail
) noexcept nogil:
    """Send the flow of `rows` states into an eliminated block on to where the block leads."""
    cdef const lanes* onward = <const lanes*>(block + 4)
    cdef index _, j, step = vectors_in(block, stride)
    cdef real a0, a1, a2, a3, b0, b1, b2, b3
    cdef lanes w0, w1, w2, w3
    cdef lanes* row
    for _ in range(rows >> 1):
        a0, a1, a2, a3 = inflow[0], inflow[1], inflow[2], inflow[3]
        b0, b1, b2, b3 = inflow[stride], inflow[stride + 1], inflow[stride + 2], inflow[stride + 3]
        row = <lanes*>(inflow + 4)
        for j in range(vectors_in(block, tail)):
            w0, w1, w2, w3 = onward[j], onward[step + j], onward[2 * step + j], onward[3 * step + j]
            row[j] = row[j] + a0 * w0 + a1 * w1 + a2 * w2 + a3 * w3
            row[step + j] = row[step + j] + b0 * w0 + b1 * w1 + b2 * w2 + b3 * w3
        inflow += 2 * stride


cdef void pass_on_panel(
    double* front, int stride, index size, index first, index last
) noexcept nogil:
    cdef int rows = size - last, columns = stride - last, depth = last - first
    cdef double one = 1
    dgemm(
        "N", "N", &columns, &rows, &depth,
        &one, front + first * stride + last, &stride, front + last * stride + first, &stride,
        &one, front + last * stride + last, &stride,
    )


cdef void eliminate(real* front, index size, index pivots, Interrupt* interrupt) noexcept nogil:
    """Eliminate the first `pivots` states of a front."""
    cdef index k, first = 0, last, near, stride = front_stride(front, size)
    cdef real* block
    while first < pivots:
        last, near = pivots, size  # rows before `near` are updated at once, the others by dgemm
        if real is double:
            if size - first >= BLAS_SIZE and pivots - first > 8:
                last = near = min(first + PANEL, pivots)
        for k in range(first, last, 4):
            block = front + k * stride + k
            eliminate_block(block, stride, stride - k - 4)
            pass_on(block, block + 4 * stride, stride, near - k - 4, stride - k - 4)
            if near < size:
                pass_on(block, front + near * stride + k, stride, size - near, near - k - 4)
        if real is double:
            if near < size:
                pass_on_panel(front, stride, size, first, last)
        if stopped(interrupt, <double>(last - first) * size * size / 4):
            return
        first = last


# The solves take a front's factors: its pivot rows, followed by the inflow from its other states.

cdef inline void substitute_down(
    const real* rows, index size, index pivots, real* x
) noexcept nogil:
    cdef index i, k, stride = front_stride(x, size)
    cdef const real* block
    cdef real[4] t
    for k in range(0, pivots, 4):
        dot4(rows + k * stride, stride, x, k, t)
        for i in range(4):
            t[i] += x[k + i]
        block = rows + k * stride + k
        dot4(block, stride, <real*>t, 4, x + k)
    rows += pivots * stride
    for k in range(pivots, size, 4):
        dot4(rows + (k - pivots) * pivots, pivots, x, pivots, t)
        for i in range(4):
            x[k + i] += t[i]


cdef inline void substitute_up(const real* rows, index size, index pivots, real* x) noexcept nogil:
    cdef index i, k, stride = front_stride(x, size)
    cdef real[4] t
    for k in range(pivots - 4, -1, -4):
        dot4(rows + k * stride + k + 4, stride, x + k + 4, size - k - 4, t)
        for i in range(4):
            x[k + i] += t[i]


cdef inline void carry_down(const real* rows, index size, index pivots, real* x) noexcept nogil:
    cdef index k, stride = front_stride(x, size)
    for k in range(0, pivots, 4):
        axpy4(x + k, rows + k * stride + k + 4, stride, x + k + 4, size - k - 4)


cdef inline void carry_up(const real* rows, index size, index pivots, real* x) noexcept nogil:
    cdef index i, k, stride = front_stride(x, size)
    cdef real[4] t
    for k in range(pivots, size, 4):
        axpy4(x + k, rows + pivots * stride + (k - pivots) * pivots, pivots, x, pivots)
    for k in range(pivots - 4, -1, -4):
        for i in range(4):
            t[i], x[k + i] = x[k + i], constant(x, 0)
        axpy4(<real*>t, rows + k * stride + k, stride, x + k, 4)
        axpy4(x + k, rows + k * stride, stride, x, k)
