// Moving rows, which may be anywhere that the GPU can reach.

KERNEL(copy, View to, from;) {
    ELEMENT_OF(p->from);
    AT(p->to, row, column) = AT(p->from, row, column);
}

typedef struct { const float *top; i64 stride; } Column;

KERNEL(splice, View to; const Column *columns;) {
    ELEMENT_OF(p->to);
    AT(p->to, row, column) = p->columns[column].top[row * p->columns[column].stride];
}

KERNEL(gather, View to; const float *const *rows;) {
    ELEMENT_OF(p->to);
    AT(p->to, row, column) = p->rows[row][column];
}

typedef struct { float *to; const float *from; } RowPair;

KERNEL(copy_rows, const RowPair *pairs; i64 columns;) {
    const RowPair pair = p->pairs[index / p->columns];
    pair.to[index % p->columns] = pair.from[index % p->columns];
}

// Target `t` takes the rows `sources[starts[t]..starts[t + 1]]`, in that order.
KERNEL(scatter_add, View from; float *const *targets; const u32 *starts, *sources; const float *factors;) {
    ELEMENT_OF(p->from);
    float sum = p->targets[row][column];
    for (u32 at = p->starts[row]; at < p->starts[row + 1]; at++)
        sum += p->factors[p->sources[at]] * AT(p->from, (i64)p->sources[at], column);
    p->targets[row][column] = sum;
}

KERNEL(read_rows, View to; const void *from; i64 is_bf16;) {
    ELEMENT_OF(p->to);
    AT(p->to, row, column) = p->is_bf16 ? __uint_as_float((u32)((const u16 *)p->from)[index] << 16) : ((const float *)p->from)[index];
}

// BF16 is rounded to nearest, with ties to even.
KERNEL(write_rows, void *to; View from; i64 is_bf16;) {
    ELEMENT_OF(p->from);
    const float value = AT(p->from, row, column);
    const u32 bits = __float_as_uint(value);
    if (p->is_bf16) ((u16 *)p->to)[index] = magnitude_bits(value) > EXPONENT ? 0x7FC0 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
    else ((float *)p->to)[index] = value;
}
