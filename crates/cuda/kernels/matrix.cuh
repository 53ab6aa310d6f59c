// Scaling, reordering and summing the values of a matrix, or of a stack of them.

// The rows of `from` repeat.
KERNEL(add_scaled, View to, from; double factor;) {
    ELEMENT_OF(p->to);
    AT(p->to, row, column) += (float)p->factor * AT(p->from, row % p->from.rows, column);
}

// Each 256 threads write 8 rows of 32, so that they use the whole of each line that they read. The members of `to` have
// `height` rows.
KERNEL(transpose, View to, from; i64 height, lower_only;) {
    const i64 across = (p->to.columns + 31) / 32;
    const i64 row = index / 256 / across * 8 + index % 256 / 32, column = index / 256 % across * 32 + index % 32;
    if (row < p->to.rows && column < (p->lower_only ? row % p->height : p->to.columns))
        AT(p->to, row, column) = AT(p->from, row / p->height * p->to.columns + column, row % p->height);
}

KERNEL(diagonals, float *to; View squares;) {
    p->to[index] = AT(p->squares, index, index % p->squares.columns);
}

KERNEL(reorder, View to, from; const u32 *order; const float *added;) {
    ELEMENT_OF(p->to);
    const i64 first = row - row % p->to.columns;
    const float value = AT(p->from, first + p->order[row], (i64)p->order[first + column]);
    AT(p->to, row, column) = first + column == row ? value + p->added[row] : value;
}

// Clears the lower triangles, and marks each square whose factorization failed.
KERNEL(finish_factors, View to; const int *verdicts;) {
    ELEMENT_OF(p->to);
    if (column < row % p->to.columns) AT(p->to, row, column) = 0.0f;
    else if (p->verdicts[row / p->to.columns]) AT(p->to, row, column) = NOT_A_NUMBER;
}

KERNEL(scale, View to; double factor, cap;) {
    p->to.at[index] = soft_cap(p->to.at[index] * (float)p->factor, (float)p->cap);
}

// Each `height` rows have a factor for each column. With a height of 0, each row has one factor.
KERNEL(rescale, View to; const float *factors; i64 height;) {
    ELEMENT_OF(p->to);
    AT(p->to, row, column) *= p->factors[p->height ? row / p->height * p->to.columns + column : row];
}

// Each row of `to` sums the squares of `run` rows of `from`. A run ends with its member, which has `height` rows.
KERNEL(column_squares, View to, from; i64 height, run;) {
    ELEMENT_OF(p->to);
    const i64 runs = (p->height + p->run - 1) / p->run, first = row % runs * p->run;
    float sum = 0.0f;
    for (i64 at = first; at < first + p->run && at < p->height; at++) {
        const float value = AT(p->from, row / runs * p->height + at, column);
        sum += value * value;
    }
    AT(p->to, row, column) = sum;
}

// Each row of `to` takes `runs` rows of `from`.
KERNEL(add_runs, View to, from; i64 runs;) {
    ELEMENT_OF(p->to);
    float sum = 0.0f;
    for (i64 at = row * p->runs; at < (row + 1) * p->runs; at++) sum += AT(p->from, at, column);
    AT(p->to, row, column) += sum;
}

// One warp, on a column of magnitudes.
WARP_KERNEL(raise_peak, float *peak; View from;) {
    u32 peak = index ? 0 : magnitude_bits(*p->peak);
    FOR_LANE(row, p->from.rows) peak = larger(peak, magnitude_bits(AT(p->from, row, 0)));
    peak = warp_largest(peak);
    if (index == 0) *p->peak = __uint_as_float(peak);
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
