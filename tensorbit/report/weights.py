"""Say in words how a model's weights are stored. The summary, the report, the card and `inspect` share this."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from typing import NamedTuple, Self

from tensorbit.dtypes import itemsize
from tensorbit.encodings import Entry
from tensorbit.planning.form import Form

NOTABLE_SHARE = 0.05  # with less of the weights than this, the source's type is not named among the widths


class Weights(NamedTuple):
    """The widths and patterns of a model's matrices."""

    widths: list[int]  # rising
    mean_bits: float
    patterns: list[str]
    pruned_share: float
    share_of: str  # what that is a share of

    @classmethod
    def of(cls, entries: Collection[Entry], block_weights: int | None = None) -> Self:
        """Give `block_weights` where it is known, since only the layers inside blocks are ever pruned."""
        matrices = [entry for entry in entries if len(entry.shape) > 1] or list(entries)
        total = sum(entry.count for entry in matrices) or 1
        counts: Counter[int] = Counter()
        for entry in matrices:
            counts[entry.bits or 8 * itemsize(entry.dtype)] += entry.count
        rounded = {entry.bits for entry in matrices}
        pruned = [entry for entry in matrices if entry.pattern]
        return cls(
            widths=sorted(bits for bits, count in counts.items() if bits in rounded or count >= NOTABLE_SHARE * total),
            mean_bits=sum(bits * count for bits, count in counts.items()) / total,
            patterns=sorted({str(entry.pattern) for entry in pruned}),
            pruned_share=sum(entry.count for entry in pruned) / (block_weights or total),
            share_of="the blocks' weights" if block_weights else "all weights",
        )

    @property
    def brief(self) -> str:
        """For a title, such as "5.1 bits, 28% of it 2:4"."""
        bits = f"{self.widths[0]} bits" if len(self.widths) == 1 else f"{self.mean_bits:.1f} bits"
        if not self.patterns:
            return bits
        patterns = " or ".join(self.patterns)
        if self.pruned_share >= 1:
            return f"{patterns} and {bits}"
        return f"{bits}, {self._pruned_percent} of it {patterns}"

    @property
    def _pruned_percent(self) -> str:
        """Rounding must not say 0% where a few layers are pruned, or 100% where a few are not."""
        if 0 < self.pruned_share < 0.01:
            return "under 1%"
        if 0.99 < self.pruned_share < 1:
            return "over 99%"
        return f"{self.pruned_share:.0%}"

    def __str__(self) -> str:
        if not self.widths:
            return "none"
        text = f"{self.widths[0]} bits"
        if len(self.widths) > 1:
            text = f"{self.widths[0]} to {self.widths[-1]} bits, {self.mean_bits:.1f} on average"
        if self.patterns:
            text += f"; {self._pruned_percent} of {self.share_of} pruned to {' or '.join(self.patterns)}"
        return text


class TensorGroup(NamedTuple):
    """The tensors that have one form, and one name but for its numbers."""

    name: str
    blocks: list[int]
    form: str


def form_name(form: Form) -> str:
    stored_as = "the source's type"
    if form.number_format:
        stored_as = f"{form.bits} bits ({form.number_format.name})"
    return f"{form.pattern}, in {stored_as}" if form.pattern else stored_as


def tensor_groups(entries: Mapping[str, Entry]) -> list[TensorGroup]:
    """Group the tensors that were changed. The first number in a name is taken as its block."""
    grouped: dict[tuple[str, str], set[int]] = defaultdict(set)
    for name, entry in entries.items():
        form = Form.of(entry)
        if not form.changes:
            continue
        blocks = grouped[re.sub(r"\b\d+\b", "*", name), form_name(form)]
        if number := re.search(r"\b\d{1,9}\b", name):
            blocks.add(int(number[0]))
    return [TensorGroup(name, sorted(blocks), form) for (name, form), blocks in sorted(grouped.items())]
