// Scales and codes for a stack of weights that are held [in, out]. Neighbouring threads take neighbouring outputs.

KERNEL(group_peaks, View to, weight; i64 inputs, group;) {
    ELEMENT_OF(p->to);
    const i64 groups = (p->inputs + p->group - 1) / p->group, first = row % groups * p->group;
    float peak = 0.0f;
    for (i64 at = first; at < first + p->group && at < p->inputs; at++)
        peak = fmaxf(peak, fabsf(AT(p->weight, row / groups * p->inputs + at, column)));
    AT(p->to, row, column) = peak;
}

// Each `block` outputs share a scale.
KERNEL(fp8_scales, View to, peaks; i64 block, is_power_of_two;) {
    ELEMENT_OF(p->to);
    float peak = 0.0f;
    for (i64 at = column / p->block * p->block; at < (column / p->block + 1) * p->block && at < p->to.columns; at++)
        peak = fmaxf(peak, AT(p->peaks, row, at));
    AT(p->to, row, column) = fp8_scale(peak, p->is_power_of_two);
}

KERNEL(mxfp4_scales, View to, peaks, weight; const float *importance;) {
    ELEMENT_OF(p->to);
    const float shares[3] = {0.25f, 0.5f, 0.125f};
    float binade = __uint_as_float(larger(__float_as_uint(AT(p->peaks, row, column)), (127u - 50) << 23) & EXPONENT), least = 0.0f;
    for (int turn = 0; turn < 3; turn++) {
        float inverse = 1.0f / (binade * shares[turn]), cost = 0.0f;
        for (i64 at = row * 32; at < (row + 1) * 32; at++) {
            float scaled = AT(p->weight, at, column) * inverse, error = (nearest(scaled, FP4) - scaled) * shares[turn];
            cost += p->importance[at] * error * error;
        }
        if (turn == 0 || cost < least) {
            least = cost;
            AT(p->to, row, column) = binade * shares[turn];
        }
    }
}

// For NVFP4 and INT4. Errors are taken relative to the first candidate, so that none overflows.
KERNEL(searched_scales, View to, peaks, weight; const float *importance, *peak_values; i64 candidates, group, grid;) {
    ELEMENT_OF(p->to);
    const float peak = AT(p->peaks, row, column), unit = candidate_scale(peak, p->peak_values[0], p->grid);
    float best = unit, least = INFINITE;
    for (i64 turn = 0; turn < p->candidates; turn++) {
        const float scale = candidate_scale(peak, p->peak_values[turn], p->grid), inverse = 1.0f / scale;
        float cost = 0.0f;
        for (i64 at = row * p->group; at < (row + 1) * p->group; at++) {
            float scaled = AT(p->weight, at, column) * inverse, error = nearest(scaled, p->grid) - scaled;
            cost += p->importance[at] * error * error;
        }
        cost *= scale / unit * (scale / unit);
        if (cost < least) {
            least = cost;
            best = scale;
        }
    }
    AT(p->to, row, column) = best;
}

// A thread for each output of each weight rounds a block of inputs, from the last to the first. All views but `scales`
// are the first weight's block. The next weight's is `inputs` rows further down, and its pulls `block` rows. Each
// input's pull is replaced by the change in its error.
KERNEL(round_block, View errors, pulls, target, coupling, scales; const u32 *groups; i64 inputs, block, grid;) {
    const i64 member = index / p->errors.columns, column = index % p->errors.columns;
    const i64 first = member * p->inputs, first_pull = member * p->block;
    for (i64 input = p->errors.rows - 1; input >= 0; input--) {
        const float *coupling = &AT(p->coupling, first + input, 0);
        const float error = AT(p->errors, first + input, column), target = AT(p->target, first + input, column);
        float pull = AT(p->pulls, first_pull + input, column);
        for (i64 later = input + 1; later < p->errors.rows; later++) pull += coupling[later] * AT(p->pulls, first_pull + later, column);
        float scale = AT(p->scales, (i64)p->groups[first + input], column);
        float moved = nearest((target + error - pull * (1.0f / coupling[input])) / scale, p->grid) * scale - target;
        AT(p->pulls, first_pull + input, column) = moved - error;
        AT(p->errors, first + input, column) = moved;
    }
}
