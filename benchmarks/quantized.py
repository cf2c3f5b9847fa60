"""Quality against size and speed, beside llama.cpp. Needs llama-imatrix and llama-quantize on the PATH."""

import shutil
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks import texts as corpus
from benchmarks.common import WORK, machine, measure, model_folder, planned, print_table, probe, workflow
from benchmarks.decode import PEER, contender, medians
from benchmarks.picture import Point, draw
from tensorbit.formats.arrays import load_array
from tensorbit.formats.checkpoint import Checkpoint
from tensorbit.models.vocabulary import Vocabulary

OURS = ("2:4/16", "2:4/8", "2:4/4", "none/4")
WEIGHTED = ("Q4_K_M", "IQ4_XS", "Q3_K_M", "IQ3_M")  # with an importance matrix
RESULTS = WORK / "quantized"


def _ours(rows: list[str], model: Path, texts: corpus.Texts, threads: int) -> Iterator[tuple[str, Path]]:
    for sparsity, bits in (row.split("/") for row in rows):
        workflow(RESULTS, "merge", threads, model=model, sparsity=sparsity, bits=bits, **texts.settings())
        yield f"{sparsity.replace('none', 'Dense')}, {bits} bits", planned(RESULTS, "merge")[0] / "model.tbm"


def _theirs(model: Path, threads: int) -> Iterator[tuple[str, Path]]:
    """The importance matrix comes from the very windows that our recipes were calibrated on."""
    source, *plain = map(Path, probe("peers.llama_cpp", "convert", model, RESULTS, python=PEER))
    yield from ((file.stem, file) for file in plain)
    windows, text = load_array(planned(RESULTS, "windows")[0] / "windows.part"), RESULTS / "calibration.txt"
    text.write_text(Vocabulary(Checkpoint(model)).tokenizer.decode(windows.ravel().tolist()), "utf-8")
    if not (matrix := RESULTS / f"imatrix-{model.name}.gguf").exists():
        measure("llama-imatrix", "-m", source, "-f", text, "-o", matrix, "-c", 512, "-t", threads, "--no-ppl")
    for kind in WEIGHTED:
        measure("llama-quantize", "--imatrix", matrix, source, RESULTS / f"{kind}.gguf", kind, threads)
        yield kind, RESULTS / f"{kind}.gguf"


def _score(file: Path, model: Path, texts: corpus.Texts) -> list[str]:
    if file.suffix == ".tbm":
        return texts.score(file, digits=2)
    folder = shutil.copytree(model, RESULTS / "restored", dirs_exist_ok=True)
    probe("peers.llama_cpp", "restore", file, model, folder / "model.safetensors", python=PEER)
    return texts.score(folder, digits=2)


def main() -> None:
    parser = corpus.parser(__doc__)
    parser.add_argument("--rows", nargs="+", default=OURS, help="each is SPARSITY/BITS")
    parser.add_argument("--picture", type=Path, default=RESULTS / "picture.svg")
    options = parser.parse_args()
    if not (shutil.which("llama-imatrix") and shutil.which("llama-quantize")):
        sys.exit("Put llama-imatrix and llama-quantize on the PATH. conda-forge's llama.cpp has both.")
    texts, model, threads = corpus.Texts.find(options.data), model_folder(options.model), options.threads
    files = dict([*_ours(options.rows, model, texts, threads), *_theirs(model, threads)])
    speeds = medians({name: contender(file, threads) for name, file in files.items()}, 3)
    whole, points = (model / "model.safetensors").stat().st_size, list[Point]()

    def row(name: str, file: Path) -> list[Any]:
        ours, (wiki, docs), size = file.suffix == ".tbm", _score(file, model, texts), file.stat().st_size / whole
        points.append(Point(name, ours, float(wiki), size, speeds[name][1]))
        rounded = ours and "16" not in name and f"{probe('timings', 'rounding', threads, file, texts.wiki, 16):.2f}"
        label = f"{'Tensorbit' if ours else 'llama.cpp'} {name}"
        return [label, wiki, docs, f"{size:.3f}", f"{speeds[name][1]:.0f}", rounded or ""]

    print(f"{model.name}; {machine(threads)}")
    print_table(("", "Wiki", "Docs", "Size", "Tokens/s", "Wiki, inputs rounded"), map(row, files, files.values()))
    draw(points, options.picture)


if __name__ == "__main__":
    main()
