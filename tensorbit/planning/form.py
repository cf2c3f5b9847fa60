"""What one tensor becomes."""

from dataclasses import dataclass, replace

from tensorbit.encodings import Entry
from tensorbit.number_formats import SOURCE_BITS, NumberFormat
from tensorbit.pattern import Pattern


@dataclass(frozen=True)
class Form:
    """What a tensor becomes. With neither a pattern nor a number format, it is copied from the source."""

    pattern: Pattern | None = None
    number_format: NumberFormat | None = None

    @classmethod
    def of(cls, entry: Entry) -> "Form":
        return cls(entry.pattern, entry.number_format)

    @property
    def changes(self) -> bool:
        return self.pattern is not None or self.number_format is not None

    @property
    def bits(self) -> int:
        return self.number_format.bits if self.number_format else SOURCE_BITS

    @property
    def slowdown(self) -> float:
        return self.number_format.slowdown if self.number_format else 0.0

    def applied_to(self, source: Entry, transposed: bool) -> Entry:
        """The container's entry for a tensor of the source."""
        if not self.changes:
            return source
        return replace(source, pattern=self.pattern, number_format=self.number_format, transposed=transposed)

    def __str__(self) -> str:
        return f"{self.pattern or 'dense'} at {self.bits} bits"
