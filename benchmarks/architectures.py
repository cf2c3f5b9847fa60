"""Take a tiny random model of every causal architecture in transformers through prune, export and generation."""

import argparse
import io
import tempfile
import warnings
from collections import defaultdict
from contextlib import redirect_stderr
from pathlib import Path

import numpy as np
import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import tensorbit
from benchmarks.tiny_configs import byte_tokenizer, tiny_model
from tensorbit.errors import TensorbitError, first_line
from tensorbit.export import hf
from tensorbit.formats.checkpoint import Checkpoint
from tensorbit.formats.container import Container
from tensorbit.models.network import OUTSIDE, Network
from tensorbit.models.streaming import Streamer
from tensorbit.recipe import Recipe
from tensorbit.runtime.engine import replay
from tensorbit.stages.local import LocalRun

WORKS = "works"
REFUSED = "refused"
UNBUILT = "not run by transformers at this size"
FAILS = "FAILS"
TOKENS = torch.arange(40, 60)[None]


def _require_close(what: str, logits: np.ndarray, expected: np.ndarray) -> None:
    assert np.abs(logits - expected).max() <= 1e-3 * np.ptp(expected), f"{what} differs from transformers"


def _load(folder: Path) -> torch.nn.Module:
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


@torch.no_grad()
def outcome(kind: str, folder: Path) -> tuple[str, str]:
    """Run the workflow's own stages, without Snakemake. Return the result, and its cause."""
    source = folder / "source"
    try:
        tiny_model(kind).save_pretrained(source)
        byte_tokenizer().save_pretrained(source)
        dense = _load(source)
        expected = dense(TOKENS, use_cache=False).logits[0].numpy()
        dense.generate(TOKENS, max_new_tokens=3, do_sample=False)
    except Exception as error:
        return UNBUILT, first_line(error)
    recipe = Recipe(model=str(source), calibration_samples=4, sequence_length=12, device="cpu", threads=1, max_tokens=4)
    try:
        run = LocalRun(recipe, folder)
        run.make(run.graph.of("check")[0])
    except TensorbitError as error:
        return REFUSED, str(error).replace(str(source), "It")
    streamer = Streamer(Network(Checkpoint(source)), TOKENS)
    final = streamer.through("streaming")
    with streamer.network.loaded(OUTSIDE):
        _require_close("streaming", streamer.logits(0, final[0]).numpy(), expected)
    run.make(run.graph.of("smoke")[0])
    file = folder / run.graph.outcomes[0].model / "model.tbm"
    hf.export(Container(file), folder / "export", {})
    engine = tensorbit.load(file, threads=1)._runner.engine
    logits = replay(engine, TOKENS[0, :9].tolist(), TOKENS[0, 9:].tolist())
    _require_close("generation", logits, _load(folder / "export")(TOKENS, use_cache=False).logits[0, 8:].numpy())
    return WORKS, ""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", default=list(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES))
    by_result = defaultdict(list)
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    for kind in parser.parse_args().kinds:
        with tempfile.TemporaryDirectory() as folder, redirect_stderr(io.StringIO()):
            try:
                result, cause = outcome(kind, Path(folder))
            except Exception as error:
                result, cause = FAILS, f"{type(error).__name__}: {first_line(error)}"
        by_result[result].append(kind)
        if result != WORKS:
            print(f"{kind}: {result}: {cause}", flush=True)
    print(f"\ntransformers {transformers.__version__}: {len(by_result.pop(WORKS, ()))} work")
    for result, kinds in by_result.items():
        print(f"{len(kinds)} {result}: {', '.join(kinds)}")
    raise SystemExit(1 if FAILS in by_result else 0)


if __name__ == "__main__":
    main()
