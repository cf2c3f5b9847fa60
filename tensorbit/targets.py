"""The runtimes that a model can be made for: one row of `TARGETS` for each, which says what its files can hold.

A plan keeps to its target's row, so that the export only moves bits.
"""

import math
from dataclasses import dataclass

from tensorbit import number_formats as formats
from tensorbit.number_formats import NumberFormat


@dataclass(frozen=True)
class Target:
    name: str  # in the setting `target`, and in `export --format`
    runtime: str  # for messages
    layer_formats: tuple[NumberFormat, ...]  # the first of each width is what `bits` chooses
    table_formats: tuple[NumberFormat, ...]  # likewise, for the embedding and the head
    outputs: tuple[str, ...]  # the files, or the one folder, that a run writes beside model.tbm
    weights_file: str  # what `max_size` limits, from beside model.tbm
    command: str  # runs {file}, which lies in {folder}
    chat_command: str = ""  # in its place, for a model with a chat template
    column_multiple: int = 1  # a matrix of integers must have a whole number of these
    superblock_formats: tuple[NumberFormat, ...] = ()  # which only a goal chooses, where the columns allow it
    has_factors: bool = True  # otherwise a matrix's column factors must fold into the tensor before it
    always_has_offsets: bool = False  # whether its file gives each group an offset, even in a format without
    takes_stacks: bool = False  # whether a tensor of integers may hold several experts
    text_only: bool = False  # whether it leaves out a multimodal wrapper's towers
    fused: tuple[tuple[str, ...], ...] = ()  # layers that the runtime joins into one matrix, of one format
    # In the file, where None is the size of the source's type.
    scale_bytes: int | None = None
    vector_bytes: int | None = None  # for each number of a norm or a bias
    float_bytes: int | None = None  # for each weight of a matrix that is not rounded
    entry_bytes: int = 0  # at most, to describe one tensor

    @property
    def is_export(self) -> bool:
        return bool(self.outputs)

    @property
    def is_folder(self) -> bool:
        return self.outputs == (self.name,)

    def formats(self, is_table: bool, pruned: bool = False) -> list[NumberFormat]:
        return _able_to_hold(self.table_formats if is_table else self.layer_formats, pruned)

    def format_of(self, bits: int, is_table: bool, pruned: bool = False) -> NumberFormat | None:
        """None leaves a tensor in its source's type."""
        return next((row for row in self.formats(is_table, pruned) if row.bits == bits), None)

    def goal_formats(self, is_table: bool, pruned: bool, columns: int) -> list[NumberFormat]:
        """What a goal chooses among: the least noisy format of each width, and those with superblocks."""
        noisiest_first = sorted(self.formats(is_table, pruned), key=lambda row: -row.noise)
        rows = list({row.bits: row for row in noisiest_first}.values())
        with_superblocks = _able_to_hold(self.superblock_formats, pruned)
        return rows + [row for row in with_superblocks if columns % row.scales.column_multiple == 0]

    def group_size_of(self, group_size: int, columns: int) -> int:
        """How many columns share a scale in the file. A runtime that pads no row may need fewer than `group`."""
        return group_size if self.column_multiple == 1 else math.gcd(group_size, columns)

    def has_fp16_scales(self, source_dtype: str) -> bool:
        return self.scale_bytes == 2 if self.scale_bytes else self.is_export and source_dtype == "fp16"

    def fused_with(self, tensor: str) -> list[str]:
        """The names that the tensor and those joined with it would have."""
        parts = tensor.split(".")
        for layers in self.fused:
            if len(parts) > 1 and parts[-2] in layers:
                return [".".join([*parts[:-2], layer, parts[-1]]) for layer in layers]
        return [tensor]


def _able_to_hold(rows: tuple[NumberFormat, ...], pruned: bool) -> list[NumberFormat]:
    """Pruned weights are exported as zeros, so their format must hold those."""
    return [row for row in rows if row.holds_zeros or not pruned]


TENSORBIT = Target(
    name="tensorbit",
    runtime="Tensorbit",
    layer_formats=formats.OWN_FORMATS,
    table_formats=formats.OWN_FORMATS,
    outputs=(),
    weights_file="model.tbm",
    command="tb-run --model {file}",
    chat_command="tb-run --interactive --model {file}",
)
_GGUF_FORMATS = (formats.IQ4_NL, formats.Q4_0, formats.Q5_0, formats.Q8_0)
GGUF = Target(
    name="gguf",
    runtime="llama.cpp",
    layer_formats=_GGUF_FORMATS,
    table_formats=_GGUF_FORMATS,
    outputs=("model.gguf", "Modelfile"),
    weights_file="model.gguf",
    command="llama-completion --prompt 'The capital of France is' --predict 32 --model {file}",
    chat_command="llama-cli --model {file}",
    column_multiple=32,
    superblock_formats=formats.SUPERBLOCK_FORMATS,
    has_factors=False,
    takes_stacks=True,
    text_only=True,
    scale_bytes=2,
    vector_bytes=4,
    entry_bytes=96,
)
COMPRESSED_TENSORS = Target(
    name="compressed-tensors",
    runtime="vLLM",
    layer_formats=(formats.INT4_POSITIVE, formats.INT8_POSITIVE),
    table_formats=(),
    outputs=("compressed-tensors",),
    weights_file="compressed-tensors/model.safetensors",
    command="vllm serve {folder}",
    column_multiple=32,
    has_factors=False,
    fused=(("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"), ("query", "key", "value")),
    entry_bytes=512,
)
ONNX = Target(
    name="onnx",
    runtime="ONNX Runtime",
    layer_formats=(formats.INT4, formats.INT8_ROWS),
    table_formats=(formats.INT4, formats.INT8),
    outputs=("onnx",),
    weights_file="onnx/model.onnx",
    command="python -c 'import sys, onnxruntime as ort; print(*ort.InferenceSession(sys.argv[1]).get_inputs())' {file}",
    scale_bytes=4,
    vector_bytes=4,
    float_bytes=4,
    entry_bytes=1024,
)
_MLX_FORMATS = (*formats.AFFINE_FORMATS, formats.INT4, formats.INT6, formats.INT8)
MLX = Target(
    name="mlx",
    runtime="MLX",
    layer_formats=_MLX_FORMATS,
    table_formats=_MLX_FORMATS,
    outputs=("mlx",),
    weights_file="mlx/model.safetensors",
    command="mlx_lm.generate --prompt 'The capital of France is' --model {folder}",
    chat_command="mlx_lm.chat --model {folder}",
    column_multiple=64,
    has_factors=False,
    always_has_offsets=True,
    text_only=True,
    entry_bytes=384,
)
TARGETS = {target.name: target for target in (TENSORBIT, GGUF, COMPRESSED_TENSORS, ONNX, MLX)}
