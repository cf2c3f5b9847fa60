"""Drive Snakemake for one run."""
