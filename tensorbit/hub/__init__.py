"""The Hugging Face Hub."""

from tensorbit.hub.pinning import dataset_file, pin_model
from tensorbit.hub.repository import Repository, Unreachable, is_whole

__all__ = ["Repository", "Unreachable", "dataset_file", "is_whole", "pin_model"]
