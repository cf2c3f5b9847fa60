"""What the Snakefile needs to know: each job's folder, whether its files are sound, and what it costs."""
