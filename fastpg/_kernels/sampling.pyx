"""Monte Carlo: episodes, estimators, their exact moments, and learning from them."""

from libc.math cimport exp, pow

include "simd.pxi"
include "memory.pxi"
include "threads.pxi"
include "twofold.pxi"
include "rows.pxi"
include "policy.pxi"
include "random.pxi"
include "tape.pxi"
include "episodes.pxi"
include "learning.pxi"
include "moments.pxi"


def credit_recorded(
    rule,
    const int64_t[::1] lengths not None,
    const double[::1] rewards not None,
    const int32_t[::1] cells not None,
    const int32_t[::1] keys not None,
    const double[::1] following not None,
    index size,
):
    """Each cell's total weight under the rule, for episodes that are stored one after another.

    `following` is the value after each episode's last step.
    """
    cdef index e, t, k, i = 0, n = len(lengths), longest = np.max(lengths)
    cdef Memory memory = Memory()
    cdef Rule compiled = rule_of(memory, rule, longest)
    running = n - np.cumsum(np.bincount(lengths))
    cdef int64_t[::1] first = np.concatenate([[0], np.cumsum(running)]), free_at = first.copy()
    cdef double[::1] sums = np.zeros(size), carry = np.concatenate([following, following])
    cdef Tape tape = new_tape(<Step*>memory.take(2 * len(rewards)), 0, n, True)
    tape.kind = <uint32_t*>memory.take(len(rewards) + 1)
    tape.episode, tape.first, tape.length = <int32_t*>tape.kind + len(rewards), &first[0], longest
    with nogil:
        for e in range(n):
            for t in range(lengths[e]):
                k = free_at[t]
                tape.steps[i] = Step(rewards[i], cells[i], keys[i])
                tape.kind[k], tape.episode[k] = i, e
                free_at[t], i = k + 1, i + 1
        credit(&compiled, &tape, &carry[0], &sums[0])
    return np.asarray(sums)
