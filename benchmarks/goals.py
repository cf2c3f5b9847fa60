"""KL divergence and speed for a size, beside llama.cpp. Needs llama-imatrix and llama-quantize on the PATH."""

from pathlib import Path

from benchmarks import texts as corpus
from benchmarks.common import WORK, machine, model_folder, planned, print_table, probe, workflow
from benchmarks.decode import DECODE, contender, medians
from benchmarks.picture import Point, draw
from benchmarks.quantized import PLAIN, as_checkpoint, llama_cpp_files, require_llama_cpp

SIZES = ("0.27", "0.338")
WEIGHTED = ("Q4_K_M", "IQ4_XS", "Q2_K")  # with an importance matrix


def main() -> None:
    parser = corpus.parser(__doc__)
    parser.add_argument("--sizes", nargs="*", default=SIZES, help="values of max_size")
    parser.add_argument("--gguf-size", default=SIZES[-1], help="max_size with target=gguf")
    parser.add_argument("--types", nargs="+", default=[*PLAIN, *WEIGHTED], help="of llama.cpp")
    parser.add_argument("--rounds", type=int, default=5, help="of timing")
    parser.add_argument("--results", type=Path, default=WORK / "goals")
    parser.add_argument("--picture", type=Path, default=WORK / "picture.svg")
    options = parser.parse_args()
    require_llama_cpp()
    texts = corpus.Texts.find(options.data)
    model = model_folder(options.model)
    files = {}
    for size in options.sizes:
        workflow(options.results, "merge", options.threads, model=model, max_size=size)
        files["Tensorbit", f"max_size={size}"] = planned(options.results, "merge")[0] / "model.tbm"
    workflow(options.results, "export", options.threads, model=model, max_size=options.gguf_size, target="gguf")
    exported = planned(options.results, "merge")[0] / "model.gguf"
    files["Tensorbit", f"max_size={options.gguf_size} target=gguf"] = exported
    for name, file in llama_cpp_files(model, texts, options.types, options.threads):
        files["llama.cpp", name] = file

    speeds = medians({key: contender(file, options.threads) for key, file in files.items()}, options.rounds)
    points = []
    rows = []
    for (tool, name), file in files.items():
        wiki, docs = probe("divergence", model, as_checkpoint(file, model), texts.wiki, 16, texts.docs, 8)
        megabytes = file.stat().st_size / 1e6
        points.append(Point(tool, name, megabytes, wiki))
        rows.append((tool, name, f"{megabytes:.1f}", f"{wiki:.4f}", f"{docs:.4f}", f"{speeds[tool, name][DECODE]:.0f}"))
    print(f"{model.name}; {machine(options.threads)}")
    print_table(("", "", "MB", "KL on Wiki", "KL on Docs", "Tokens/s"), rows)
    draw(points, model.name, options.picture)


if __name__ == "__main__":
    main()
