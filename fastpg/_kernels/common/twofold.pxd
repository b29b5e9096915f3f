# Double-double numbers: an unevaluated sum of two doubles, good to about 32 digits.

from libc.math cimport fma

from fastpg._kernels.common.simd cimport real

cdef struct Twofold:
    double high, low


cdef inline real lost_in_sum(real a, real b) noexcept nogil:
    """a + b, less its rounded value."""
    cdef real total = a + b
    cdef real part = total - a
    return (a - (total - part)) + (b - part)


cdef inline Twofold exact_sum(double a, double b) noexcept nogil:
    return Twofold(a + b, lost_in_sum(a, b))


cdef inline Twofold exact_product(double a, double b) noexcept nogil:
    # Written as an fma, the product cannot be contracted into a later sum.
    cdef double product = fma(a, b, 0.0)
    return Twofold(product, fma(a, b, -product))


cdef inline Twofold plus(Twofold a, Twofold b) noexcept nogil:
    cdef Twofold total = exact_sum(a.high, b.high)
    return exact_sum(total.high, total.low + (a.low + b.low))


cdef inline Twofold minus(Twofold a, Twofold b) noexcept nogil:
    return plus(a, Twofold(-b.high, -b.low))


cdef inline Twofold times(Twofold a, double b) noexcept nogil:
    cdef Twofold product = exact_product(a.high, b)
    return Twofold(product.high, product.low + a.low * b)


cdef inline void add_to(Twofold* total, Twofold term) noexcept nogil:
    """A step of a long sum, which leaves the normalisation to its end."""
    cdef Twofold step = exact_sum(total.high, term.high)
    total[0] = Twofold(step.high, total.low + (step.low + term.low))


cdef inline Twofold over_mass(Twofold total, Twofold mass) noexcept nogil:
    """total / mass, for a sum of probabilities that is 1 but for rounding."""
    return exact_sum(total.high, total.low - total.high * ((mass.high - 1) + mass.low))
