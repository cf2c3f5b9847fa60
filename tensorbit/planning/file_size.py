"""What a tensor adds to the file that its target runs."""

from dataclasses import replace

from tensorbit.dtypes import itemsize
from tensorbit.encodings import Entry
from tensorbit.formats.writer import tensor_bytes
from tensorbit.scale_schemes import AffineScales
from tensorbit.targets import Target

FACTOR_BYTES = 4


def bytes_in_file(target: Target, name: str, entry: Entry) -> int:
    """At most. Another runtime's file holds pruned weights as zeros, so there a pattern saves nothing."""
    if not target.is_export:
        return tensor_bytes(name, entry)
    source_bytes = itemsize(entry.dtype)
    if entry.number_format is None:
        number_bytes = target.vector_bytes if len(entry.shape) == 1 else target.float_bytes
        return target.entry_bytes + entry.count * (number_bytes or source_bytes)
    rows, columns = entry.matrix
    group_size = target.group_size_of(entry.number_format.group_size, columns)
    number_format = entry.number_format
    if target.always_has_offsets:
        number_format = replace(number_format, scales=AffineScales())
    row_bytes = number_format.row_bytes(columns, group_size, target.scale_bytes or source_bytes)
    factors = FACTOR_BYTES * columns if target.has_factors else 0
    return target.entry_bytes + rows * row_bytes + factors
