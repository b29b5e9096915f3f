# Sparse elimination, as a tree of dense fronts (the multifrontal method of Duff and Reid, 1983).
# `symbolic.pyx` plans it. A front holds the states that it eliminates, and their border: the later
# states that they are linked to. What is left of the border is added into its parent front.
#
# Needs elimination.pxi.

cimport numpy as cnp
from libc.stdint cimport int32_t, int64_t
from libc.string cimport memcpy, memmove, memset

from fastpg._kernels.common.memory cimport Memory
from fastpg._kernels.common.simd cimport constant, index, real
from fastpg._kernels.common.threads cimport Interrupt, stopped

cdef struct Fronts:
    index count  # 0: the whole chain is one front, in its own order
    const int64_t* pivots  # padded
    const int64_t* children
    const int64_t* node_start  # a front's states: its pivots, then its border, each padded with n
    const int32_t* node
    const int32_t* in_parent  # beside `node`: a border state's place in the parent front
    const int64_t* entry_start  # the entries of the pattern that start in each front
    const int32_t* source
    const int32_t* row
    const int32_t* column
    index largest, factor_size, stack_size


cdef Fronts fronts_of(Memory memory, object plan) except *:
    """View a `Plan`."""
    return Fronts(
        len(plan.pivots),
        <int64_t*>memory.hold(plan.pivots, cnp.NPY_INT64),
        <int64_t*>memory.hold(plan.children, cnp.NPY_INT64),
        <int64_t*>memory.hold(plan.node_start, cnp.NPY_INT64),
        <int32_t*>memory.hold(plan.node, cnp.NPY_INT32),
        <int32_t*>memory.hold(plan.in_parent, cnp.NPY_INT32),
        <int64_t*>memory.hold(plan.entry_start, cnp.NPY_INT64),
        <int32_t*>memory.hold(plan.source, cnp.NPY_INT32),
        <int32_t*>memory.hold(plan.row, cnp.NPY_INT32),
        <int32_t*>memory.hold(plan.column, cnp.NPY_INT32),
        plan.largest,
        plan.factor_size,
        plan.stack_size,
    )


cdef inline index front_size(const Fronts* fronts, index f) noexcept nogil:
    return fronts.node_start[f + 1] - fronts.node_start[f]


cdef inline index factor_size(const Fronts* fronts, const real* like, index f) noexcept nogil:
    cdef index size = front_size(fronts, f), pivots = fronts.pivots[f]
    return pivots * (front_stride(like, size) + size - pivots)


cdef void eliminate_fronts(
    const Fronts* fronts, index n, const real* flow, const real* leak,
    real* front, real* stack, int64_t* waiting, Interrupt* interrupt,
) noexcept nogil:
    """Leave the factors in `front`. Each front's remainder waits on a stack for its parent."""
    cdef index f, i, j, k, _, child, size, pivots, border, stride, depth = 0
    cdef const int32_t* node
    cdef const int32_t* place
    cdef real* row
    for f in range(fronts.count):
        size, pivots = front_size(fronts, f), fronts.pivots[f]
        stride, node = front_stride(front, size), fronts.node + fronts.node_start[f]
        memset(front, 0, size * stride * sizeof(real))
        for i in range(pivots):
            front[i * stride + size] = leak[node[i]] if node[i] < n else constant(front, 1)
        for k in range(fronts.entry_start[f], fronts.entry_start[f + 1]):
            front[fronts.row[k] * stride + fronts.column[k]] += flow[fronts.source[k]]
        for _ in range(fronts.children[f]):
            depth -= 1
            child = waiting[depth]
            border = front_size(fronts, child) - fronts.pivots[child]
            place = fronts.in_parent + fronts.node_start[child] + fronts.pivots[child]
            stack -= border * (border + 1)
            for i in range(border):
                row = front + place[i] * stride
                for j in range(border):
                    row[place[j]] += stack[i * (border + 1) + j]
                row[size] += stack[i * (border + 1) + border]

        eliminate(front, size, pivots, interrupt)
        if stopped(interrupt, size * size):
            return
        border, row = size - pivots, front + pivots * stride
        for i in range(border):
            memcpy(stack, row + i * stride + pivots, (border + 1) * sizeof(real))
            memmove(row + i * pivots, row + i * stride, pivots * sizeof(real))
            stack += border + 1
        if border:
            waiting[depth] = f
            depth += 1
        front += factor_size(fronts, front, f)


cdef void solve_fronts(
    const Fronts* fronts, const real* factors, bint transposed, real* x, real* local
) noexcept nogil:
    """x ← M⁻¹ x, or M⁻ᵀ x. The padding reads and writes x[n], which must be 0 and stays 0."""
    cdef index f, i, size, pivots
    cdef const int32_t* node
    for f in range(fronts.count):
        size, pivots = front_size(fronts, f), fronts.pivots[f]
        node = fronts.node + fronts.node_start[f]
        for i in range(size):
            local[i] = x[node[i]]
        if transposed:
            carry_down(factors, size, pivots, local)
        else:
            substitute_down(factors, size, pivots, local)
        for i in range(size):
            x[node[i]] = local[i]
        factors += factor_size(fronts, x, f)
    for f in range(fronts.count - 1, -1, -1):
        factors -= factor_size(fronts, x, f)
        size, pivots = front_size(fronts, f), fronts.pivots[f]
        node = fronts.node + fronts.node_start[f]
        for i in range(size):
            local[i] = x[node[i]]
        if transposed:
            carry_up(factors, size, pivots, local)
        else:
            substitute_up(factors, size, pivots, local)
        for i in range(pivots):
            x[node[i]] = local[i]
