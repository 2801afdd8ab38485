#include "reduce.h"

#include "kernels.h"

/* Partial results stay in a block this large, in the level-1 cache. */
enum { BLOCK_BYTES = 4096, BLOCK_FLOATS = BLOCK_BYTES / sizeof(float) };

const struct type_kernels *kernels = baseline_kernels;

/* The floating-point control register. A library may have set it to flush subnormals in some
 * ranks only, and then the ranks' results would differ. */
#if defined(__x86_64__)
#include <cpuid.h>

static uint64_t get_float_mode(void) { return __builtin_ia32_stmxcsr(); }
static void set_float_mode(uint64_t mode) { __builtin_ia32_ldmxcsr((unsigned)mode); }
static uint64_t standard_float_mode(uint64_t mode) { return (mode & 0x3f) | 0x1f80; }

__attribute__((constructor)) static void choose_kernels(void) {
    unsigned a, b, c, d;
    __builtin_cpu_init();
    if (__builtin_cpu_supports("avx2") && __get_cpuid(1, &a, &b, &c, &d) && (c & bit_F16C))
        kernels = avx2_kernels;
}
#elif defined(__aarch64__)
static uint64_t get_float_mode(void) {
    uint64_t mode;
    __asm__ volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
}
static void set_float_mode(uint64_t mode) { __asm__ volatile("msr fpcr, %0" : : "r"(mode)); }
static uint64_t standard_float_mode(uint64_t mode UNUSED) { return 0; }
#else
static uint64_t get_float_mode(void) { return 0; }
static void set_float_mode(uint64_t mode UNUSED) {}
static uint64_t standard_float_mode(uint64_t mode) { return mode; }
#endif

static uint64_t enter_standard_mode(void) {
    uint64_t mode = get_float_mode();
    if (mode != standard_float_mode(mode)) set_float_mode(standard_float_mode(mode));
    return mode;
}

static void restore_mode(uint64_t mode) {
    if (mode != standard_float_mode(mode)) set_float_mode(mode);
}

static const char *at(const void *buffer, size_t offset) { return (const char *)buffer + offset; }

static void reduce_native(char *out, const void *const *inputs, int ninputs, size_t count,
                          ncclDataType_t type, ncclRedOp_t op) {
    const struct type_kernels *loops = &kernels[type];
    const size_t unit = type_size(type);
    const size_t block = ninputs == 2 && op != ncclAvg ? count : BLOCK_BYTES / unit;
    _Alignas(CACHE_LINE) char partial[BLOCK_BYTES];
    for (size_t first = 0; first < count; first += block) {
        const size_t n = smaller(block, count - first), offset = first * unit;
        const void *so_far = at(inputs[0], offset);
        for (int i = 1; i < ninputs; i++) {
            void *to = i == ninputs - 1 ? out + offset : partial;
            loops->combine[op == ncclAvg ? ncclSum : op](to, so_far, at(inputs[i], offset), n);
            so_far = to;
        }
        if (op == ncclAvg) loops->divide(out + offset, ninputs, n);
    }
}

/* Accumulates in float32 and rounds once. */
static void reduce_widened(char *out, const void *const *inputs, int ninputs, size_t count,
                           ncclDataType_t type, ncclRedOp_t op) {
    const struct type_kernels *loops = &kernels[type], *wide = &kernels[ncclFloat32];
    _Alignas(CACHE_LINE) float partial[BLOCK_FLOATS], next[BLOCK_FLOATS];
    for (size_t first = 0; first < count; first += BLOCK_FLOATS) {
        const size_t n = smaller(BLOCK_FLOATS, count - first), offset = first * type_size(type);
        loops->widen(partial, at(inputs[0], offset), n);
        for (int i = 1; i < ninputs; i++) {
            loops->widen(next, at(inputs[i], offset), n);
            wide->combine[op == ncclAvg ? ncclSum : op](partial, partial, next, n);
        }
        if (op == ncclAvg) wide->divide(partial, ninputs, n);
        loops->narrow(out + offset, partial, n);
    }
}

void reduce(void *out, const void *const *inputs, int ninputs, size_t count, ncclDataType_t type,
            ncclRedOp_t op) {
    if (ninputs == 1) {
        memmove(out, inputs[0], count * type_size(type));
        return;
    }
    uint64_t mode = enter_standard_mode();
    (kernels[type].widen ? reduce_widened : reduce_native)(out, inputs, ninputs, count, type, op);
    restore_mode(mode);
}

static void scale_widened(char *out, const void *in, const void *factor, size_t count,
                          ncclDataType_t type) {
    const struct type_kernels *loops = &kernels[type];
    _Alignas(CACHE_LINE) float values[BLOCK_FLOATS];
    float wide_factor;
    loops->widen(&wide_factor, factor, 1);
    for (size_t first = 0; first < count; first += BLOCK_FLOATS) {
        const size_t n = smaller(BLOCK_FLOATS, count - first), offset = first * type_size(type);
        loops->widen(values, at(in, offset), n);
        kernels[ncclFloat32].multiply(values, values, &wide_factor, n);
        loops->narrow(out + offset, values, n);
    }
}

void scale(void *out, const void *in, const void *factor, size_t count, ncclDataType_t type) {
    uint64_t mode = enter_standard_mode();
    if (kernels[type].widen) scale_widened(out, in, factor, count, type);
    else kernels[type].multiply(out, in, factor, count);
    restore_mode(mode);
}
