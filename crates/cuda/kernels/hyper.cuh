// Hyper-connections, which weigh and mix several residual streams.

// Divides each of the `count` lines of a square by its sum. A line's values are `step` apart, and lines `gap` apart.
DEVICE void divide_lines(float *square, i64 count, i64 step, i64 gap, float epsilon) {
    for (i64 line = 0; line < count; line++) {
        float sum = 0.0f;
        for (i64 at = 0; at < count; at++) sum += square[line * gap + at * step];
        for (i64 at = 0; at < count; at++) square[line * gap + at * step] /= sum + epsilon;
    }
}

// A thread for each token. Its row of `to` gets the weights for reading, the matrix, and the weights for writing.
KERNEL(hyper_weights, View to, logits; const float *scales, *base; i64 streams, iterations; double epsilon;) {
    const i64 count = p->streams;
    const float epsilon = (float)p->epsilon;
    float *reading = &AT(p->to, index, 0), *square = reading + count, *writing = square + count * count;
#define LOGIT(kind, at) (AT(p->logits, index, (kind) * count + (at)) * p->scales[kind] + p->base[(kind) * count + (at)])
    for (i64 at = 0; at < count; at++) reading[at] = sigmoid(LOGIT(0, at)) + epsilon;
    if (p->to.columns == count) return;
    for (i64 at = 0; at < count; at++) writing[at] = 2.0f * sigmoid(LOGIT(1, at));
    for (i64 first = 0; first < count * count; first += count) {
        float peak = -INFINITE;
        for (i64 at = first; at < first + count; at++) peak = fmaxf(peak, LOGIT(2, at));
        for (i64 at = first; at < first + count; at++) square[at] = expf(LOGIT(2, at) - peak);
    }
    divide_lines(square, count, 1, count, 0.0f);
    for (i64 at = 0; at < count * count; at++) square[at] += epsilon;
    for (i64 iteration = 0; iteration < p->iterations; iteration++) {
        if (iteration) divide_lines(square, count, 1, count, epsilon);
        divide_lines(square, count, count, 1, epsilon);
    }
}

// A row of `weights` is `[stream, sum]`.
KERNEL(mix_streams, View to, from, weights; i64 streams;) {
    ELEMENT_OF(p->to);
    const i64 width = p->from.columns / p->streams, sums = p->weights.columns / p->streams;
    float sum = 0.0f;
    for (i64 stream = 0; stream < p->streams; stream++)
        sum += AT(p->weights, row, stream * sums + column / width) * AT(p->from, row, stream * width + column % width);
    AT(p->to, row, column) = sum;
}
