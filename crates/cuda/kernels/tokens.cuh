// Operations on each token by itself.

// A warp for each run of `size` values.
WARP_KERNEL(normalize, View to, from; const float *weight, *bias; i64 size; double offset, epsilon;) {
    i64 across = p->from.columns / p->size, row = index / LANES / across, first = index / LANES % across * p->size;
    const float *values = &AT(p->from, row, first);
    float mean = 0.0f, squares = 0.0f;
    if (p->bias) {
        FOR_LANE(at, p->size) mean += values[at];
        mean = warp_sum(mean) / p->size;
    }
    FOR_LANE(at, p->size) squares += (values[at] - mean) * (values[at] - mean);
    float factor = 1.0f / sqrtf(warp_sum(squares) / p->size + (float)p->epsilon);
    FOR_LANE(at, p->size)
        AT(p->to, row, first + at) = (values[at] - mean) * factor * ((float)p->offset + p->weight[at]) + (p->bias ? p->bias[at] : 0.0f);
}

// A thread for each pair of a token, in all heads.
KERNEL(rotate, View heads; const u32 *positions; const float *frequencies; i64 pairs, head_size, start, interleaved; double magnitude;) {
    i64 row = index / p->pairs, pair = index % p->pairs, gap = p->interleaved ? 1 : p->pairs;
    float angle = (float)p->positions[row] * p->frequencies[pair];
    float cosine = cosf(angle) * (float)p->magnitude, sine = sinf(angle) * (float)p->magnitude;
    for (i64 at = p->start + (p->interleaved ? 2 * pair : pair); at < p->heads.columns; at += p->head_size) {
        float first = AT(p->heads, row, at), second = AT(p->heads, row, at + gap);
        AT(p->heads, row, at) = first * cosine - second * sine;
        AT(p->heads, row, at + gap) = second * cosine + first * sine;
    }
}

enum { SILU, GELU_TANH, SIGMOID, RELU };

// Gates are at most `limit`, and values lie within it of zero.
KERNEL(gate, View to, gates, values; i64 kind; double limit;) {
    ELEMENT_OF(p->to);
    const float limit = (float)p->limit, x = clamp(AT(p->gates, row, p->gates.columns == 1 ? 0 : column), -INFINITE, limit);
    float share = sigmoid(p->kind == GELU_TANH ? 1.5957691f * (x + 0.044715f * x * x * x) : x);
    float factor = p->kind == SIGMOID ? share : p->kind == RELU ? clamp(x, 0.0f, INFINITE) : x * share;
    AT(p->to, row, column) = clamp(AT(p->values, row, column), -limit, limit) * factor;
}

KERNEL(clamped_gate, View to, pairs; double alpha, limit;) {
    ELEMENT_OF(p->to);
    const float limit = (float)p->limit, x = clamp(AT(p->pairs, row, 2 * column), -INFINITE, limit);
    const float value = clamp(AT(p->pairs, row, 2 * column + 1), -limit, limit);
    AT(p->to, row, column) = x * sigmoid((float)p->alpha * x) * (value + 1.0f);
}

// Gives the place of the largest key, the lower one of equals, and sets that key to 0.
DEVICE i64 take_best(u32 *keys, i64 count) {
    i64 best = 0;
    for (i64 at = 1; at < count; at++) best = keys[at] > keys[best] ? at : best;
    keys[best] = 0;
    return best;
}

enum { BY_SOFTMAX, BY_SIGMOID, BY_SQRT_SOFTPLUS };

// That of a softmax is not yet divided by the sum.
DEVICE float score_of(float logit, float peak, i64 kind) {
    return kind == BY_SOFTMAX ? expf(logit - peak) : kind == BY_SIGMOID ? sigmoid(logit) : sqrtf(softplus(logit));
}

// A thread for each token. Its row of `room` has a key for each expert and for each group. Its row of `to` gets its
// experts, and then their weights. `listed` has the experts of each token, if they are not to be chosen.
KERNEL(route, View to; u32 *room; View logits; const float *bias; View listed;
       i64 kind, groups, kept, renormalize; double scale;) {
    const i64 count = p->logits.columns, size = count / p->groups, chosen = p->to.columns / 2;
    float *experts = &AT(p->to, index, 0), *weights = experts + chosen;
    const float *logits = &AT(p->logits, index, 0);
    u32 *keys = p->room + index * (count + p->groups), *group_keys = keys + count;
    float peak = -INFINITE, total = 0.0f, divisor = 0.0f;
    for (i64 at = 0; at < count; at++) peak = fmaxf(peak, logits[at]);
    for (i64 at = 0; at < count; at++)
        keys[at] = larger(1, ordered(p->bias ? score_of(logits[at], peak, p->kind) + p->bias[at] : logits[at]));
    if (p->kept < p->groups) {
        for (i64 group = 0; group < p->groups; group++) {
            u32 first = 0, second = 0;
            for (i64 at = group * size; at < (group + 1) * size; at++) {
                second = larger(second, keys[at] < first ? keys[at] : first);
                first = larger(first, keys[at]);
            }
            group_keys[group] = larger(1, ordered(unordered(first) + (size > 1 ? unordered(second) : 0.0f)));
        }
        for (i64 turn = 0; turn < p->kept; turn++) take_best(group_keys, p->groups);
        for (i64 at = 0; at < count; at++) keys[at] = group_keys[at / size] ? ordered(-INFINITE) : keys[at];
    }
    for (i64 turn = 0; turn < chosen; turn++) take_best(keys, count);
    for (i64 at = 0, slot = 0; at < count; at++) {
        total += score_of(logits[at], peak, p->kind);
        if (!keys[at]) experts[slot++] = (float)at;
    }
    for (i64 slot = 0; slot < chosen; slot++) {
        if (p->listed.at) experts[slot] = AT(p->listed, index, slot);
        weights[slot] = score_of(logits[(i64)experts[slot]], peak, p->kind);
        divisor += weights[slot];
    }
    divisor = p->renormalize ? divisor + 1e-20f : p->kind == BY_SOFTMAX ? total : 1.0f;
    for (i64 slot = 0; slot < chosen; slot++) weights[slot] = weights[slot] / divisor * (float)p->scale;
}

// A row of `to` is each side's peak, its column, mass and target's logit, and then the gap.
WARP_KERNEL(compare_logits, View to, source, candidate; const u32 *targets;) {
    const i64 row = index / LANES, count = p->source.columns;
    const float *sides[2] = {&AT(p->source, row, 0), &AT(p->candidate, row, 0)};
    float peaks[2], gap = 0.0f;
    for (int side = 0; side < 2; side++) {
        u32 peak = 0, from_end = 0;
        float mass = 0.0f;
        FOR_LANE(at, count) peak = larger(peak, ordered(sides[side][at]));
        peak = warp_largest(peak);
        peaks[side] = unordered(peak);
        FOR_LANE(at, count) {
            mass += expf(sides[side][at] - peaks[side]);
            if (ordered(sides[side][at]) == peak) from_end = larger(from_end, (u32)(count - at));
        }
        mass = warp_sum(mass);
        from_end = warp_largest(from_end);
        if (index % LANES) continue;
        AT(p->to, row, side) = peaks[side];
        AT(p->to, row, 2 + side) = (float)(count - from_end);
        AT(p->to, row, 4 + side) = mass;
        AT(p->to, row, 6 + side) = p->targets[row] < count ? sides[side][p->targets[row]] : 0.0f;
    }
    FOR_LANE(at, count) gap += expf(sides[0][at] - peaks[0]) * ((sides[0][at] - peaks[0]) - (sides[1][at] - peaks[1]));
    gap = warp_sum(gap);
    if (index % LANES == 0) AT(p->to, row, 8) = gap;
}
