/* The inner loops of reductions, built once for each instruction set. */
#pragma once

#include "base.h"

/* Types that the processor computes with have the first three. The rest go through float32. */
struct type_kernels {
    void (*combine[ncclAvg])(void *out, const void *a, const void *b, size_t count);
    void (*multiply)(void *out, const void *in, const void *factor, size_t count);
    void (*divide)(void *values, int divisor, size_t count);
    void (*widen)(float *out, const void *in, size_t count);
    void (*narrow)(void *out, const float *in, size_t count);
};

extern const struct type_kernels baseline_kernels[ncclNumTypes];
#ifdef __x86_64__
extern const struct type_kernels avx2_kernels[ncclNumTypes];
#endif

/* The best that this processor runs. */
extern const struct type_kernels *kernels;
