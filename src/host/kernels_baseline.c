/* The loops for what every processor of the architecture has: SSE2, or NEON. */
#include "base.h"

#ifdef __aarch64__
#include <arm_neon.h>

#define HALF_LANES 4

static inline void half_lanes_widen(float *out, const void *in) {
    vst1q_f32(out, vcvt_f32_f16(vreinterpret_f16_u8(vld1_u8(in))));
}

static inline void half_lanes_narrow(void *out, const float *in) {
    vst1_u8(out, vreinterpret_u8_f16(vcvt_f16_f32(vld1q_f32(in))));
}
#endif

#define TARGET
#define KERNELS baseline_kernels
#include "kernel_loops.h"
