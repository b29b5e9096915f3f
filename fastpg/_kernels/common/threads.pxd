# Threads that live for one call, which is safe across fork, and a way for Ctrl-C to stop them.

from fastpg._kernels.common.simd cimport index

cdef enum:
    MOST_THREADS = 256
    WORK_BETWEEN_LOOKS = 20000000  # multiply-adds: some tens of milliseconds

cdef struct Interrupt:
    index* stop  # shared by the threads of one call
    index own_stop  # what `stop` points to, in the calling thread
    double work  # done since the last look
    bint is_caller  # only that thread runs Python's signal handlers
    bint halted  # this thread's copy of `stop`, so that the hot path shares no cache line

ctypedef void (*Task)(void* job, index task, index worker, Interrupt* interrupt) noexcept nogil

cdef void look_for_signals(Interrupt* interrupt) noexcept nogil
cdef void run_tasks(
    Task run, void* job, index tasks, index workers, Interrupt* interrupt
) noexcept nogil


cdef inline void start_listening(Interrupt* interrupt) noexcept nogil:
    interrupt[0] = Interrupt(&interrupt.own_stop, 0, 0, True, False)


cdef inline bint stopped(Interrupt* interrupt, double work) noexcept nogil:
    """Count work done, and say whether the call has been interrupted."""
    interrupt.work += work
    if interrupt.work > WORK_BETWEEN_LOOKS:
        look_for_signals(interrupt)
    return interrupt.halted


cdef inline int raise_if_stopped(Interrupt* interrupt) except -1:
    return -1 if interrupt.own_stop else 0
