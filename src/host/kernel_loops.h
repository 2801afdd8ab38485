/* Defines the table KERNELS, with every function under the attribute TARGET. The loops are written
 * without branches so that the compiler vectorises them. An includer whose instruction set converts
 * float16 defines HALF_LANES, half_lanes_widen and half_lanes_narrow. */
#include "kernels.h"

/* An output is either one of the inputs or apart from them, never shifted against one. */
#ifdef __clang__
#define EACH(i, count)                                                                             \
    _Pragma("clang loop vectorize(assume_safety)") for (size_t i = 0; i < count; i++)
#else
#define EACH(i, count) _Pragma("GCC ivdep") for (size_t i = 0; i < count; i++)
#endif
#define INLINE TARGET __attribute__((always_inline)) static inline

#define ELEMENT(name, type) typedef type name __attribute__((aligned(1), may_alias))
ELEMENT(i8, int8_t);
ELEMENT(u8, uint8_t);
ELEMENT(u16, uint16_t);
ELEMENT(i32, int32_t);
ELEMENT(u32, uint32_t);
ELEMENT(i64, int64_t);
ELEMENT(u64, uint64_t);
ELEMENT(f32, float);
ELEMENT(f64, double);

#define COMBINE(name, T, expression)                                                               \
    TARGET static void name##_##T(void *out, const void *left, const void *right, size_t count) {  \
        EACH(i, count) {                                                                           \
            T a = ((const T *)left)[i], b = ((const T *)right)[i];                                 \
            ((T *)out)[i] = (T)(expression);                                                       \
        }                                                                                          \
    }

/* Signed integers use the unsigned loops: the bits are the same, and overflow is defined. */
#define ARITHMETIC(T)                                                                              \
    COMBINE(sum, T, a + b)                                                                         \
    COMBINE(prod, T, (a) * b)                                                                      \
    TARGET static void multiply_##T(void *out, const void *in, const void *by, size_t count) {     \
        const T factor = *(const T *)by;                                                           \
        EACH(i, count) ((T *)out)[i] = (T)(((const T *)in)[i] * factor);                           \
    }

/* `Exact` is a type whose quotient, cut to T, is T's own; floating ones divide in vectors. */
#define DIVIDE(T, Exact)                                                                           \
    TARGET static void divide_##T(void *values, int divisor, size_t count) {                       \
        EACH(i, count) ((T *)values)[i] = (T)((Exact)((T *)values)[i] / (Exact)divisor);           \
    }

#define INTEGER(T, Exact)                                                                          \
    COMBINE(max, T, a > b ? a : b)                                                                 \
    COMBINE(min, T, a < b ? a : b)                                                                 \
    DIVIDE(T, Exact)

/* A NaN on either side wins, as in NumPy. */
#define FLOATING(T)                                                                                \
    COMBINE(max, T, ((a > b) | (a != a)) ? a : b)                                                  \
    COMBINE(min, T, ((a < b) | (a != a)) ? a : b)                                                  \
    ARITHMETIC(T)                                                                                  \
    DIVIDE(T, T)

ARITHMETIC(u8)
ARITHMETIC(u32)
ARITHMETIC(u64)
INTEGER(i8, float)
INTEGER(u8, float)
INTEGER(i32, double)
INTEGER(u32, double)
INTEGER(i64, int64_t)
INTEGER(u64, uint64_t)
FLOATING(f32)
FLOATING(f64)

INLINE int32_t bits_of(float value) {
    int32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

INLINE float float_of(int32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

/* Not `?:`, from which the compiler would make a branch around the float arithmetic. */
INLINE int32_t choose(bool condition, int32_t yes, int32_t no) {
    return (yes & -(int32_t)condition) | (no & ((int32_t)condition - 1));
}

enum { F32_MANTISSA = 23, F32_BIAS = 127, F32_INFINITY = 0x7f800000, F32_NAN = 0x7fc00000 };

/* A floating format with a narrower exponent than float32's. The last four are codes. */
struct format {
    int width, mantissa, bias;
    int32_t largest, overflow, infinity, nan;
};

/* Like a GPU, the 8-bit formats saturate. e4m3 has no infinity. */
#define HALF ((struct format){16, 10, 15, 0x7bff, 0x7c00, 0x7c00, 0x7e00})
#define E4M3 ((struct format){8, 3, 7, 0x7e, 0x7e, 0x7f, 0x7f})
#define E5M2 ((struct format){8, 2, 15, 0x7b, 0x7b, 0x7c, 0x7e})

/* The float32 whose last mantissa bit is worth the format's smallest subnormal. */
INLINE int32_t subnormal_anchor(struct format f) {
    return (F32_BIAS + F32_MANTISSA + 1 - f.bias - f.mantissa) << F32_MANTISSA;
}

INLINE float decode(int32_t code, struct format f) {
    const int32_t anchor = subnormal_anchor(f), magnitude = code & ((1 << (f.width - 1)) - 1);
    int32_t bits =
        (magnitude << (F32_MANTISSA - f.mantissa)) + ((F32_BIAS - f.bias) << F32_MANTISSA);
    int32_t subnormal = bits_of(float_of(anchor + magnitude) - float_of(anchor));
    bits = choose(magnitude < 1 << f.mantissa, subnormal, bits);
    bits = choose(magnitude > f.largest, F32_NAN, bits);
    if (f.infinity != f.nan) bits = choose(magnitude == f.infinity, F32_INFINITY, bits);
    return float_of(bits | (int32_t)((uint32_t)(code ^ magnitude) << (32 - f.width)));
}

/* Drops `shift` bits, rounding to the nearest and ties to even. */
INLINE int32_t round_off(int32_t bits, int shift) {
    uint32_t value = (uint32_t)bits;
    return (int32_t)((value + (1u << (shift - 1)) - 1 + (value >> shift & 1)) >> shift);
}

INLINE int32_t encode(float value, struct format f) {
    const int32_t anchor = subnormal_anchor(f), magnitude = bits_of(value) & INT32_MAX;
    int32_t code =
        round_off(magnitude, F32_MANTISSA - f.mantissa) - ((F32_BIAS - f.bias) << f.mantissa);
    int32_t subnormal = bits_of(float_of(magnitude) + float_of(anchor)) - anchor;
    code = choose(magnitude < (F32_BIAS + 1 - f.bias) << F32_MANTISSA, subnormal, code);
    code = choose(code > f.largest, f.overflow, code);
    code = choose(magnitude == F32_INFINITY, f.infinity, code);
    code = choose(magnitude > F32_INFINITY, f.nan, code);
    return code | (int32_t)((uint32_t)bits_of(value) >> 31 << (f.width - 1));
}

#define CONVERSIONS(name, T, format)                                                               \
    TARGET static void widen_##name(float *out, const void *in, size_t count) {                    \
        EACH(i, count) out[i] = decode(((const T *)in)[i], format);                                \
    }                                                                                              \
    TARGET static void narrow_##name(void *out, const float *in, size_t count) {                   \
        EACH(i, count) ((T *)out)[i] = (T)encode(in[i], format);                                   \
    }

CONVERSIONS(e4m3, u8, E4M3)
CONVERSIONS(e5m2, u8, E5M2)

#ifdef HALF_LANES
TARGET static void widen_half(float *out, const void *in, size_t count) {
    size_t i = 0;
    for (; i + HALF_LANES <= count; i += HALF_LANES) half_lanes_widen(out + i, (const u16 *)in + i);
    for (; i < count; i++) out[i] = decode(((const u16 *)in)[i], HALF);
}

TARGET static void narrow_half(void *out, const float *in, size_t count) {
    size_t i = 0;
    for (; i + HALF_LANES <= count; i += HALF_LANES) half_lanes_narrow((u16 *)out + i, in + i);
    for (; i < count; i++) ((u16 *)out)[i] = (uint16_t)encode(in[i], HALF);
}
#else
CONVERSIONS(half, u16, HALF)
#endif

TARGET static void widen_bfloat(float *out, const void *in, size_t count) {
    EACH(i, count) out[i] = float_of((int32_t)((uint32_t)((const u16 *)in)[i] << 16));
}

TARGET static void narrow_bfloat(void *out, const float *in, size_t count) {
    EACH(i, count) {
        int32_t bits = bits_of(in[i]);
        bool is_nan = (bits & INT32_MAX) > F32_INFINITY;
        ((u16 *)out)[i] = (uint16_t)choose(is_nan, F32_NAN >> 16, round_off(bits, 16));
    }
}

#define NATIVE(T, Bits)                                                                            \
    {.combine = {sum_##Bits, prod_##Bits, max_##T, min_##T},                                       \
     .multiply = multiply_##Bits,                                                                  \
     .divide = divide_##T}
#define WIDENED(name) {.widen = widen_##name, .narrow = narrow_##name}

const struct type_kernels KERNELS[ncclNumTypes] = {
    [ncclInt8] = NATIVE(i8, u8),      [ncclUint8] = NATIVE(u8, u8),
    [ncclInt32] = NATIVE(i32, u32),   [ncclUint32] = NATIVE(u32, u32),
    [ncclInt64] = NATIVE(i64, u64),   [ncclUint64] = NATIVE(u64, u64),
    [ncclFloat32] = NATIVE(f32, f32), [ncclFloat64] = NATIVE(f64, f64),
    [ncclFloat16] = WIDENED(half),    [ncclBfloat16] = WIDENED(bfloat),
    [ncclFloat8e4m3] = WIDENED(e4m3), [ncclFloat8e5m2] = WIDENED(e5m2),
};
