"""Images as a vision model's own processor prepares them."""

import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from tensorbit.errors import TensorbitError, first_line
from tensorbit.formats.store import Store

if TYPE_CHECKING:
    from PIL.Image import Image
    from torch import Tensor

IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff")


def load_images(store: Store, paths: Sequence[Path]) -> "Tensor":
    """Read image files as a tensor of [images, channels, height, width]."""
    return _prepare(store, map(_open, paths))


def blank_images(store: Store) -> "Tensor":
    """Prepare a black and a white image, for trying a model out."""
    from PIL import Image

    return _prepare(store, [Image.new("RGB", (256, 256), colour) for colour in ("black", "white")])


def _open(path: Path) -> "Image":
    from PIL import Image, ImageOps

    try:
        with Image.open(path) as image:
            return ImageOps.exif_transpose(image).convert("RGB")
    except (OSError, Image.DecompressionBombError) as error:
        raise TensorbitError(f"{path} is no readable image ({first_line(error)}). Remove or replace it.") from error


def _prepare(store: Store, images: Iterable["Image"]) -> "Tensor":
    import torch
    from transformers.models.auto.image_processing_auto import AutoImageProcessor

    if "preprocessor_config.json" not in store.files:
        raise TensorbitError(f"{store.path} has no preprocessor_config.json. Add the model's own.")
    with tempfile.TemporaryDirectory() as folder:
        for name in ("config.json", "preprocessor_config.json"):
            Path(folder, name).write_bytes(store.files[name]())
        processor = AutoImageProcessor.from_pretrained(folder, backend="pil", trust_remote_code=False)
    return torch.stack([processor(image, return_tensors="pt")["pixel_values"][0].float() for image in images])
