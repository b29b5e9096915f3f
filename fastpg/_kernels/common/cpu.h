/* Whether the processor has AVX2 and FMA, and the operating system saves their registers. */
#ifdef __x86_64__
#include <cpuid.h>

static int has_avx2(void) {
    unsigned a, b, c, d, needed = bit_FMA | bit_OSXSAVE | bit_AVX;
    if (!__get_cpuid(1, &a, &b, &c, &d) || (c & needed) != needed) return 0;
    __asm__("xgetbv" : "=a"(a), "=d"(d) : "c"(0));
    return (a & 6) == 6 && __get_cpuid_count(7, 0, &a, &b, &c, &d) && (b & bit_AVX2);
}
#else
#define has_avx2() 0
#endif
