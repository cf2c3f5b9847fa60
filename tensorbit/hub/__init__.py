"""Read models and data sets from the Hugging Face Hub, and push containers to it.

Start at pinning.py, which fixes a model's commit and files. repository.py fetches them.
"""

from tensorbit.hub.pinning import PinnedModel, pin_model
from tensorbit.hub.repository import Repository, Unreachable, is_whole

__all__ = ["PinnedModel", "Repository", "Unreachable", "is_whole", "pin_model"]
