/* Every instruction set's loops, against slow arithmetic written from the formats' definitions. */
#include "harness.h"

#include <fenv.h>
#include <math.h>

#include "kernels.h"
#include "reduce.h"

static const struct format {
    ncclDataType_t type;
    int width, mantissa, bias;
    unsigned largest; /* the code of the largest finite value */
    bool has_infinity, saturates;
} FORMATS[] = {
    {ncclFloat16, 16, 10, 15, 0x7bff, true, false},
    {ncclBfloat16, 16, 7, 127, 0x7f7f, true, false},
    {ncclFloat8e4m3, 8, 3, 7, 0x7e, false, true},
    {ncclFloat8e5m2, 8, 2, 15, 0x7b, true, true},
};

/* What a positive code would be worth if no code were special. */
static double plain_value(const struct format *f, unsigned code) {
    int exponent = (int)(code >> f->mantissa), fraction = (int)(code & ((1u << f->mantissa) - 1));
    if (exponent == 0) return ldexp(fraction, 1 - f->bias - f->mantissa);
    return ldexp(fraction + (1 << f->mantissa), exponent - f->bias - f->mantissa);
}

/* A whole vector and a remainder of equal elements, at an odd address. */
enum { LANES = 35 };

static float widen(const struct format *f, unsigned code) {
    const size_t unit = type_size(f->type);
    char codes[1 + 2 * LANES];
    float values[LANES];
    for (size_t i = 0; i < LANES; i++) memcpy(codes + 1 + i * unit, &code, unit);
    kernels[f->type].widen(values, codes + 1, LANES);
    CHECK(isnan(values[0]) ? isnan(values[LANES - 1]) : values[0] == values[LANES - 1]);
    return values[0];
}

static unsigned narrow(const struct format *f, float value) {
    const size_t unit = type_size(f->type);
    char codes[1 + 2 * LANES];
    float values[LANES];
    unsigned first = 0, last = 0;
    for (size_t i = 0; i < LANES; i++) values[i] = value;
    kernels[f->type].narrow(codes + 1, values, LANES);
    memcpy(&first, codes + 1, unit);
    memcpy(&last, codes + 1 + (LANES - 1) * unit, unit);
    CHECK(first == last);
    return first;
}

static void check_format(const struct format *f) {
    const unsigned sign = 1u << (f->width - 1);
    for (unsigned code = 0; code <= f->largest; code++) {
        const float value = (float)plain_value(f, code);
        CHECK(widen(f, code) == value && widen(f, code | sign) == -value);
        CHECK(narrow(f, value) == code && narrow(f, -value) == (code | sign));

        const float halfway = (float)((plain_value(f, code) + plain_value(f, code + 1)) / 2);
        const unsigned above = code == f->largest && f->saturates ? code : code + 1;
        CHECK(narrow(f, nextafterf(halfway, 0)) == code);
        CHECK(narrow(f, halfway) == (code % 2 ? above : code));
        CHECK(narrow(f, nextafterf(halfway, INFINITY)) == above);
    }
    for (unsigned code = f->largest + 1; code < sign; code++)
        CHECK(f->has_infinity && code == f->largest + 1 ? widen(f, code) == INFINITY
                                                        : isnan(widen(f, code)));
    CHECK(isnan(widen(f, narrow(f, NAN))));
    CHECK(narrow(f, -INFINITY) == (sign | (f->largest + 1)));
}

static void with_each_instruction_set(void (*check)(void)) {
    const struct type_kernels *best = kernels;
    check();
    kernels = baseline_kernels;
    if (best != baseline_kernels) check();
    kernels = best;
}

static void check_formats(void) {
    for (size_t i = 0; i < LENGTH(FORMATS); i++) check_format(&FORMATS[i]);
}

TEST(arithmetic_converts_every_narrow_float_and_rounds_to_even) {
    with_each_instruction_set(check_formats);
}

enum { INPUTS = 3, COUNT = 4099 };

static bool is_signed(ncclDataType_t type) { return type % 2 == 0; }

static __int128 load_integer(const char *at, ncclDataType_t type) {
    const int spare = 64 - 8 * (int)type_size(type);
    uint64_t bits = 0;
    memcpy(&bits, at, type_size(type));
    return is_signed(type) ? (__int128)((int64_t)(bits << spare) >> spare) : (__int128)bits;
}

static void check_integer(const char *got, const void *const *inputs, size_t offset,
                          ncclDataType_t type, ncclRedOp_t op) {
    __int128 expected = load_integer((const char *)inputs[0] + offset, type);
    for (int i = 1; i < INPUTS; i++) {
        __int128 value = load_integer((const char *)inputs[i] + offset, type);
        if (op == ncclProd) expected = (uint64_t)expected * (uint64_t)value;
        else if (op == ncclMax) expected = value > expected ? value : expected;
        else if (op == ncclMin) expected = value < expected ? value : expected;
        else expected += value;
    }
    if (op == ncclAvg) expected = load_integer((const char *)&expected, type) / INPUTS;
    CHECK(memcmp(got, &expected, type_size(type)) == 0);
}

static double load_float(const char *at, ncclDataType_t type) {
    union {
        float single;
        double twice;
    } value;
    if (kernels[type].widen) kernels[type].widen(&value.single, at, 1);
    else memcpy(&value, at, type_size(type));
    return type == ncclFloat64 ? value.twice : value.single;
}

static void check_float(const char *got, const void *const *inputs, size_t offset,
                        ncclDataType_t type, ncclRedOp_t op) {
    double expected = load_float((const char *)inputs[0] + offset, type);
    for (int i = 1; i < INPUTS; i++) {
        double value = load_float((const char *)inputs[i] + offset, type);
        if (isnan(value) || isnan(expected)) expected = NAN;
        else if (op == ncclProd) expected *= value;
        else if (op == ncclMax) expected = fmax(expected, value);
        else if (op == ncclMin) expected = fmin(expected, value);
        else expected += value;
        if (type != ncclFloat64) expected = (float)expected;
    }
    if (op == ncclAvg) expected /= INPUTS;
    if (type != ncclFloat64) expected = (float)expected;
    if (kernels[type].narrow) {
        char rounded[2];
        kernels[type].narrow(rounded, &(float){(float)expected}, 1);
        expected = load_float(rounded, type);
    }
    CHECK(isnan(expected) ? isnan(load_float(got, type)) : load_float(got, type) == expected);
}

static void check_reductions(void) {
    static char data[INPUTS][1 + 8 * COUNT], out[1 + 8 * COUNT];
    const void *inputs[INPUTS];
    uint64_t seed = 1;
    for (int i = 0; i < INPUTS; i++) {
        for (size_t k = 0; k < sizeof *data; k++) data[i][k] = (char)next_random(&seed);
        inputs[i] = data[i] + 1;
    }
    for (ncclDataType_t type = 0; type < ncclNumTypes; type++)
        for (ncclRedOp_t op = 0; op < ncclNumOps; op++) {
            reduce(out + 1, inputs, INPUTS, COUNT, type, op);
            for (size_t at = 0; at < COUNT * type_size(type); at += type_size(type))
                (type < ncclFloat16 ? check_integer : check_float)(out + 1 + at, inputs, at, type,
                                                                   op);
        }
}

TEST(arithmetic_reduces_random_bits_of_every_type) { with_each_instruction_set(check_reductions); }

TEST(arithmetic_ignores_and_keeps_the_callers_rounding_mode) {
    const float one = 1, tiny = 0x1p-30f;
    float sum;
    fesetround(FE_UPWARD);
    reduce(&sum, (const void *[]){&one, &tiny}, 2, 1, ncclFloat32, ncclSum);
    const int mode = fegetround();
    fesetround(FE_TONEAREST);
    CHECK(sum == 1 && mode == FE_UPWARD);
}
