"""One step of a model's flows, in the forms that NumPy could only take slowly.

Outcomes are compressed sparse rows: pair i = s·A + a owns entries start[i] to start[i + 1].
"""

from libc.math cimport INFINITY, fabs
from libc.stdint cimport int32_t, int64_t

from fastpg._kernels.common.simd cimport index
from fastpg._kernels.common.twofold cimport Twofold, add_to, exact_product, over_mass, plus, times

import numpy as np


def collapse(
    const int64_t[::1] start not None,
    const int32_t[::1] column not None,
    const double[::1] value not None,
    const double[:, ::1] weight not None,
):
    """Σ_a weight(s, a)·value(s, a, s′), as a dense (n, n + 1) matrix."""
    cdef index s, a, k, A = weight.shape[1]
    cdef double[:, ::1] total = np.zeros((weight.shape[0], weight.shape[0] + 1))
    cdef double share
    with nogil:
        for s in range(weight.shape[0]):
            for a in range(A):
                share = weight[s, a]
                for k in range(start[s * A + a], start[s * A + a + 1]):
                    total[s, column[k]] += share * value[k]
    return np.asarray(total)


def round_trips(
    const int64_t[::1] start not None,
    const int32_t[::1] column not None,
    const double[::1] value not None,
    const double[:, ::1] back not None,
):
    """Σ_s′ value(s, a, s′)·back[s, s′], as (n, A)."""
    cdef index s, a, k, n = back.shape[0], A = (len(start) - 1) // back.shape[0]
    cdef double[:, ::1] total = np.empty((n, A))
    cdef double trip, other
    with nogil:
        for s in range(n):
            for a in range(A):
                trip = other = 0  # two sums, so that each waits on half as many additions
                for k in range(start[s * A + a], start[s * A + a + 1]):
                    if column[k] < n:
                        trip, other = other, trip + value[k] * back[s, column[k]]
                total[s, a] = trip + other
    return np.asarray(total)


def net_inflow(
    const int64_t[::1] start not None,
    const int32_t[::1] column not None,
    const double[::1] probability not None,
    const double[:, ::1] mass not None,
):
    """What enters each state less what leaves it, when this mass (n, A) takes one step.

    Each flow is rounded once and counted at both of its ends, so no mass is made or lost.
    Returns the two halves of a double-double.
    """
    cdef index s, a, k, A = mass.shape[1]
    cdef double[:, ::1] net = np.zeros((mass.shape[0] + 1, 2))
    cdef Twofold* total = <Twofold*>&net[0, 0]
    cdef double flow
    with nogil:
        for s in range(mass.shape[0]):
            for a in range(A):
                for k in range(start[s * A + a], start[s * A + a + 1]):
                    flow = exact_product(mass[s, a], probability[k]).high
                    add_to(total + column[k], Twofold(flow, 0))
                    add_to(total + s, Twofold(-flow, 0))
    return np.asarray(net)[: mass.shape[0]].T


def back_up(
    const int64_t[::1] start not None,
    const int32_t[::1] column not None,
    const double[::1] probability not None,
    const double[:, ::1] reward not None,
    const double[:, ::1] reward_low not None,
    double gamma,
    double[:, ::1] v not None,
    double[:, ::1] v_low not None,
    int64_t[:, ::1] best not None,
):
    """Fill in each row of v from the next one, as max_a R + γ·P·v, with the actions that do it.

    The values are double-doubles, but an action that clearly loses is only tried in float64.
    """
    cdef index t, s, a, i, k, A = reward.shape[1]
    cdef double[::1] at_most = np.empty(A)
    cdef double q, size, at_least
    cdef Twofold top, total, mass
    with nogil:
        for t in range(best.shape[0] - 1, -1, -1):
            for s in range(reward.shape[0]):
                at_least, top = -INFINITY, Twofold(-INFINITY, 0)
                for a in range(A):
                    i, q, size = s * A + a, 0, fabs(reward[s, a])
                    for k in range(start[i], start[i + 1]):
                        q += probability[k] * v[t + 1, column[k]]
                        size += probability[k] * fabs(v[t + 1, column[k]])
                    q = reward[s, a] + gamma * q if start[i] < start[i + 1] else -INFINITY
                    at_most[a], at_least = q + 1e-13 * size, max(at_least, q - 1e-13 * size)
                for a in range(A):
                    if at_most[a] < at_least:
                        continue
                    total = mass = Twofold(0, 0)
                    for k in range(start[s * A + a], start[s * A + a + 1]):
                        i = column[k]
                        add_to(&total, times(Twofold(v[t + 1, i], v_low[t + 1, i]), probability[k]))
                        add_to(&mass, Twofold(probability[k], 0))
                    total = times(over_mass(total, mass), gamma)
                    total = plus(total, Twofold(reward[s, a], reward_low[s, a]))
                    if total.high > top.high or total.high == top.high and total.low > top.low:
                        top, best[t, s] = total, a
                v[t, s], v_low[t, s] = top.high, top.low
