"""The commands: tensorbit, tb-prune and tb-run.

Start at main.py, which lists the subcommands. hooks.py and console.py attach a run to Snakemake.
"""
