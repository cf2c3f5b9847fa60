"""Find the file that a user names."""

import os
from pathlib import Path


def locate(name: str | os.PathLike[str]) -> Path:
    """A path, or hf://OWNER/NAME, which is fetched into the user's Hugging Face cache."""
    if not str(name).startswith("hf://"):
        return Path(os.path.expanduser(name))  # noqa: PTH111 (Path's raises on an unknown ~user)
    from tensorbit.hub.containers import pull

    return pull(str(name))
