# Credit for episodes that were stored one after another.
#
# Needs tape.pxi.

cimport numpy as cnp
from libc.stdint cimport int32_t, int64_t
from libc.string cimport memcpy, memset

from fastpg._kernels.common.memory cimport Memory, data
from fastpg._kernels.common.simd cimport index
from fastpg._kernels.common.threads cimport Interrupt, raise_if_stopped, start_listening, stopped

import numpy as np


cdef bint interleave(
    Tape* tape, const int64_t* lengths, const double* rewards, const int32_t* cells,
    const int32_t* keys,
) noexcept nogil:
    """Put the tape's episodes, which are stored one after another, in step. False: no memory."""
    cdef index e, t, k, i = 0, steps = 0
    tape.length = 0
    for e in range(tape.episodes):
        tape.length, steps = max(tape.length, lengths[e]), steps + lengths[e]
    if not grow(tape, tape.length + 1, steps):
        return False
    cdef int64_t* first = <int64_t*>memset(tape.first, 0, 8 * (tape.length + 2))
    for e in range(tape.episodes):
        first[lengths[e] + 1] += 1
    # first[t + 1] is time t's next free entry, and so ends as the first of the time after.
    k, steps = tape.episodes, 0
    for t in range(tape.length):
        k -= first[t + 1]
        first[t + 1], steps = steps, steps + k
    for e in range(tape.episodes):
        for t in range(lengths[e]):
            k = first[t + 1]
            tape.steps[k], tape.episode[k] = Step(rewards[i], cells[i], keys[i]), e
            first[t + 1], i = k + 1, i + 1
    return True


def credit_recorded(rule, lengths, rewards, cells, keys, following, index size):
    """Each cell's total weight under the rule, for episodes that are stored one after another.

    `following` is the value after each episode's last step. The rule must not couple them.
    """
    cdef Memory memory = Memory()
    cdef Rule compiled = rule_of(memory, rule, lengths.max())
    cdef const int64_t* length = <int64_t*>data(lengths, cnp.NPY_INT64)
    cdef const double* reward = <double*>data(rewards)
    cdef const double* after = <double*>data(following)
    cdef const int32_t* cell = <int32_t*>data(cells, cnp.NPY_INT32)
    cdef const int32_t* key = <int32_t*>data(keys, cnp.NPY_INT32)
    cdef index e = 0, i = 0, n = len(lengths)
    cdef index cohort = 36  # few enough to stay in cache
    cdef double[::1] sums = np.zeros(size), carry = np.empty(2 * cohort)
    cdef Tape tape = new_tape(NULL, len(rewards), 0, True)
    cdef Interrupt interrupt
    start_listening(&interrupt)
    with nogil:
        while e < n and not interrupt.halted:
            tape.episodes = min(cohort, n - e)
            if not interleave(&tape, length + e, reward + i, cell + i, key + i):
                break
            memcpy(&carry[0], after + e, 8 * tape.episodes)
            credit(&compiled, &tape, &carry[0], &sums[0])
            e, i = e + tape.episodes, i + tape.first[tape.length]
            stopped(&interrupt, 10 * tape.first[tape.length])
    free_tape(&tape)
    raise_if_stopped(&interrupt)
    if e < n:
        raise MemoryError
    return np.asarray(sums)
