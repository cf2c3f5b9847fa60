"""The Hugging Face Hub."""

from tensorbit.hub.pinning import pin_model
from tensorbit.hub.repository import Repository, Unreachable, is_whole

__all__ = ["Repository", "Unreachable", "is_whole", "pin_model"]
