"""What the Snakefile needs: jobs, their paths and their state. Imports neither torch nor numba."""
