"""Drive Snakemake for one run, from Python or from the command.

Start at `running.py`, which is `tensorbit.run`. It starts Snakemake through `launch.py`, and the Snakefile attaches
`hooks.py` to that.
"""
