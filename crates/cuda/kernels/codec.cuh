// E4M3, E2M1 and INT4, bit for bit as the codec crate has them.

// How values are stored. The last three are grids of codes.
enum { BF16, F16, F32, FP8, FP4, INT4 };

// The last place of a sum with this is 1.
#define INTEGER_CARRIER 12582912.0f

DEVICE int mantissa_bits(i64 grid) { return grid == FP4 ? 1 : 3; }
DEVICE float smallest_normal(i64 grid) { return grid == FP4 ? 1.0f : 0.015625f; }
DEVICE u32 sign_bit(i64 grid) { return grid == FP4 ? 8 : 0x80; }

DEVICE float value_of(u32 code, i64 grid) {
    if (grid == INT4) return (float)code - 8.0f;
    u32 sign = sign_bit(grid), size = code & (sign - 1), steps = 1u << mantissa_bits(grid);
    float normal = __uint_as_float((size << (23 - mantissa_bits(grid))) + __float_as_uint(smallest_normal(grid) / 2));
    float value = size == 0x7F ? NOT_A_NUMBER : size < steps ? size * (smallest_normal(grid) / steps) : normal;
    return code & sign ? -value : value;
}

// Ties go to even, and values past the range saturate.
DEVICE float nearest(float value, i64 grid) {
    if (grid == INT4) return fminf(fmaxf(value, -8.0f), 7.0f) + INTEGER_CARRIER - INTEGER_CARRIER;
    float size = fminf(fabsf(value), grid == FP4 ? 6.0f : 448.0f);
    u32 binade = larger(__float_as_uint(size) & EXPONENT, __float_as_uint(smallest_normal(grid)));
    float carrier = __uint_as_float(binade + ((u32)(23 - mantissa_bits(grid)) << 23));
    return copysignf(size + carrier - carrier, value);
}

DEVICE u32 code_of(float value, i64 grid) {
    float held = nearest(value, grid), size = fabsf(held), least = smallest_normal(grid);
    if (grid == INT4) return (u32)(held + 8.0f);
    u32 above = size < least ? __float_as_uint(size + least) - __float_as_uint(least)
                             : __float_as_uint(size) - __float_as_uint(least / 2);
    return above >> (23 - mantissa_bits(grid)) | (held < 0.0f ? sign_bit(grid) : 0);
}

// `ScaleSearch::candidate`, for NVFP4 or INT4.
DEVICE float candidate_scale(float peak, float peak_value, i64 grid) {
    const u32 dropped = grid == INT4 ? 16 : 20, largest = __float_as_uint(__uint_as_float(EXPONENT - 1) / (grid == INT4 ? 8.0f : 6.0f));
    u32 raised = __float_as_uint(peak / peak_value) + (1u << (dropped - 1));
    float scale = __uint_as_float((raised < largest ? raised : largest) >> dropped << dropped);
    if (grid == INT4 && scale < 0.5f) scale = scale + 0.5f - 0.5f;
    return fmaxf(scale, __uint_as_float((grid == INT4 ? 127u - 24 : 127u - 100) << 23));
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
        value = value_of(p->kind == FP8 ? weight.bytes[at] : weight.bytes[at / 2] >> at % 2 * 4 & 15, p->kind) * scale;
    }
    AT(p->to, row, column) = value;
}

// A warp for each group of a row.
WARP_KERNEL(round_groups, View to, from; i64 group, grid, is_power_of_two, is_static;) {
    i64 across = (p->from.columns + p->group - 1) / p->group;
    i64 row = index / LANES / across, first = index / LANES % across * p->group;
    i64 count = p->from.columns - first < p->group ? p->from.columns - first : p->group;
    u32 peak = 0;
    FOR_LANE(at, count) peak = larger(peak, magnitude_bits(AT(p->from, row, first + at)));
    peak = warp_largest(peak);
    float scale;
    if (p->grid == FP8) scale = fp8_scale(__uint_as_float(peak), p->is_power_of_two);
    else if (p->is_static) scale = nearest(__uint_as_float(peak) / 6.0f, FP8);
    else scale = p->is_power_of_two ? mxfp4_scale(peak) : candidate_scale(__uint_as_float(peak), 6.0f, FP4);
    FOR_LANE(at, count) {
        float rounded = nearest(AT(p->from, row, first + at) / scale, p->grid) * scale;
        AT(p->to, row, first + at) = peak < EXPONENT ? rounded : NOT_A_NUMBER;
    }
}

// A thread for each byte. Each `group` values of a row have one of its scales.
KERNEL(encode, u8 *codes; View values, scales; i64 group, grid;) {
    i64 each = p->grid == FP8 ? 1 : 2, row = index * each / p->values.columns, column = index * each % p->values.columns;
    float inverse = 1.0f / AT(p->scales, row, column / p->group);
    u32 code = code_of(AT(p->values, row, column) * inverse, p->grid);
    p->codes[index] = (u8)(each == 2 ? code | code_of(AT(p->values, row, column + 1) * inverse, p->grid) << 4 : code);
}
