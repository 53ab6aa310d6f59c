// Moving, scaling and summing the values of a matrix.

KERNEL(copy, View to, from;) {
    ELEMENT_OF(p->from);
    AT(p->to, row, column) = AT(p->from, row, column);
}

KERNEL(add, View to, from;) {
    ELEMENT_OF(p->from);
    AT(p->to, row, column) += AT(p->from, row, column);
}

KERNEL(gather, View to, from; const u32 *rows;) {
    ELEMENT_OF(p->to);
    AT(p->to, row, column) = AT(p->from, (i64)p->rows[row], column);
}

// Target `t` takes the rows `sources[starts[t]..starts[t + 1]]`, in that order.
KERNEL(scatter_add, View to, from; const u32 *targets, *starts, *sources; const float *factors;) {
    ELEMENT_OF(p->to);
    float *sum = &AT(p->to, (i64)p->targets[row], column);
    for (u32 at = p->starts[row]; at < p->starts[row + 1]; at++)
        *sum += p->factors[p->sources[at]] * AT(p->from, (i64)p->sources[at], column);
}

// Each 256 threads write 8 rows of 32, so that they use the whole of each line that they read.
KERNEL(transpose, View to, from; i64 lower_only;) {
    i64 across = (p->to.columns + 31) / 32;
    i64 row = index / 256 / across * 8 + index % 256 / 32, column = index / 256 % across * 32 + index % 32;
    if (row < p->to.rows && column < (p->lower_only ? row : p->to.columns)) AT(p->to, row, column) = AT(p->from, column, row);
}

KERNEL(clear_lower, View to;) {
    ELEMENT_OF(p->to);
    if (column < row) AT(p->to, row, column) = 0.0f;
}

KERNEL(scale, View to; double factor, cap;) {
    p->to.at[index] = soft_cap(p->to.at[index] * (float)p->factor, (float)p->cap);
}

KERNEL(rescale, View to; const float *factors; i64 by_row;) {
    ELEMENT_OF(p->to);
    AT(p->to, row, column) *= p->factors[p->by_row ? row : column];
}

// Each row of `to` sums `run` rows of `from`, or their squares.
KERNEL(column_sums, View to, from; i64 run, squared;) {
    ELEMENT_OF(p->to);
    float sum = 0.0f;
    for (i64 at = row * p->run; at < (row + 1) * p->run && at < p->from.rows; at++)
        sum += p->squared ? AT(p->from, at, column) * AT(p->from, at, column) : AT(p->from, at, column);
    AT(p->to, row, column) = sum;
}

// For each row: its sum of squares, that of its difference from `other`, and its largest magnitude.
WARP_KERNEL(row_sums, View to, from, other;) {
    i64 row = index / LANES;
    float squares = 0.0f, error = 0.0f;
    u32 peak = 0;
    FOR_LANE(column, p->from.columns) {
        float value = AT(p->from, row, column), gap = value - AT(p->other, row, column);
        squares += value * value;
        error += gap * gap;
        peak = larger(peak, magnitude_bits(value));
    }
    squares = warp_sum(squares);
    error = warp_sum(error);
    peak = warp_largest(peak);
    if (index % LANES < 3) AT(p->to, row, index % LANES) = index % LANES == 0 ? squares : index % LANES == 1 ? error : __uint_as_float(peak);
}
