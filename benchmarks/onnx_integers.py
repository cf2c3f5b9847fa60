"""An embedding model at 8 bits in ONNX Runtime, beside that runtime's own dynamic int8."""

import timeit
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnxruntime.quantization import quantize_dynamic
from transformers import AutoTokenizer

from benchmarks import texts as corpus
from benchmarks.common import BIN, WORK, machine, measure, model_folder, planned, print_table, workflow
from benchmarks.decode import medians

RESULTS = WORK / "onnx"
QUERY = "query: how long do honey bees live"
PASSAGES = 64
BATCH = 16
PASSAGE_TOKENS = 128


def _files(source: Path, texts: corpus.Texts, threads: int) -> dict[str, Path]:
    settings = {"sparsity": "none", "bits": 8, "target": "onnx", "calibration": texts.calibration}
    workflow(RESULTS, "export", threads, model=source, **settings)
    ours = planned(RESULTS, "merge")[0] / "onnx/model.onnx"
    floats = RESULTS / source.name / "model.onnx"
    dynamic = floats.with_name("dynamic.onnx")
    if not dynamic.exists():
        measure(BIN / "tensorbit", "export", source, "--format", "onnx-fp32", "--output", floats.parent)
        model = onnx.load(floats)
        del model.graph.value_info[:]  # the quantizer infers the shapes again, and refuses any that differ
        quantize_dynamic(model, dynamic)
    return {"The source, in fp32": floats, "ONNX Runtime's dynamic int8": dynamic, "Tensorbit, 8 bits": ours}


def main() -> None:
    parser = corpus.parser(__doc__)
    parser.set_defaults(model="intfloat/e5-small-v2")
    options = parser.parse_args()
    texts = corpus.Texts.find(options.data)
    source = model_folder(options.model)
    files = _files(source, texts, options.threads)

    tokenizer = AutoTokenizer.from_pretrained(source)
    tokenize = partial(tokenizer, padding=True, truncation=True, max_length=PASSAGE_TOKENS, return_tensors="np")
    passages = [line for line in texts.wiki.read_text("utf-8").splitlines() if len(line) > 500][:PASSAGES]
    inputs = {"query": dict(tokenize([QUERY])), "batch": dict(tokenize(passages[:BATCH]))}
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = options.threads
    sessions = {name: onnxruntime.InferenceSession(file, settings) for name, file in files.items()}

    def milliseconds(name: str, kind: str) -> float:
        repeats = 20 if kind == "query" else 1
        return 1000 * timeit.timeit(lambda: sessions[name].run(None, inputs[kind]), number=repeats) / repeats

    times = medians({(name, kind): partial(milliseconds, name, kind) for name in files for kind in inputs}, rounds=7)
    vectors = {name: session.run(None, dict(tokenize(passages)))[0] for name, session in sessions.items()}
    wanted = next(iter(vectors.values()))
    rows = []
    for name, found in vectors.items():
        cosines = (found * wanted).sum(1) / np.linalg.norm(found, axis=1) / np.linalg.norm(wanted, axis=1)
        size = f"{files[name].stat().st_size / 1e6:.1f}"
        rows.append((name, size, f"{cosines.mean():.4f}", f"{times[name, 'query']:.1f}", f"{times[name, 'batch']:.0f}"))
    print(f"{source.name}; {machine(options.threads)}")
    print_table(("", "MB", "Cosine", "ms for a query", f"ms for {BATCH} passages"), rows)


if __name__ == "__main__":
    main()
