"""The GPU kernels. Each takes pointers and then the batch size; every shape is fixed at compile time.

Tensors are FP16 in memory and all arithmetic is FP32. `ccr_runtime.fusion` is the NumPy twin of the
fusion and of the pixel conversions. An optional pointer is None when a layer lacks that part.
"""

# Triton reads annotations as its own types, and constants are upper case by its convention.
# mypy: disable-error-code="no-untyped-def, untyped-decorator, no-untyped-call"

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@triton.jit
def _follow_previous_kernel(OVERLAP: tl.constexpr):
    """On Hopper a kernel starts while the previous one ends. It must not touch memory before this."""
    if OVERLAP:
        gdc_wait()
        gdc_launch_dependents()


@triton.jit
def _fused(latent, attention, scale, shift, strength):
    return latent + strength / (1.0 + tl.exp(attention)) * (scale * latent + shift)


@triton.jit
def _from_levels(levels):
    return levels.to(tl.float32) / 127.5 - 1.0


@triton.jit
def _store_levels(faces, not_finite, offsets, values, mask):
    finite = tl.abs(values) <= 65504.0  # false for NaN too
    tl.store(not_finite + offsets * 0, 1, mask=mask & ~finite)
    levels = tl.minimum(tl.maximum(tl.where(finite, (values + 1.0) * 127.5, 0.0), 0.0), 255.0)
    tl.store(faces + offsets, (levels + 0.5).to(tl.uint8), mask=mask)


@triton.jit
def convolve(
    source,
    weight,
    bias,
    scale,
    shift,
    residual,
    out,
    faces,
    not_finite,
    batch,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    CHANNELS: tl.constexpr,
    OUT_HEIGHT: tl.constexpr,
    OUT_WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    SIDE: tl.constexpr,
    STRIDE: tl.constexpr,
    PADDING: tl.constexpr,
    DILATION: tl.constexpr,
    STYLE_STRIDE: tl.constexpr,
    SHUFFLE: tl.constexpr,
    SHARED_RESIDUAL: tl.constexpr,
    SLOPE: tl.constexpr,
    UNIT_EPSILON: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    BLOCK_DEPTH: tl.constexpr,
    OVERLAP: tl.constexpr,
):
    """A channels-last convolution as an implicit GEMM: a row is an output pixel, a column an output channel.

    Then, each if present: style scale and shift, pixel shuffle, residual, (leaky) ReLU, unit length, uint8.
    `weight` is columns x DEPTH with depth in (y, x, channel) order, zero-padded to whole blocks.
    """
    rows = tl.program_id(0) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    columns = tl.program_id(1) * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)
    lanes = tl.arange(0, BLOCK_DEPTH)
    live = (rows < batch * (OUT_HEIGHT * OUT_WIDTH))[:, None]
    face = (rows // (OUT_HEIGHT * OUT_WIDTH))[:, None]
    y = (rows // OUT_WIDTH % OUT_HEIGHT)[:, None]
    x = (rows % OUT_WIDTH)[:, None]
    top = y * STRIDE - PADDING
    left = x * STRIDE - PADDING
    corner = ((face * HEIGHT + top) * WIDTH + left) * CHANNELS
    weights = weight + columns[None, :] * DEPTH + lanes[:, None]
    _follow_previous_kernel(OVERLAP)

    total = tl.zeros((BLOCK_ROWS, BLOCK_COLUMNS), tl.float32)
    for block in range(DEPTH // BLOCK_DEPTH):
        start = block * BLOCK_DEPTH
        if CHANNELS % BLOCK_DEPTH == 0:  # the block lies within one tap
            tap = start // CHANNELS
            channel = (block % (CHANNELS // BLOCK_DEPTH) * BLOCK_DEPTH + lanes)[None, :]
        else:
            tap = ((start + lanes) // CHANNELS)[None, :]
            channel = ((start + lanes) % CHANNELS)[None, :]
        down = tap // SIDE * DILATION
        across = tap % SIDE * DILATION
        inside = live
        if PADDING > 0:
            inside = (
                inside
                & (top + down >= 0)
                & (top + down < HEIGHT)
                & (left + across >= 0)
                & (left + across < WIDTH)
            )
        if DEPTH > SIDE * SIDE * CHANNELS:
            inside = inside & (tap < SIDE * SIDE)
        patch = tl.load(
            source + (corner + ((down * WIDTH + across) * CHANNELS + channel)), mask=inside, other=0
        )
        if source.dtype.element_ty == tl.uint8:
            patch = tl.where(inside, _from_levels(patch), 0.0)
        total = tl.dot(patch.to(tl.float16), tl.load(weights + start), total)

    total += tl.load(bias + columns)[None, :]
    column = columns[None, :]
    mask = live & (column < COLUMNS)
    if scale is not None:
        if (
            OUT_HEIGHT * OUT_WIDTH % BLOCK_ROWS == 0
        ):  # one face per block: loading one row halves the registers
            styled = tl.program_id(0) // (OUT_HEIGHT * OUT_WIDTH // BLOCK_ROWS) * STYLE_STRIDE + column
            known = column < COLUMNS
        else:
            styled = face * STYLE_STRIDE + column
            known = mask
        total = total * tl.load(scale + styled, mask=known, other=0) + tl.load(
            shift + styled, mask=known, other=0
        )
    if SHUFFLE:  # columns are in (y, x, channel) order, so each half is one run of memory
        within = ((2 * y + column // (COLUMNS // 2)) * OUT_WIDTH + x) * (COLUMNS // 2) + column % (
            COLUMNS // 2
        )
    else:
        within = (y * OUT_WIDTH + x) * COLUMNS + column
    offsets = face * (OUT_HEIGHT * OUT_WIDTH * COLUMNS) + within
    if residual is not None:
        total += tl.load(residual + (within if SHARED_RESIDUAL else offsets), mask=mask, other=0).to(
            tl.float32
        )
    if SLOPE is not None:
        total = tl.where(total < 0, total * SLOPE, total)  # unlike a maximum, this keeps NaN
    if UNIT_EPSILON is not None:
        total /= tl.sqrt(tl.sum(total * total, 1) / COLUMNS + UNIT_EPSILON)[:, None]
    tl.store(out + offsets, total.to(out.dtype.element_ty), mask=mask)
    if faces is not None:
        _store_levels(faces, not_finite, offsets, total, mask)


@triton.jit
def project_and_fuse(
    source,
    weight,
    bias,
    strength,
    latent,
    attention,
    batch,
    PIXELS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    BLOCK_DEPTH: tl.constexpr,
    OVERLAP: tl.constexpr,
):
    """A translator's last 1x1 convolutions and the fusion, in place: scale and shift never reach memory.

    The weight's rows are the scale's, the shift's, the attention's, and 15 of zeros to fill a block.
    """
    rows = tl.program_id(0) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    columns = tl.program_id(1) * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)
    live = rows < batch * PIXELS
    _follow_previous_kernel(OVERLAP)

    scale = tl.zeros((BLOCK_ROWS, BLOCK_COLUMNS), tl.float32)
    shift = tl.zeros((BLOCK_ROWS, BLOCK_COLUMNS), tl.float32)
    padded_logits = tl.zeros((BLOCK_ROWS, 16), tl.float32)
    for block in range(DEPTH // BLOCK_DEPTH):
        lanes = block * BLOCK_DEPTH + tl.arange(0, BLOCK_DEPTH)
        features = tl.load(source + rows[:, None] * DEPTH + lanes[None, :], mask=live[:, None], other=0)
        weights = weight + lanes[:, None]
        scale = tl.dot(features, tl.load(weights + columns[None, :] * DEPTH), scale)
        shift = tl.dot(features, tl.load(weights + (COLUMNS + columns)[None, :] * DEPTH), shift)
        last = 2 * COLUMNS + tl.arange(0, 16)
        padded_logits = tl.dot(features, tl.load(weights + last[None, :] * DEPTH), padded_logits)
    scale += tl.load(bias + columns)[None, :]
    shift += tl.load(bias + COLUMNS + columns)[None, :]
    logits = tl.sum(padded_logits, 1) + tl.load(bias + 2 * COLUMNS)

    values = latent + rows[:, None] * COLUMNS + columns[None, :]
    before = tl.load(values, mask=live[:, None], other=0).to(tl.float32)
    after = _fused(before, logits[:, None], scale, shift, tl.load(strength))
    tl.store(values, after.to(tl.float16), mask=live[:, None])
    tl.store(attention + rows, logits.to(tl.float16), mask=live & (tl.program_id(1) == 0))


@triton.jit
def _load_map(values, index, mask, MAP_CHANNELS: tl.constexpr, CHANNELS: tl.constexpr, PIXELS: tl.constexpr):
    if MAP_CHANNELS != CHANNELS:
        index = index // (CHANNELS * PIXELS) * PIXELS + index % PIXELS
    return tl.load(values + index, mask=mask, other=0).to(tl.float32)


@triton.jit
def fuse(
    latent,
    attention,
    scale,
    shift,
    strength,
    batch,
    LATENT_CHANNELS: tl.constexpr,
    PIXELS: tl.constexpr,
    ATTENTION_CHANNELS: tl.constexpr,
    SCALE_CHANNELS: tl.constexpr,
    SHIFT_CHANNELS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
):
    """The attention-affine fusion between a library's engines: one pass over N,C,h,w, in place."""
    index = tl.program_id(0) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    mask = index < batch * (LATENT_CHANNELS * PIXELS)
    after = _fused(
        _load_map(latent, index, mask, LATENT_CHANNELS, LATENT_CHANNELS, PIXELS),
        _load_map(attention, index, mask, ATTENTION_CHANNELS, LATENT_CHANNELS, PIXELS),
        _load_map(scale, index, mask, SCALE_CHANNELS, LATENT_CHANNELS, PIXELS),
        _load_map(shift, index, mask, SHIFT_CHANNELS, LATENT_CHANNELS, PIXELS),
        tl.load(strength),
    )
    tl.store(latent + index, after.to(latent.dtype.element_ty), mask=mask)


@triton.jit
def _pixel_block(batch, SIZE: tl.constexpr, BLOCK_ROWS: tl.constexpr):
    """This block's pixels: their offsets in N,H,W,3 and in N,3,H,W, and which of them exist."""
    pixel = (tl.program_id(0) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS))[:, None]
    channel = tl.arange(0, 4)[None, :]
    planar = (pixel // (SIZE * SIZE) * 3 + channel) * (SIZE * SIZE) + pixel % (SIZE * SIZE)
    return pixel * 3 + channel, planar, (pixel < batch * (SIZE * SIZE)) & (channel < 3)


@triton.jit
def to_picture(faces, picture, batch, SIZE: tl.constexpr, BLOCK_ROWS: tl.constexpr):
    packed, planar, mask = _pixel_block(batch, SIZE, BLOCK_ROWS)
    values = _from_levels(tl.load(faces + packed, mask=mask, other=0))
    tl.store(picture + planar, values.to(picture.dtype.element_ty), mask=mask)


@triton.jit
def to_faces(picture, faces, not_finite, batch, SIZE: tl.constexpr, BLOCK_ROWS: tl.constexpr):
    packed, planar, mask = _pixel_block(batch, SIZE, BLOCK_ROWS)
    _store_levels(
        faces, not_finite, packed, tl.load(picture + planar, mask=mask, other=0).to(tl.float32), mask
    )


@triton.jit
def gather(source, strides, faces, batch, SIZE: tl.constexpr, BLOCK_ROWS: tl.constexpr):
    """Make an app's strided N,H,W,3 array dense."""
    packed, _, mask = _pixel_block(batch, SIZE, BLOCK_ROWS)
    offsets = (
        packed // (3 * SIZE * SIZE) * tl.load(strides)
        + packed // (3 * SIZE) % SIZE * tl.load(strides + 1)
        + packed // 3 % SIZE * tl.load(strides + 2)
        + packed % 3 * tl.load(strides + 3)
    )
    tl.store(faces + packed, tl.load(source + offsets, mask=mask, other=0), mask=mask)
