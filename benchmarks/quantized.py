"""Perplexity against size and speed, beside llama.cpp. Needs llama-imatrix and llama-quantize on the PATH."""

import shutil
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from benchmarks import texts as corpus
from benchmarks.common import BIN, WORK, machine, measure, model_folder, planned, print_table, probe, workflow
from benchmarks.decode import DECODE, PEER, contender, gguf_files, medians
from tensorbit.data.spread import spread
from tensorbit.formats.checkpoint import Checkpoint
from tensorbit.models.vocabulary import Vocabulary

OURS = ("2:4/16", "2:4/8", "2:4/4", "none/4")
PLAIN = ("Q8_0", "Q4_0")
WEIGHTED = ("Q4_K_M", "IQ4_XS", "Q3_K_M", "IQ3_M")  # with an importance matrix
RESULTS = WORK / "quantized"


def require_llama_cpp() -> None:
    if not (shutil.which("llama-imatrix") and shutil.which("llama-quantize")):
        sys.exit("Put llama-imatrix and llama-quantize on the PATH. conda-forge's llama.cpp has both.")


def llama_cpp_files(model: Path, texts: corpus.Texts, kinds: Sequence[str], threads: int) -> Iterator[tuple[str, Path]]:
    """A file of each type. All but the plain ones have an importance matrix, from the calibration windows."""
    RESULTS.mkdir(parents=True, exist_ok=True)
    converted = gguf_files(model, PLAIN)
    source = converted["bf16"]
    matrix = RESULTS / f"imatrix-{model.name}.gguf"
    if not matrix.exists():
        text = RESULTS / "calibration.txt"
        text.write_text(_calibration_windows(model, texts), "utf-8")
        measure("llama-imatrix", "-m", source, "-f", text, "-o", matrix, "-c", corpus.LENGTH, "-t", threads, "--no-ppl")
    for kind in kinds:
        file = converted.get(kind, RESULTS / f"{kind}.gguf")
        if kind not in PLAIN:
            measure("llama-quantize", "--imatrix", matrix, source, file, kind, threads)
        yield kind, file


def _calibration_windows(model: Path, texts: corpus.Texts) -> str:
    vocabulary = Vocabulary(Checkpoint(model))
    tokens = vocabulary.encode(texts.calibration.read_text("utf-8"), special=False)
    starts = spread(range(0, len(tokens) - corpus.LENGTH + 1, corpus.LENGTH), corpus.WINDOWS)
    return "".join(vocabulary.tokenizer.decode(tokens[start : start + corpus.LENGTH]) for start in starts)


def as_checkpoint(file: Path, model: Path) -> Path:
    """A folder that transformers loads, with the weights of a container or a GGUF file. The next call replaces it."""
    folder = RESULTS / "restored"
    shutil.rmtree(folder, ignore_errors=True)
    if file.suffix == ".tbm":
        measure(BIN / "tensorbit", "export", file, "--output", folder)
    else:
        shutil.copytree(model, folder)
        probe("peers.llama_cpp", "restore", file, model, folder / "model.safetensors", python=PEER)
    return folder


def main() -> None:
    parser = corpus.parser(__doc__)
    parser.add_argument("--rows", nargs="+", default=OURS, help="each is SPARSITY/BITS")
    options = parser.parse_args()
    require_llama_cpp()
    texts = corpus.Texts.find(options.data)
    model = model_folder(options.model)
    threads = options.threads
    files = {}
    for sparsity, bits in (row.split("/") for row in options.rows):
        workflow(RESULTS, "merge", threads, model=model, sparsity=sparsity, bits=bits, **texts.settings())
        label = f"Tensorbit {sparsity.replace('none', 'dense')}, {bits} bits"
        files[label] = planned(RESULTS, "merge")[0] / "model.tbm"
    files |= {f"llama.cpp {kind}": file for kind, file in llama_cpp_files(model, texts, PLAIN + WEIGHTED, threads)}
    speeds = medians({label: contender(file, threads) for label, file in files.items()}, 3)

    def row(label: str, file: Path) -> list[str]:
        wiki, docs = texts.score(as_checkpoint(file, model), digits=2)
        share = file.stat().st_size / (model / "model.safetensors").stat().st_size
        inputs_rounded = ""
        if file.suffix == ".tbm" and "16 bits" not in label:
            inputs_rounded = f"{probe('timings', 'rounding', threads, file, texts.wiki, 16):.2f}"
        return [label, wiki, docs, f"{share:.3f}", f"{speeds[label][DECODE]:.0f}", inputs_rounded]

    print(f"{model.name}; {machine(threads)}")
    print_table(("", "Wiki", "Docs", "Size", "Tokens/s", "Wiki, inputs rounded"), map(row, files, files.values()))


if __name__ == "__main__":
    main()
