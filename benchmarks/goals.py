"""Quality, speed and time for a size, beside llama.cpp. Needs llama-imatrix and llama-quantize on the PATH."""

import time
from pathlib import Path

from benchmarks import texts as corpus
from benchmarks.common import SMOLLM_LARGE, WORK, machine, model_folder, planned, print_table, probe, workflow
from benchmarks.decode import DECODE, contender, medians
from benchmarks.picture import Point, draw
from benchmarks.quantized import as_checkpoint, llama_cpp_files, require_llama_cpp

SIZES = ("1055MB",)
GGUF_SIZES = ("1055MB", "860MB", "680MB")
TYPES = ("Q4_K_M", "Q3_K_M", "IQ3_XXS")  # of those sizes


def main() -> None:
    parser = corpus.parser(__doc__)
    parser.add_argument("--sizes", nargs="*", default=SIZES, help="values of max_size")
    parser.add_argument("--gguf-sizes", nargs="*", default=GGUF_SIZES, help="likewise, with target=gguf")
    parser.add_argument("--types", nargs="+", default=TYPES, help="of llama.cpp")
    parser.add_argument("--rounds", type=int, default=5, help="of timing")
    parser.add_argument("--results", type=Path, default=WORK / "goals")
    parser.add_argument("--picture", type=Path, default=WORK / "picture.svg")
    parser.set_defaults(model=SMOLLM_LARGE)
    options = parser.parse_args()
    require_llama_cpp()
    texts = corpus.Texts.find(options.data)
    model = model_folder(options.model)
    files = {}
    seconds = {}  # each tool's first file includes what its later ones reuse
    for size in options.gguf_sizes:
        key = "Tensorbit", f"max_size={size} target=gguf"
        seconds[key] = workflow(
            options.results, "export", options.threads, model=model, max_size=size, target="gguf"
        ).seconds
        files[key] = planned(options.results, "merge")[0] / "model.gguf"
    for size in options.sizes:
        key = "Tensorbit", f"max_size={size}"
        seconds[key] = workflow(options.results, "merge", options.threads, model=model, max_size=size).seconds
        files[key] = planned(options.results, "merge")[0] / "model.tbm"
    began = time.perf_counter()
    for name, file in llama_cpp_files(model, texts, options.types, options.threads):
        files["llama.cpp", name] = file
        seconds["llama.cpp", name] = time.perf_counter() - began
        began = time.perf_counter()

    speeds = medians({key: contender(file, options.threads) for key, file in files.items()}, options.rounds)
    points = []
    rows = []
    for (tool, name), file in files.items():
        wiki, docs = probe("divergence", model, as_checkpoint(file, model), texts.wiki, 16, texts.docs, 8)
        megabytes = file.stat().st_size / 1e6
        points.append(Point(tool, name, megabytes, wiki))
        times = f"{speeds[tool, name][DECODE]:.0f}", f"{seconds[tool, name]:.0f}"
        rows.append((tool, name, f"{megabytes:.1f}", f"{wiki:.4f}", f"{docs:.4f}", *times))
    print(f"{model.name}; {machine(options.threads)}")
    print_table(("", "", "MB", "KL on Wiki", "KL on Docs", "Tokens/s", "Seconds to make"), rows)
    draw(points, model.name, options.picture)


if __name__ == "__main__":
    main()
