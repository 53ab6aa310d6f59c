// E4M3 and E2M1, bit for bit as the codec crate has them.

DEVICE int mantissa_bits(i64 is_fp4) { return is_fp4 ? 1 : 3; }
DEVICE float smallest_normal(i64 is_fp4) { return is_fp4 ? 1.0f : 0.015625f; }

DEVICE float value_of(u32 code, i64 is_fp4) {
    u32 sign = is_fp4 ? 8 : 0x80, size = code & (sign - 1), steps = 1u << mantissa_bits(is_fp4);
    float normal = __uint_as_float((size << (23 - mantissa_bits(is_fp4))) + __float_as_uint(smallest_normal(is_fp4) / 2));
    float value = size == 0x7F ? NOT_A_NUMBER : size < steps ? size * (smallest_normal(is_fp4) / steps) : normal;
    return code & sign ? -value : value;
}

// Ties go to even, and values past the range saturate.
DEVICE float nearest(float value, i64 is_fp4) {
    float size = fminf(fabsf(value), is_fp4 ? 6.0f : 448.0f);
    u32 binade = larger(__float_as_uint(size) & EXPONENT, __float_as_uint(smallest_normal(is_fp4)));
    float carrier = __uint_as_float(binade + ((u32)(23 - mantissa_bits(is_fp4)) << 23));
    return copysignf(size + carrier - carrier, value);
}

DEVICE u32 code_of(float value, i64 is_fp4) {
    float held = nearest(value, is_fp4), size = fabsf(held), least = smallest_normal(is_fp4);
    u32 above = size < least ? __float_as_uint(size + least) - __float_as_uint(least)
                             : __float_as_uint(size) - __float_as_uint(least / 2);
    return above >> (23 - mantissa_bits(is_fp4)) | (held < 0.0f ? (is_fp4 ? 8 : 0x80) : 0);
}

DEVICE float fp8_scale(float peak, i64 is_power_of_two) {
    const float least = __uint_as_float(1u << 23);
    if (peak < least) return 1.0f;
    float exact = fmaxf(peak / 448.0f, least);
    return is_power_of_two ? __uint_as_float((__float_as_uint(exact) + (1u << 23) - 1) & EXPONENT) : exact;
}

DEVICE float mxfp4_scale(u32 peak_bits) {
    u32 exponent = larger((peak_bits + (1u << 21)) >> 23, 2) - 2;
    return __uint_as_float(exponent == 0 ? 1u << 22 : (exponent < 252 ? exponent : 252) << 23);
}

DEVICE float widen_f16(u32 bits) {
    u32 size = __float_as_uint(__uint_as_float((bits & 0x7FFF) << 13) * __uint_as_float((127u + 112) << 23));
    return __uint_as_float(size | ((bits & 0x7C00) == 0x7C00 ? EXPONENT : 0) | (bits & 0x8000) << 16);
}

enum { BF16, F16, F32, FP8, FP4 };

typedef struct { const u8 *bytes; const float *scales; } Stored;

// Of each weight, `height` rows from `first` on. `skipped` rows of the first block of scales lie before the stored ones.
KERNEL(decode, View to; const Stored *weights; i64 first, height,
       kind, row_step, column_step, skipped, block_rows, block_columns;) {
    ELEMENT_OF(p->to);
    const Stored weight = p->weights[row / p->height];
    const i64 stored_row = p->first + row % p->height, at = stored_row * p->row_step + column * p->column_step;
    float value;
    if (p->kind == BF16) value = __uint_as_float((u32)((const u16 *)weight.bytes)[at] << 16);
    else if (p->kind == F16) value = widen_f16(((const u16 *)weight.bytes)[at]);
    else if (p->kind == F32) value = ((const float *)weight.bytes)[at];
    else {
        i64 across = (p->to.columns + p->block_columns - 1) / p->block_columns;
        float scale = weight.scales[(p->skipped + stored_row) / p->block_rows * across + column / p->block_columns];
        value = (p->kind == FP8 ? value_of(weight.bytes[at], 0) : value_of(weight.bytes[at / 2] >> at % 2 * 4 & 15, 1)) * scale;
    }
    AT(p->to, row, column) = value;
}

// A warp for each group of a row.
WARP_KERNEL(round_groups, View to, from; i64 group, is_fp4, is_power_of_two;) {
    i64 across = (p->from.columns + p->group - 1) / p->group;
    i64 row = index / LANES / across, first = index / LANES % across * p->group;
    i64 count = p->from.columns - first < p->group ? p->from.columns - first : p->group;
    u32 peak = 0;
    FOR_LANE(at, count) peak = larger(peak, magnitude_bits(AT(p->from, row, first + at)));
    peak = warp_largest(peak);
    float scale = p->is_fp4 ? mxfp4_scale(peak) : fp8_scale(__uint_as_float(peak), p->is_power_of_two);
    FOR_LANE(at, count) {
        float rounded = nearest(AT(p->from, row, first + at) / scale, p->is_fp4) * scale;
        AT(p->to, row, first + at) = peak < EXPONENT ? rounded : NOT_A_NUMBER;
    }
}

// A thread for each byte. Each `group` values of a row have one of its scales.
KERNEL(encode, u8 *codes; View values, scales; i64 group, is_fp4;) {
    i64 each = p->is_fp4 ? 2 : 1, row = index * each / p->values.columns, column = index * each % p->values.columns;
    float inverse = 1.0f / AT(p->scales, row, column / p->group);
    u32 code = code_of(AT(p->values, row, column) * inverse, p->is_fp4);
    p->codes[index] = (u8)(p->is_fp4 ? code | code_of(AT(p->values, row, column + 1) * inverse, 1) << 4 : code);
}
