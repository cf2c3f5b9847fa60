"""Every rule's script. It runs the rule's job, through the function of its name in tensorbit.stages."""

import gc
import signal
import sys

from tensorbit.machine import prepare_process
from tensorbit.stages.job import run_rule

prepare_process(snakemake.threads)
signal.signal(signal.SIGTERM, signal.default_int_handler)  # as from `scancel`, or at a time limit
status = run_rule(snakemake)
gc.freeze()  # or the interpreter spends a second collecting on its way out
sys.exit(status)
