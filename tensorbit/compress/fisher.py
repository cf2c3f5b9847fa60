"""The Fisher information of each row: how much the KL divergence rises with an error in that row's output.

It is the mean squared gradient of the loss there, with labels that the model samples itself.
"""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from tensorbit.compress.loud_tokens import Kind, token_kinds
from tensorbit.formats.arrays import save_arrays
from tensorbit.formats.container import Container
from tensorbit.models.layers import Layer
from tensorbit.models.streaming import Streamer

EMBEDDING_NOISE = 1e-2  # as a share of a row's size, which is small enough to act linearly


class FisherSums:
    """Adds up the squared gradients of a backward pass, window by window."""

    def __init__(self, streamer: Streamer) -> None:
        self.streamer = streamer
        mask = streamer.token_mask(slice(None))
        self.tokens = len(streamer.inputs) * streamer.shape[0] if mask is None else int(mask.sum())
        self.rows: dict[str, Tensor] = {}
        self.by_kind: dict[str, Tensor] = defaultdict(lambda: torch.zeros(2, len(Kind), dtype=torch.float64))
        self.embedding = 0.0

    def add(self, window: int, layer: Layer, inputs: Tensor, gradient: Tensor) -> None:
        batch = slice(window, window + 1)
        inputs = self.streamer.unpadded(batch, inputs)
        if not len(inputs):
            return
        squares = self.streamer.unpadded(batch, gradient).square()
        kinds = token_kinds(self.streamer, batch, layer, inputs)
        ordinary = (kinds == Kind.ORDINARY).float() @ squares / self.tokens
        self.rows[layer.name] = self.rows.get(layer.name, 0) + ordinary
        sums, counts = self.by_kind[layer.name]
        sums.index_add_(0, kinds.cpu(), squares.sum(1).cpu().double())
        counts += kinds.cpu().bincount(minlength=len(Kind))

    def add_embedding(self, gradient: Tensor, seed: int) -> None:
        """`gradient` is at the first block's input. Noise shows how an error of the embedding arrives there."""
        random = torch.Generator().manual_seed(seed)

        def with_noise(_module: object, _arguments: object, rows: Tensor) -> Tensor:
            noise = torch.randn(rows.shape, generator=random).to(rows.device)
            return rows + EMBEDDING_NOISE * noise * rows.square().mean(-1, keepdim=True).sqrt()

        clean = self.streamer.embed()
        with self.streamer.network.model.get_input_embeddings().register_forward_hook(with_noise):
            change = (self.streamer.embed() - clean) / EMBEDDING_NOISE
        self.embedding = (change * gradient).square().sum().item() / self.tokens

    def save(self, path: Path) -> None:
        by_kind = {name: sums.tolist() for name, sums in self.by_kind.items()}
        save_arrays(path, dict(self.rows), {"by_kind": by_kind, "embedding": self.embedding})


class Fisher:
    """What `FisherSums` has saved. A layer that no token reached is not in it."""

    def __init__(self, path: Path) -> None:
        self.file = Container(path)

    def rows(self, layer: Layer) -> Tensor | None:
        """Of the ordinary tokens."""
        return torch.tensor(self.file.read(layer.name)) if layer.name in self.file.entries else None

    @property
    def embedding(self) -> float:
        """For an error as large as the embedding's own rows."""
        return float(self.file.provenance["embedding"])

    def token_weights(self, layers: Sequence[Layer]) -> Tensor:
        """By Kind: a token's squared gradient over an ordinary one's, at layers that share an input. 1 if unknown."""
        known = self.file.provenance["by_kind"]
        totals = torch.zeros(2, len(Kind), dtype=torch.float64)
        for layer in layers:
            totals += torch.tensor(known.get(layer.name, 0.0), dtype=torch.float64)
        sums, counts = totals
        means = sums / counts
        return (means / means[Kind.ORDINARY]).nan_to_num(1.0, 1.0).float()
