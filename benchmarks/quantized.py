"""What plain quantization costs: the size and perplexity of llama.cpp's files of the dense model."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks import texts as corpus
from benchmarks.common import WORK, model_folder, peer, print_table, probe


def _rows(model: Path, texts: corpus.Texts) -> Iterator[list[str]]:
    llama_cpp = partial(probe, "peers.llama_cpp", python=peer("llama-cpp"))
    (work := WORK / "quantized").mkdir(exist_ok=True)
    for file in map(Path, llama_cpp("convert", model, work)):
        expanded = Path(llama_cpp("expand", model, file, work / "expanded"))
        yield [file.stem, f"{file.stat().st_size / 1e6:.0f}", *texts.score(expanded)]


if __name__ == "__main__":
    options = corpus.parser(__doc__).parse_args()
    model = model_folder(options.model)
    print_table((model.name, "MB", "Wiki", "Docs"), _rows(model, corpus.Texts.find(options.data)))
