"""What only the original Tensorbit's commands need: one file at a time, and mock models."""
