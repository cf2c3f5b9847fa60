"""Every rule's script. It calls the function in tensorbit.stages with the rule's inputs, outputs and params."""

import gc
import sys

from tensorbit.machine import prepare_process
from tensorbit.stages.job import run_rule

prepare_process(snakemake.threads)
status = run_rule(snakemake)
gc.freeze()  # or the interpreter spends a second collecting on its way out
sys.exit(status)
