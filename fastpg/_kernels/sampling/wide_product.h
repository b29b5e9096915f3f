/* The full product of two 64-bit numbers: its high half, with the low one stored. */
#include <stdint.h>

static inline uint64_t wide_product(uint64_t a, uint64_t b, uint64_t *low) {
#ifdef __x86_64__ /* GCC 12 sends a 128-bit product through the stack */
    __asm__("mulq %3" : "=a"(*low), "=d"(b) : "0"(a), "rm"(b) : "cc");
    return b;
#else
    *low = a * b;
    return (uint64_t)((unsigned __int128)a * b >> 64);
#endif
}
