"""Which files of a folder hold its images or its text."""

from pathlib import Path

from tensorbit.artifacts import read_json_or_empty
from tensorbit.data.documents import STRUCTURED
from tensorbit.data.images import IMAGE_SUFFIXES
from tensorbit.data.readers import suffix_of
from tensorbit.errors import TensorbitError
from tensorbit.formats.checkpoint import SIDE_FILES

TEXT_SUFFIXES = *STRUCTURED, ".txt", ".md", ".rst", ".raw", ".text"


def list_folder(folder: Path) -> tuple[str, list[Path]]:
    """Give the folder's kind, `images` or `text`, and its files of that kind."""
    # The `datasets` library's save_to_disk lists its splits, and each split its files, beside which caches may lie.
    if splits := read_json_or_empty(folder / "dataset_dict.json").get("splits"):
        if "train" not in splits and len(splits) > 1:
            raise TensorbitError(f"{folder} has the splits {', '.join(splits)}. Give the folder of one of them.")
        folder /= "train" if "train" in splits else splits[0]
    if saved := read_json_or_empty(folder / "state.json").get("_data_files"):
        return "text", [folder / Path(file["filename"]).name for file in saved]

    files = sorted(path for path in folder.rglob("*") if not _is_hidden(path.relative_to(folder)) and path.is_file())
    if images := [path for path in files if path.suffix.lower() in IMAGE_SUFFIXES]:
        return "images", images
    texts = [path for path in files if suffix_of(path.name) in TEXT_SUFFIXES and path.name not in SIDE_FILES]
    if not texts:
        raise TensorbitError(
            f"{folder} holds no images ({', '.join(IMAGE_SUFFIXES)}) and no text ({', '.join(TEXT_SUFFIXES)})."
        )
    without_readmes = [path for path in texts if path.stem.lower() != "readme"]
    return "text", without_readmes or texts


def _is_hidden(path: Path) -> bool:
    return any(part.startswith(".") for part in path.parts)
