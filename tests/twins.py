"""Plain torch versions of the kernels, and inputs that trouble them."""

import torch

from tensorbit.dtypes import to_numpy, to_torch
from tensorbit.encodings import Entry, Integer
from tensorbit.number_formats import BY_BITS

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}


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


def integers(rows, columns, bits, pattern, seed=0, dtype="fp32"):
    """A random matrix of integers that uses every level, and the weights that it stands for."""
    random = torch.Generator().manual_seed(seed)
    levels = torch.randint(-(2 ** (bits - 1)), 2 ** (bits - 1), (rows, columns), generator=random)
    kept = mask(torch.rand(rows, columns, generator=random), *pattern) if pattern else torch.ones_like(levels).bool()
    levels *= kept
    scales = torch.randn(rows, (columns + 63) // 64, generator=random).bfloat16()
    factors = (0.5 + torch.rand(columns, generator=random)).bfloat16()
    weights = levels * scales.float().repeat_interleave(64, 1)[:, :columns] * factors.float()
    entry = Entry((rows, columns), dtype, pattern, number_format=BY_BITS[bits])
    return Integer.of(entry, levels.to(torch.int8).numpy(), to_numpy(scales), to_numpy(factors), kept.numpy()), weights


def integer_product(inputs, weights, encoded):
    factors = to_torch(encoded.blobs["factors"], "bf16")[: inputs.shape[1]].float()
    peaks = [span.abs().amax(1, keepdim=True).expand_as(span) for span in (inputs * factors).split(64, 1)]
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
