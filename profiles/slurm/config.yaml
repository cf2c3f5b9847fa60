# snakemake --profile profiles/slurm. See docs/cluster.md for accounts, partitions and GPUs.
executor: slurm
jobs: 32
retries: 2
latency-wait: 60
slurm-status-command: squeue
slurm-init-seconds-before-status-checks: 5
