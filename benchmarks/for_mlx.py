"""Quality at the size of `mlx_lm.convert -q`. mlx-lm itself turns both folders back into floats."""

import shutil
from pathlib import Path

from benchmarks import texts as corpus
from benchmarks.common import BIN, SMOLLM_LARGE, WORK, measure, model_folder, planned, print_table, probe, workflow


def convert(source: Path, folder: Path, flag: str) -> Path:
    shutil.rmtree(folder, ignore_errors=True)
    measure(BIN / "mlx_lm.convert", "--hf-path", source, "--mlx-path", folder, flag)
    return folder


def weight_bytes(folder: Path) -> int:
    return sum(file.stat().st_size for file in folder.glob("*.safetensors"))


def main() -> None:
    parser = corpus.parser(__doc__)
    parser.add_argument("--results", type=Path, default=WORK / "goals")
    parser.set_defaults(model=SMOLLM_LARGE)
    options = parser.parse_args()
    texts = corpus.Texts.find(options.data)
    model = model_folder(options.model)
    theirs = convert(model, WORK / "mlx-lm", "--quantize")
    workflow(options.results, "export", options.threads, model=model, max_size=f"{weight_bytes(theirs)}B", target="mlx")
    rows = []
    for tool, folder in (("Tensorbit", planned(options.results, "merge")[0] / "mlx"), ("mlx-lm", theirs)):
        floats = convert(folder, WORK / "mlx-floats", "--dequantize")
        wiki, docs = probe("divergence", model, floats, texts.wiki, 16, texts.docs, 8)
        rows.append((tool, f"{weight_bytes(folder) / 1e6:.1f}", f"{wiki:.4f}", f"{docs:.4f}"))
    print_table(("", "MB", "KL on Wiki", "KL on Docs"), rows)


if __name__ == "__main__":
    main()
