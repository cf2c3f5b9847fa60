"""Train a compressed model on the dense model's logits."""
