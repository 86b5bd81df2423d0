// For a loop that is written once, and compiled for several processors to choose from at run time.
#pragma once

#if defined(__x86_64__) && defined(__GNUC__)
#include <immintrin.h>
#define FEEDLINE_X86 1
#define ALWAYS_INLINE __attribute__((always_inline)) inline
#define TARGET_AVX2 __attribute__((target("avx2")))
#else
#define ALWAYS_INLINE inline
#endif
