"""The commands: tensorbit, tb-prune and tb-run."""
