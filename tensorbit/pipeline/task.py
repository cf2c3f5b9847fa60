"""A job as its stage sees it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tensorbit.artifacts import read_json
from tensorbit.devices import choose_device
from tensorbit.dtypes import to_torch
from tensorbit.formats.arrays import load_array
from tensorbit.formats.checkpoint import SIDE_FILES, Checkpoint
from tensorbit.formats.store import Store
from tensorbit.models.tokenizer import ensure_tokenizer
from tensorbit.pipeline.jobs import Job


@dataclass(frozen=True)
class Task:
    job: Job
    results: Path
    threads: int = 1
    cluster: bool = False

    @property
    def settings(self) -> dict[str, Any]:
        return self.job.settings

    @property
    def out(self) -> Path:
        return self.results / self.job.folder

    def input(self, role: str) -> Path:
        return self.results / self.job.needs[role]

    def record(self, role: str, name: str) -> Any:
        return read_json(self.input(role) / name)

    @property
    def model_folder(self) -> Path:
        return Path(self.job.place["model"] or self.results / self.job.place["files"])

    def dataset_path(self, text: dict[str, Any]) -> Path:
        return self.results / "texts" / text["etag"] / text["name"]

    def source(self) -> Store:
        return ensure_tokenizer(Checkpoint(self.model_folder))

    def side_files(self) -> Store:
        """The config and tokenizer, which arrive before the weights."""
        paths = [self.model_folder / name for name in SIDE_FILES]
        files: Any = {path.name: path.read_bytes for path in paths if path.is_file()}
        return ensure_tokenizer(Store(self.model_folder, "folder", files=files))

    def network(self, store: Store | None = None, exact: bool = False) -> Any:
        """The source model, or `store`, on the job's device. `exact` keeps every product in fp32."""
        import torch

        from tensorbit.matmul import rough_dtype
        from tensorbit.models.network import Network

        device = choose_device(self.job.place["device"]).torch()
        return Network(store or self.source(), device, torch.float32 if exact else rough_dtype(device))

    def windows(self) -> Any:
        import torch

        return torch.from_numpy(load_array(self.input("windows") / "windows.part"))

    def gradient(self, block: int) -> Any:
        return to_torch(load_array(self.input("gradients") / f"gradient-{block}.part"), "bf16")

    def shard_blocks(self, shard: int, blocks: int) -> range:
        """`shards` is a count, for an even split, or the first block of each."""
        shards = self.settings["shards"]
        starts = shards if isinstance(shards, list) else [-(-index * blocks // shards) for index in range(shards)]
        return range(starts[shard], [*starts, blocks][shard + 1])
