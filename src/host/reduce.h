/* Element-wise arithmetic on all twelve data types. Buffers need no alignment. */
#pragma once

#include "base.h"

static inline size_t type_size(ncclDataType_t type) {
    static const uint8_t sizes[ncclNumTypes] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2, 1, 1};
    return sizes[type];
}

/* Combines the inputs in the order given, so equal inputs give equal bits in every process.
 * `out` may be one of them. */
void reduce(void *out, const void *const *inputs, int ninputs, size_t count, ncclDataType_t type,
            ncclRedOp_t op);

/* Multiplies by one element of the same type. */
void scale(void *out, const void *in, const void *factor, size_t count, ncclDataType_t type);
