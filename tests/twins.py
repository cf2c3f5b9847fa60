"""Plain torch versions of the kernels, and inputs that trouble them."""

import torch

from tensorbit.compress.scale_steps import ScaleLimits, grid_of, scale_steps
from tensorbit.dtypes import to_torch
from tensorbit.encodings import Entry, Integer
from tensorbit.number_formats import BY_BITS, FORMATS, NumberFormat, even_levels
from tensorbit.pattern import ceil_div
from tensorbit.quantized import Quantized
from tensorbit.rounding_sweep import Chunk

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}


def _row(name, bits, levels=None, group_size=64):
    return NumberFormat(name, bits, levels or even_levels(bits), (0.0,), (0.5, 0.5), group_size=group_size)


# The released rows, and one of each kind that a release could add.
NUMBER_FORMATS = {name: row for name, row in FORMATS.items() if not row.is_decoded} | {
    row.name: row
    for row in (
        *(_row(f"test-even{bits}", bits) for bits in (2, 3, 5)),
        _row("test-ternary", 2, (-90, 0, 90)),
        _row("test-table3", 3, (-128, -70, -31, -9, 0, 22, 61, 127)),
        _row(
            "test-narrow4-group32",
            4,
            (-64, -50, -39, -30, -22, -15, -9, -4, 0, 4, 10, 17, 26, 37, 50, 64),
            group_size=32,
        ),
        _row("test-narrow5", 5, tuple(range(-32, 32, 2))),
        _row("test-table5", 5, (*(-(i * i + 1) // 2 for i in range(15, 0, -1)), *(i * i // 3 + i for i in range(17)))),
    )
}

# Those that take a path of their own through the kernels, each of which must be compiled.
KERNEL_FORMATS = [
    *("uneven3", "int4", "uneven4", "uneven5", "int6", "int8"),
    *("q4_0", "iq4_nl", "q5_0", "q6_k", "q8_0"),
    *("test-even2", "test-even3", "test-table3", "test-table5"),
]


def awkward(rows, columns, dtype, seed=0):
    """Random values with many ties and zeros, and the type's smallest subnormal."""
    random = torch.Generator().manual_seed(seed)
    values = torch.randn(rows, columns, generator=random)
    values = torch.where(torch.rand(rows, columns, generator=random) < 0.4, values.round(), values) + 0.0
    values[0, :2] = torch.finfo(DTYPES[dtype]).tiny * torch.finfo(DTYPES[dtype]).eps
    return values.to(DTYPES[dtype])


def mask(scores, n, m):
    order = scores.double().reshape(-1, m).argsort(dim=1, descending=True, stable=True)
    return (
        torch.zeros(order.shape, dtype=torch.bool, device=scores.device)
        .scatter(1, order[:, :n], True)
        .view(scores.shape)
    )


def select(weights, n, m):
    return torch.where(mask(weights.abs(), n, m), weights, 0)


def project(step, target, rescale, n, m, dual):
    v = target + step + dual
    sparse = select(v, n, m)
    dual = (v - sparse) * rescale
    return sparse - dual - target, sparse, dual


def sweep(weights, factor, n, m):
    weights, errors = weights.clone(), torch.zeros_like(weights)
    for j in range(weights.shape[1]):
        if j % m == 0:
            keep = mask((weights[:, j : j + m] / factor.diagonal()[j : j + m]).abs(), n, m)
        errors[:, j] = torch.where(keep[:, j % m], 0, weights[:, j] / factor[j, j])
        weights[:, j:] -= errors[:, j, None] * factor[j, j:]
        weights[:, j] *= keep[:, j % m]
    return weights, errors


def upper_factor(width, seed=0):
    x = torch.randn(3 * width, width, generator=torch.Generator().manual_seed(seed))
    return torch.linalg.cholesky(torch.linalg.inv(x.T @ x / width), upper=True).contiguous()


def rounding_chunk(columns, rows, row, seed=0, masked=False, device="cpu"):
    """The arguments of `kernels.round_chunk`, with rows of many sizes and a group of zeros."""
    random = torch.Generator().manual_seed(seed)
    values = torch.randn(columns, rows, generator=random) * torch.logspace(-4, 1, rows)
    values[: row.group_size, 0] = 0
    kept = mask(values.T.abs(), 2, 4).T.float().contiguous() if masked else torch.zeros(1)
    upper = upper_factor(columns, seed)
    feedback, importance = upper / upper.diagonal()[:, None], upper.diagonal() ** -2
    steps = scale_steps(values, row, ScaleLimits(in_fp16=seed % 2, row_peaks=values.abs().amax(0)))
    choices = torch.tensor(row.usable_levels).float(), torch.tensor(row.scale_trials)
    written = *torch.zeros(2, columns // row.group_size, rows), torch.zeros(rows)
    arrays = values, kept, feedback, importance, steps, *choices, *written
    return Chunk(*(array.to(device, copy=True) for array in arrays)), grid_of(row)


def round_chunk(chunk, grid):
    """Returns the levels, scales, offsets and losses."""
    values, levels, trials = chunk.values.clone(), chunk.levels, chunk.trials[:, None]
    kept = chunk.kept if chunk.kept.ndim == 2 else torch.ones_like(values)
    scales, offsets, losses = [], [], 0

    def nearest(x):
        return levels[torch.bucketize(x.nan_to_num(0, 0, 0).contiguous(), (levels[1:] + levels[:-1]) / 2)]

    def storable(size, step, least):
        multiple = (size / step).round().clamp(least, grid.largest_multiple or None)
        stored = torch.where(step > 0, multiple * step, size)
        return (stored if grid.largest_multiple else stored.bfloat16().float()) * (size > 0)

    for j in range(len(values)):
        if j % grid.group_size == 0:
            group = slice(j, j + grid.group_size)
            wanted = values[group] * kept[group]
            low, high = wanted.amin(0).clamp(max=0), wanted.amax(0).clamp(min=0)
            bottom, top = levels[0] - trials, levels[-1] + trials
            if grid.has_offsets:
                bottom, top = bottom.repeat_interleave(len(trials), 0), top.repeat(len(trials), 1)
                tried = storable((high - low) / (top - bottom), chunk.steps[0], 1)
                shifts = storable((tried * (top + bottom) - high - low) / 2, chunk.steps[1], 0)
            else:
                tried = storable(torch.maximum(low / bottom, high / top), chunk.steps[0], 1)
                mirrored = -storable(torch.maximum(-high / bottom, -low / top), chunk.steps[0], 1)
                tried = tried if grid.positive else torch.stack([tried, mirrored], 1).flatten(0, 1)
                shifts = torch.zeros_like(tried)
            shifted = wanted[:, None] + shifts
            errors = (shifted - nearest(shifted / tried) * tried).square()
            best = torch.einsum("c,ctr->tr", chunk.importance[group], errors).argmin(0, keepdim=True)
            scales.append(tried.gather(0, best)[0])
            offsets.append(shifts.gather(0, best)[0])
        level = nearest((values[j] + offsets[-1]) / scales[-1]) * kept[j]
        error = values[j] + offsets[-1] - level * scales[-1]
        losses = losses + chunk.importance[j] * error.square()
        values[j + 1 :] -= chunk.feedback[j, j + 1 :, None] * error
        values[j] = level
    return values, torch.stack(scales), torch.stack(offsets), losses


def require_same_rounding(chunk, levels, scales, offsets, losses):
    """A near tie may fall either way, and the rest of that row then differs. So most rows must be the same."""
    same = (chunk.values.cpu() == levels).all(0) & torch.isclose(chunk.scales.cpu(), scales, 1e-6, 0).all(0)
    assert same.float().mean() >= 0.75
    torch.testing.assert_close(chunk.offsets.cpu()[:, same], offsets[:, same])
    torch.testing.assert_close(chunk.losses.cpu()[same], losses[same], rtol=1e-2, atol=0)


def random_parts(rows, columns, row, pattern, seed=0):
    """Levels, scales, factors and mask of a random matrix that draws on every level."""
    random = torch.Generator().manual_seed(seed)
    levels = torch.tensor(row.levels)[torch.randint(len(row.levels), (rows, columns), generator=random)]
    kept = mask(torch.rand(rows, columns, generator=random), *pattern) if pattern else torch.ones_like(levels).bool()
    scales = torch.randn(rows, ceil_div(columns, row.group_size), generator=random).bfloat16()
    factors = (0.5 + torch.rand(columns, generator=random)).bfloat16()
    return (levels * kept).to(torch.int8), scales, factors, kept


def integers(rows, columns, row, pattern, seed=0, dtype="fp32"):
    """A random matrix in a number format, given as a row or by its bits, and the weights that it stands for."""
    row = BY_BITS[row] if isinstance(row, int) else row
    levels, scales, factors, kept = random_parts(rows, columns, row, pattern, seed)
    weights = levels * scales.float().repeat_interleave(row.group_size, 1)[:, :columns] * factors.float()
    entry = Entry((rows, columns), dtype, pattern, number_format=row)
    quantized = Quantized(row, levels.numpy(), scales.float().numpy(), factors.float().numpy())
    return Integer.of(entry, quantized, kept.numpy()), weights


def integer_product(inputs, weights, encoded):
    factors = to_torch(encoded.blobs["factors"], "bf16")[: inputs.shape[1]].float()
    peaks = [strip.abs().amax(1, keepdim=True).expand_as(strip) for strip in (inputs * factors).split(64, 1)]
    gain = torch.tensor(127.0) / torch.cat(peaks, 1).clamp(min=2.0**-100)
    return ((inputs * factors * gain).round().double() / gain / factors) @ weights.double().T


def off_the_ties(tokens, encoded, seed=0):
    """Inputs that round alike whether or not a processor fuses its products."""
    random, columns = torch.Generator().manual_seed(seed), encoded.entry.matrix[1]
    levels = (
        torch.randint(-126, 127, (tokens, columns), generator=random)
        + 0.8 * torch.rand(columns, generator=random)
        - 0.4
    )
    levels[:, ::64] = -127
    sizes = torch.randn(tokens, columns // 64 + 1, generator=random).repeat_interleave(64, 1)[:, :columns]
    return levels * sizes / to_torch(encoded.blobs["factors"], "bf16")[:columns].float()
