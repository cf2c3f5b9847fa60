"""`tensorbit run --help`. config/README.md explains every setting in full."""

import dataclasses
import textwrap
from pathlib import Path

from tensorbit.recipe import Recipe

SNAKEMAKE_HELP = "--snakemake-help"
HELP = f"""\
usage: tensorbit run [FLAG ...] --config KEY=VALUE ...

Compress a Hugging Face model into one verified file, model.tbm, and say whether it still works.

examples:
  tensorbit run --config model=OWNER/NAME max_size=100MB           the best file of at most this size
  tensorbit run --config model=OWNER/NAME bits=auto max_kl=0.05    the smallest file that loses no more than this
  tensorbit run --config model=OWNER/NAME sparsity=2:4             prune two of every four weights

settings, after --config:
  model=        a Hub id or a folder (default: {Recipe.model})
  max_size=     a goal: 100MB, 1.5GB, 4.5bpw (bits a weight), or a share of the source such as 0.3
  target=       where it will run: tensorbit, gguf (llama.cpp, Ollama), compressed-tensors (vLLM), mlx or onnx
  max_kl=       the most that the model may lose, as KL divergence from the source; 0 is no change.
                It is the goal with bits=auto or keep_dense=auto, and otherwise only a check
  sparsity=     keep N of every M weights, or none (default: {Recipe.sparsity}, or left to a goal)
  bits=         for each weight: 16, 8, 6, 5, 4, 3 or auto (default: {Recipe.bits}, or left to max_size)
  keep_dense=   the share of weights to leave unpruned, or auto to prune as much as max_kl allows
  calibration=  a text like the one that the model will see (default: a broad text of our own)
  compare_with= GGUF files, or llama.cpp's types such as Q4_K_M, to judge beside the result
  shards=       parts that are compressed side by side, one for each GPU or node (default: {Recipe.shards})
  device=       cpu, cuda or auto (default: {Recipe.device})
  results=      a folder, or s3://BUCKET/PREFIX (default: {Recipe.results})
A list such as bits=8,4 runs each value, and compares them.

{{others}}

flags:
  -n                 a dry run: the steps, the size, and the time, memory and disk needed
  --json             print the result as one object. A missed gate exits 1, and bad input 2
  --configfile FILE  read settings from a YAML file
  --cores N          (default: all)
  --verbose          add Snakemake's own lines
  {SNAKEMAKE_HELP}   list Snakemake's flags, which all work here"""


def run_help(manual: Path) -> str:
    names = [field.name for field in dataclasses.fields(Recipe) if f"\n  {field.name}=" not in HELP]
    others = textwrap.fill(", ".join(names), 110, initial_indent="  ", subsequent_indent="  ")
    return HELP.format(others=f"more settings, explained in {manual}:\n{others}")
