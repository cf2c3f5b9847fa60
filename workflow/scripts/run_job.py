"""Every rule's script: the job names its stage, a module in tensorbit.stages."""

from tensorbit.pipeline.execute import run_for_snakemake

run_for_snakemake(snakemake.params.order, snakemake.threads, snakemake.output[0], snakemake.log[0])
