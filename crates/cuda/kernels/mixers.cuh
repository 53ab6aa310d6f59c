// Attention between its two products, pooling, and the recurrences. In a tile of scores, query `q` is the key `q + lead`.

// A warp for each query of each head of each sequence: a row of `scores` becomes its weights.
// Its last `pooled` columns are for entries that each stand for `ratio` tokens, and its first query is at `position`.
// `hidden` marks the indexer's choice: among those, unless `ratio` is 0.
WARP_KERNEL(softmax, View scores; i64 heads, queries, lead, window, pooled, ratio, position; const float *sinks; const u32 *hidden; double cap;) {
    const i64 row = index / LANES, own = row % p->queries + p->lead;
    const i64 mask_row = row / p->queries / p->heads * p->queries + row % p->queries;
    float *scores = &AT(p->scores, row, 0), sink = p->sinks ? p->sinks[row / p->queries % p->heads] : -INFINITE, mass = 0.0f;
    u32 highest = ordered(sink);
    FOR_LANE(key, p->scores.columns) {
        const i64 entry = key - (p->scores.columns - p->pooled), masked = p->ratio ? entry : key;
        int is_seen = entry < 0 ? key <= own && own - key < p->window : entry < (p->position + row % p->queries + 1) / p->ratio;
        if (p->hidden && masked >= 0 && p->hidden[mask_row * (p->ratio ? p->pooled : p->scores.columns) + masked]) is_seen = 0;
        scores[key] = is_seen ? soft_cap(scores[key], (float)p->cap) : -INFINITE;
        highest = larger(highest, ordered(scores[key]));
    }
    float peak = unordered(warp_largest(highest));
    FOR_LANE(key, p->scores.columns) mass += expf(scores[key] - peak);
    mass = warp_sum(mass) + expf(sink - peak);
    FOR_LANE(key, p->scores.columns) scores[key] = expf(scores[key] - peak) / mass;
}

// `scores` has each indexer head's queries of each sequence in turn. A sequence's are the `weights` from its `firsts` on.
KERNEL(rank_keys, u32 *ranks; View scores, weights; const u32 *firsts; i64 queries;) {
    ELEMENT_OF(p->scores);
    const i64 sequence = row / p->queries, query = row % p->queries, heads = p->weights.columns;
    float rank = 0.0f;
    for (i64 head = 0; head < heads; head++) {
        const float score = AT(p->scores, (sequence * heads + head) * p->queries + query, column);
        rank += AT(p->weights, p->firsts[sequence] + query, head) * fmaxf(score, 0.0f);
    }
    p->ranks[index] = ordered(rank);
}

// A warp for each query. Ranks become 1 where the key is not among the best `kept`, and 0 elsewhere.
WARP_KERNEL(hide_keys, u32 *ranks; i64 keys, queries, position, ratio, kept;) {
    u32 *ranks = p->ranks + index / LANES * p->keys;
    const i64 seen = (index / LANES % p->queries + p->position + 1) / p->ratio;
    // A key's merit is its rank and then how early it is, so no two are equal. This finds that of the last one kept.
#define MERIT(key) ((unsigned long long)ranks[key] << 24 | (0xFFFFFF - (key)))
    unsigned long long least = 0;
    for (int bit = 55; bit >= 0 && seen > p->kept; bit--) {
        float above = 0.0f;
        FOR_LANE(key, seen) above += MERIT(key) >= (least | 1ull << bit);
        if (warp_sum(above) >= p->kept) least |= 1ull << bit;
    }
    FOR_LANE(key, p->keys) ranks[key] = key >= seen || MERIT(key) < least;
}

// A token's row gets the entry that has its position for a number, if its sequence has that many whole runs.
KERNEL(pool, View to, values, logits, bias; const u32 *positions, *lengths;) {
    ELEMENT_OF(p->to);
    const i64 ratio = p->bias.rows, run = p->positions[row], own = row - run + run * ratio;
    const i64 half = p->values.columns - p->to.columns, first = half && run ? own - ratio : own;
    float peak = -INFINITE, mass = 0.0f, sum = 0.0f;
    AT(p->to, row, column) = 0.0f;
    if (run >= p->lengths[row] / ratio) return;
#define CHANNEL(token) ((token) < own ? column : half + column)
#define BIASED(token) (AT(p->logits, token, CHANNEL(token)) + AT(p->bias, ((token) - first) % ratio, CHANNEL(token)))
    for (i64 token = first; token < own + ratio; token++) peak = fmaxf(peak, BIASED(token));
    for (i64 token = first; token < own + ratio; token++) {
        const float weight = expf(BIASED(token) - peak);
        sum += weight * AT(p->values, token, CHANNEL(token));
        mass += weight;
    }
    AT(p->to, row, column) = sum / mass;
}

// The last of a channel's taps is for the current token.
KERNEL(convolve, View to, from; const u32 *positions; const float *taps, *bias; i64 count_of_taps;) {
    ELEMENT_OF(p->to);
    float sum = p->bias ? p->bias[column] : 0.0f;
    for (i64 delay = 0; delay < p->count_of_taps && delay <= p->positions[row]; delay++)
        sum += AT(p->from, row - delay, column) * p->taps[(column + 1) * p->count_of_taps - 1 - delay];
    AT(p->to, row, column) = sum * sigmoid(sum);
}

// A thread for each output column of each sequence. Its memory is a column of `state`, which starts as zeros.
KERNEL(delta_rule, View to, channels, gates; const float *decay, *step_bias; float *state; const u32 *starts;
       i64 heads, key_heads, key_size;) {
    ELEMENT_OF(p->to);
    const i64 head = column / (p->to.columns / p->heads), keys_start = p->key_heads * p->key_size;
    float *memory = p->state + index;
    for (i64 token = p->starts[row]; token < p->starts[row + 1]; token++) {
        const float *query = &AT(p->channels, token, head * p->key_heads / p->heads * p->key_size), *key = query + keys_start;
        float key_squares = 0.0f, query_squares = 0.0f, recalled = 0.0f, output = 0.0f;
        for (i64 at = 0; at < p->key_size; at++) {
            key_squares += key[at] * key[at];
            query_squares += query[at] * query[at];
            recalled += memory[at * p->count] * key[at];
        }
        float step = AT(p->gates, token, p->heads + head) + p->step_bias[head], key_factor = 1.0f / sqrtf(key_squares + 1e-6f);
        float kept = expf(-expf(p->decay[head]) * softplus(step));
        float surprise = AT(p->channels, token, 2 * keys_start + column) - kept * key_factor * recalled;
        float update = sigmoid(AT(p->gates, token, head)) * key_factor * surprise;
        for (i64 at = 0; at < p->key_size; at++) {
            memory[at * p->count] = kept * memory[at * p->count] + key[at] * update;
            output += query[at] * memory[at * p->count];
        }
        AT(p->to, token, column) = output / sqrtf((query_squares + 1e-6f) * p->key_size);
    }
}

// Likewise for Mamba-2.
KERNEL(state_space, View to, channels, steps; const float *decay, *step_bias, *skip; float *state; const u32 *starts;
       i64 groups, state_size; double least_step;) {
    ELEMENT_OF(p->to);
    const i64 heads = p->steps.columns, head = column / (p->to.columns / heads);
    const float rate = expf(p->decay[head]);
    float *memory = p->state + index;
    for (i64 token = p->starts[row]; token < p->starts[row + 1]; token++) {
        const float *write = &AT(p->channels, token, p->to.columns + head * p->groups / heads * p->state_size);
        const float *read = write + p->groups * p->state_size, input = AT(p->channels, token, column);
        const float step = clamp(softplus(AT(p->steps, token, head) + p->step_bias[head]), (float)p->least_step, INFINITE);
        const float kept = expf(-rate * step);
        float output = p->skip[head] * input;
        for (i64 at = 0; at < p->state_size; at++) {
            memory[at * p->count] = kept * memory[at * p->count] + step * write[at] * input;
            output += read[at] * memory[at * p->count];
        }
        AT(p->to, token, column) = output;
    }
}
