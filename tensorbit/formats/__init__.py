"""The files that hold a model: our packed container, the original Tensorbit's TB01, and safetensors checkpoints.

Start at `store.Store`, the one view of them all, and `opening.open_store`, which picks the reader. None needs torch.
"""
