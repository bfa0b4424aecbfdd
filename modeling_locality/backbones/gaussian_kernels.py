"""Triton kernels for FlashAttention-2 (arXiv 2307.08691) with the Gaussian bias computed on the fly.

A tile of tokens is a rectangle of the patch grid, ROWS x COLUMNS. So its bias needs one exponential per query and row,
and one per query and column, and a token's place needs no division. Prefix tokens are laid after the last patch, where
they mostly fill what would be padding. A program holds one tile, and goes through the other tokens STEP rows at a time.

Each program owns its outputs, so nothing is added atomically and the results are deterministic.
The bias, divided by `scale`, is the starting value of the product q k^T, so the two never take registers together.
`HAS_BIAS=False` compiles the same kernels without the bias, which `benchmarks/kernel_instructions.py` compares with.
"""

# mypy: disable-error-code="no-untyped-def"
# ruff: noqa: ANN001, ANN201, ANN202 (Triton reads annotations, and only `tl.constexpr` may stand there)
import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)
FAR = tl.constexpr(-36.0)  # A tile whose Gaussians are all below 2^FAR skips the bias.
TILE = tl.constexpr(64)  # ROWS * COLUMNS
RECORD_FIELDS = tl.constexpr(7)
PRECISION = tl.constexpr("tf32x3")  # Float32 products keep float32's accuracy. Half precision is not affected.


@triton.jit
def _program(heads, tokens, columns, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """Return this program's image and head, and the row and the column at which its tile starts."""
    across = tl.cdiv(columns, COLUMNS)
    tiles = across * tl.cdiv(tokens, columns * ROWS)
    image_and_head = (tl.program_id(0) // tiles).to(tl.int64)
    tile = tl.program_id(0) % tiles
    return image_and_head // heads, image_and_head % heads, tile // across * ROWS, tile % across * COLUMNS


@triton.jit
def _tile(top, left, rows, columns, tokens, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """Return the row, the column and the token of each place in a tile, and whether it holds a token at all."""
    place = tl.arange(0, ROWS * COLUMNS)
    y = top + place // COLUMNS  # COLUMNS is a constant power of 2, so this is a shift.
    x = left + place % COLUMNS
    index = y * columns + x
    token = tl.where(y < rows, index + tokens, index) - rows * columns
    return y, x, token, (x < columns) & (index < tokens)


@triton.jit
def _pointers(tensor, strides, image, head, token, exists, WIDTH: tl.constexpr, PADDED: tl.constexpr):
    """Return the (tile, PADDED) addresses of some tokens, and their mask. Offsets have 64 bits."""
    channel = tl.arange(0, PADDED)
    start = tensor + image * strides[0] + head * strides[1] + token.to(tl.int64) * strides[2]
    return start[:, None] + channel[None, :], exists[:, None] & (channel < WIDTH)[None, :]


@triton.jit
def _load(tensor, strides, image, head, token, exists, WIDTH: tl.constexpr, PADDED: tl.constexpr):
    pointers, mask = _pointers(tensor, strides, image, head, token, exists, WIDTH, PADDED)
    return tl.load(pointers, mask, other=0.0)


@triton.jit
def _store(tensor, strides, image, head, token, exists, values, WIDTH: tl.constexpr, PADDED: tl.constexpr):
    pointers, mask = _pointers(tensor, strides, image, head, token, exists, WIDTH, PADDED)
    tl.store(pointers, values.to(tensor.dtype.element_ty), mask)


@triton.jit
def _gaussians(Strength, RowRate, ColumnRate, offset, is_patch, scale):
    """Return some queries' strengths over `scale`, and their rates in base 2. Other tokens get no bias."""
    strength = tl.load(Strength + offset, is_patch, other=0.0) / scale
    row_rate = tl.load(RowRate + offset, is_patch, other=FAR) * LOG2_E
    column_rate = tl.load(ColumnRate + offset, is_patch, other=FAR) * LOG2_E
    return strength, row_rate, column_rate


@triton.jit
def _squared_offsets(first, second, limit):
    """Return the (first, second) squared distances along one axis, which stop growing at `limit`."""
    distance = first.to(tl.float32)[:, None] - second.to(tl.float32)[None, :]
    return tl.minimum(distance * distance, limit)


@triton.jit
def _squared_gap(start, length, other_start, other_length, limit):
    """Return the least squared distance between two tiles along one axis."""
    gap = tl.maximum(tl.maximum(start - other_start - other_length, other_start - start - length) + 1, 0).to(tl.float32)
    return tl.minimum(gap * gap, limit)


@triton.jit
def _mask_tail(bias, key_exists, key_bottom, columns, tokens):
    """Mask the places past the last token. Only the bottom tiles have any, so the others skip this."""
    if key_bottom * columns > tokens:
        bias = tl.where(key_exists[None, :], bias, float("-inf"))
    return bias


# fmt: off
@triton.jit
def forward(
    Q, K, V, Strength, RowRate, ColumnRate, Limits, Output, LogSums,
    q_strides, k_strides, v_strides, output_strides, heads, tokens, rows, columns, scale,
    WIDTH: tl.constexpr, PADDED: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, STEP: tl.constexpr,
    HAS_BIAS: tl.constexpr,
):
    # fmt: on
    """Write the output of one tile of queries, and the logarithm of each query's softmax sum."""
    image, head, top, left = _program(heads, tokens, columns, ROWS, COLUMNS)
    y, x, token, exists = _tile(top, left, rows, columns, tokens, ROWS, COLUMNS)
    offset = (image * heads + head) * tokens + token
    query = _load(Q, q_strides, image, head, token, exists, WIDTH, PADDED)
    strength, row_rate, column_rate = _gaussians(Strength, RowRate, ColumnRate, offset, exists & (y < rows), scale)
    widest_row_rate, widest_column_rate = tl.max(row_rate), tl.max(column_rate)
    row_limit, column_limit = tl.load(Limits), tl.load(Limits + 1)

    peak = tl.full([TILE], float("-inf"), tl.float32)
    total = tl.zeros([TILE], tl.float32)
    output = tl.zeros([TILE, PADDED], tl.float32)
    for key_left in range(0, columns, COLUMNS):
        key_x = _tile(0, key_left, rows, columns, tokens, STEP, COLUMNS)[1]
        column_factor = strength[:, None] * tl.exp2(column_rate[:, None] * _squared_offsets(x, key_x, column_limit))
        padding = tl.where(key_x < columns, 0.0, float("-inf"))[None, :].broadcast_to(column_factor.shape)
        reach = FAR - widest_column_rate * _squared_gap(left, COLUMNS, key_left, COLUMNS, column_limit)
        for key_top in range(0, tl.cdiv(tokens, columns), STEP):
            key_y, _, key_token, key_exists = _tile(key_top, key_left, rows, columns, tokens, STEP, COLUMNS)
            key = _load(K, k_strides, image, head, key_token, key_exists, WIDTH, PADDED)
            value = _load(V, v_strides, image, head, key_token, key_exists, WIDTH, PADDED)
            # The scores stay out of the branches. Otherwise Triton passes them through shared memory on sm_80.
            bias = padding
            if HAS_BIAS and widest_row_rate * _squared_gap(top, ROWS, key_top, STEP, row_limit) > reach:
                row_factor = tl.exp2(row_rate[:, None] * _squared_offsets(y, key_y, row_limit))
                bias += tl.where((key_y < rows)[None, :], row_factor, 0.0) * column_factor
            bias = _mask_tail(bias, key_exists, key_top + STEP, columns, tokens)

            scores = tl.dot(query, tl.trans(key), bias, input_precision=PRECISION)
            new_peak = tl.maximum(peak, tl.max(scores, 1) * (scale * LOG2_E))
            weights = tl.exp2(scores * (scale * LOG2_E) - new_peak[:, None])
            decay = tl.exp2(peak - new_peak)
            total = total * decay + tl.sum(weights, 1)
            output = tl.dot(weights.to(value.dtype), value, output * decay[:, None], input_precision=PRECISION)
            peak = new_peak

    _store(Output, output_strides, image, head, token, exists, output / total[:, None], WIDTH, PADDED)
    tl.store(LogSums + offset, peak + tl.log2(total), exists)


# fmt: off
@triton.jit
def query_gradients(
    Q, K, V, Strength, RowRate, ColumnRate, Limits, Output, LogSums, GradOutput,
    Records, GradQ, GradStrength, GradRowRate, GradColumnRate,
    q_strides, k_strides, v_strides, output_strides, heads, tokens, rows, columns, scale,
    WIDTH: tl.constexpr, PADDED: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, STEP: tl.constexpr,
    HAS_BIAS: tl.constexpr,
):
    # fmt: on
    """Write the gradients of one tile of queries and of their Gaussians, and the tile's record.

    A record holds what `key_gradients` needs of each query, in the tile's own order, so that it loads without masks.
    """
    image, head, top, left = _program(heads, tokens, columns, ROWS, COLUMNS)
    y, x, token, exists = _tile(top, left, rows, columns, tokens, ROWS, COLUMNS)
    offset = (image * heads + head) * tokens + token
    query = _load(Q, q_strides, image, head, token, exists, WIDTH, PADDED)
    grad_output = _load(GradOutput, output_strides, image, head, token, exists, WIDTH, PADDED)
    output = _load(Output, output_strides, image, head, token, exists, WIDTH, PADDED)
    expected = tl.sum(grad_output.to(tl.float32) * output.to(tl.float32), 1)  # the softmax's sum of P dP
    log_sum = tl.load(LogSums + offset, exists, other=float("inf"))
    strength, row_rate, column_rate = _gaussians(Strength, RowRate, ColumnRate, offset, exists & (y < rows), scale)
    widest_row_rate, widest_column_rate = tl.max(row_rate), tl.max(column_rate)
    row_limit, column_limit = tl.load(Limits), tl.load(Limits + 1)
    record = (log_sum, expected, strength, row_rate, column_rate, widest_row_rate, widest_column_rate)
    place = tl.program_id(0).to(tl.int64) * RECORD_FIELDS * TILE + tl.arange(0, TILE)
    for field in tl.static_range(RECORD_FIELDS):
        tl.store(Records + place + field * TILE, record[field])

    grad_query = tl.zeros([TILE, PADDED], tl.float32)
    grad_strength = tl.zeros([TILE], tl.float32)
    grad_row_rate = tl.zeros([TILE], tl.float32)
    grad_column_rate = tl.zeros([TILE], tl.float32)
    for key_left in range(0, columns, COLUMNS):
        key_x = _tile(0, key_left, rows, columns, tokens, STEP, COLUMNS)[1]
        padding = tl.where(key_x < columns, 0.0, float("-inf"))[None, :].broadcast_to([TILE, STEP * COLUMNS])
        dx2 = _squared_offsets(x, key_x, column_limit)
        column_factor = tl.exp2(column_rate[:, None] * dx2)
        scaled_column_factor = strength[:, None] * column_factor
        reach = FAR - widest_column_rate * _squared_gap(left, COLUMNS, key_left, COLUMNS, column_limit)
        # The column factor is the same all the way down, so it is applied to these two sums afterwards.
        weighted = tl.zeros([TILE, STEP * COLUMNS], tl.float32)
        weighted_by_dy2 = tl.zeros([TILE, STEP * COLUMNS], tl.float32)
        for key_top in range(0, tl.cdiv(tokens, columns), STEP):
            key_y, _, key_token, key_exists = _tile(key_top, key_left, rows, columns, tokens, STEP, COLUMNS)
            key = _load(K, k_strides, image, head, key_token, key_exists, WIDTH, PADDED)
            value = _load(V, v_strides, image, head, key_token, key_exists, WIDTH, PADDED)
            is_near = widest_row_rate * _squared_gap(top, ROWS, key_top, STEP, row_limit) > reach
            bias = padding
            row_factor = tl.zeros_like(bias)
            if HAS_BIAS and is_near:
                row_factor = tl.exp2(row_rate[:, None] * _squared_offsets(y, key_y, row_limit))
                row_factor = tl.where((key_y < rows)[None, :], row_factor, 0.0)
                bias += row_factor * scaled_column_factor
            bias = _mask_tail(bias, key_exists, key_top + STEP, columns, tokens)

            scores = tl.dot(query, tl.trans(key), bias, input_precision=PRECISION)
            weights = tl.exp2(scores * (scale * LOG2_E) - log_sum[:, None])
            grad_weights = tl.dot(grad_output, tl.trans(value), input_precision=PRECISION)
            grad_scores = weights * (grad_weights - expected[:, None])
            grad_query = tl.dot(grad_scores.to(key.dtype), key, grad_query, input_precision=PRECISION)
            if HAS_BIAS and is_near:
                weighted += grad_scores * row_factor
                weighted_by_dy2 += grad_scores * (row_factor * _squared_offsets(y, key_y, row_limit))
        grad_strength += tl.sum(weighted * column_factor, 1)
        grad_row_rate += tl.sum(weighted_by_dy2 * scaled_column_factor, 1)
        grad_column_rate += tl.sum(weighted * scaled_column_factor * dx2, 1)

    _store(GradQ, output_strides, image, head, token, exists, grad_query * scale, WIDTH, PADDED)
    tl.store(GradStrength + offset, tl.where(y < rows, grad_strength, 0.0), exists)
    tl.store(GradRowRate + offset, grad_row_rate * scale, exists)
    tl.store(GradColumnRate + offset, grad_column_rate * scale, exists)


# fmt: off
@triton.jit
def key_gradients(
    Q, K, V, Limits, GradOutput, Records, GradK, GradV,
    q_strides, k_strides, v_strides, output_strides, heads, tokens, rows, columns, scale,
    WIDTH: tl.constexpr, PADDED: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, STEP: tl.constexpr,
    HAS_BIAS: tl.constexpr,
):
    # fmt: on
    """Write the gradients of one tile of keys and values. Scores are (keys, queries) here.

    Every query has its own rates, so the two factors save nothing, and each score takes one more exponential.
    """
    image, head, top, left = _program(heads, tokens, columns, ROWS, COLUMNS)
    y, x, token, exists = _tile(top, left, rows, columns, tokens, ROWS, COLUMNS)
    key = _load(K, k_strides, image, head, token, exists, WIDTH, PADDED)
    value = _load(V, v_strides, image, head, token, exists, WIDTH, PADDED)
    across = tl.cdiv(columns, COLUMNS)
    first_tile = (image * heads + head) * across * tl.cdiv(tokens, columns * ROWS)
    row_limit, column_limit = tl.load(Limits), tl.load(Limits + 1)

    grad_key = tl.zeros([TILE, PADDED], tl.float32)
    grad_value = tl.zeros([TILE, PADDED], tl.float32)
    for query_left in range(0, columns, COLUMNS):
        dx2 = _squared_offsets(x, _tile(0, query_left, rows, columns, tokens, STEP, COLUMNS)[1], column_limit)
        dx2 = tl.where((y < rows)[:, None], dx2, float("inf"))  # A prefix key is infinitely far from every query.
        column_gap = _squared_gap(left, COLUMNS, query_left, COLUMNS, column_limit)
        for query_top in range(0, tl.cdiv(tokens, columns), STEP):
            query_y, _, query_token, query_exists = _tile(query_top, query_left, rows, columns, tokens, STEP, COLUMNS)
            query = _load(Q, q_strides, image, head, query_token, query_exists, WIDTH, PADDED)
            grad_output = _load(GradOutput, output_strides, image, head, query_token, query_exists, WIDTH, PADDED)
            record = Records + (first_tile + query_top // ROWS * across + query_left // COLUMNS) * RECORD_FIELDS * TILE
            fields = record + query_top % ROWS * COLUMNS + tl.arange(0, STEP * COLUMNS)
            log_sum, expected = tl.load(fields), tl.load(fields + TILE)
            bias = tl.zeros_like(dx2)
            if HAS_BIAS:
                row_gap = _squared_gap(top, ROWS, query_top, STEP, row_limit)
                if tl.load(record + 5 * TILE) * row_gap + tl.load(record + 6 * TILE) * column_gap > FAR:
                    exponent = tl.load(fields + 3 * TILE)[None, :] * _squared_offsets(y, query_y, row_limit)
                    exponent += tl.load(fields + 4 * TILE)[None, :] * dx2
                    bias = tl.load(fields + 2 * TILE)[None, :] * tl.exp2(exponent)

            scores = tl.dot(key, tl.trans(query), bias, input_precision=PRECISION)
            weights = tl.exp2(scores * (scale * LOG2_E) - log_sum[None, :])
            grad_value = tl.dot(weights.to(value.dtype), grad_output, grad_value, input_precision=PRECISION)
            grad_weights = tl.dot(value, tl.trans(grad_output), input_precision=PRECISION) - expected[None, :]
            grad_key = tl.dot((weights * grad_weights).to(key.dtype), query, grad_key, input_precision=PRECISION)

    _store(GradK, output_strides, image, head, token, exists, grad_key * scale, WIDTH, PADDED)
    _store(GradV, output_strides, image, head, token, exists, grad_value, WIDTH, PADDED)
