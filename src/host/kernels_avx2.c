/* The loops for x86-64 processors with AVX2 and F16C. */
#include "base.h"

#ifdef __x86_64__
#include <immintrin.h>

#define TARGET __attribute__((target("avx2,f16c")))
#define HALF_LANES 8

TARGET static inline void half_lanes_widen(float *out, const void *in) {
    _mm256_storeu_ps(out, _mm256_cvtph_ps(_mm_loadu_si128(in)));
}

TARGET static inline void half_lanes_narrow(void *out, const float *in) {
    _mm_storeu_si128(out, _mm256_cvtps_ph(_mm256_loadu_ps(in), _MM_FROUND_TO_NEAREST_INT));
}

#define KERNELS avx2_kernels
#include "kernel_loops.h"
#endif
