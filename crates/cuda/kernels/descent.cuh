// Scales and codes for a weight that is held [in, out]. Neighbouring threads take neighbouring outputs.

KERNEL(group_peaks, View to, weight; i64 group;) {
    ELEMENT_OF(p->to);
    float peak = 0.0f;
    for (i64 at = row * p->group; at < (row + 1) * p->group && at < p->weight.rows; at++) peak = fmaxf(peak, fabsf(AT(p->weight, at, column)));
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
            float scaled = AT(p->weight, at, column) * inverse, error = (nearest(scaled, 1) - scaled) * shares[turn];
            cost += p->importance[at] * error * error;
        }
        if (turn == 0 || cost < least) {
            least = cost;
            AT(p->to, row, column) = binade * shares[turn];
        }
    }
}

// A thread for each output rounds a block of inputs, from the last to the first. All views but `scales` are the
// block's. Each input's pull is replaced by the change in its error.
KERNEL(round_block, View errors, pulls, target, coupling, scales; const u32 *groups; i64 is_fp4;) {
    for (i64 input = p->errors.rows - 1; input >= 0; input--) {
        float pull = AT(p->pulls, input, index), error = AT(p->errors, input, index), target = AT(p->target, input, index);
        for (i64 later = input + 1; later < p->errors.rows; later++) pull += AT(p->coupling, input, later) * AT(p->pulls, later, index);
        float scale = AT(p->scales, (i64)p->groups[input], index);
        float moved = nearest((target + error - pull * (1.0f / AT(p->coupling, input, input))) / scale, p->is_fp4) * scale - target;
        AT(p->pulls, input, index) = moved - error;
        AT(p->errors, input, index) = moved;
    }
}
