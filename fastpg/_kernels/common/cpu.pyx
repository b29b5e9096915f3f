"""What this processor can run."""

cdef extern from "common/cpu.h":
    bint has_avx2()


def supports_avx2():
    return has_avx2()
