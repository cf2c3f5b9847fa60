"""Solvers, and the passes over a block that feed them. No file I/O."""
