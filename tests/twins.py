"""Plain torch versions of the kernels, and inputs that trouble them."""

import torch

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
