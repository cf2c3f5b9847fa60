"""The texts of the quality benchmarks, and a model's perplexity on them."""

import argparse
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics

from benchmarks.common import BIN, SMOLLM, WORK, measure, probe

WIKITEXT = "hf://datasets/Salesforce/wikitext/wikitext-2-raw-v1/{}-00000-of-00001.parquet"
WINDOWS = 32  # of the calibration text
LENGTH = 512  # tokens


def parser(description: str | None) -> argparse.ArgumentParser:
    flags = argparse.ArgumentParser(description=description)
    flags.add_argument("--data", type=Path, help="a folder with wiki.valid.raw and wiki.test.raw")
    flags.add_argument("--model", default=SMOLLM)
    flags.add_argument("--threads", type=int, default=2)
    return flags


@dataclass(frozen=True)
class Texts:
    calibration: Path
    wiki: Path
    docs: Path

    @classmethod
    def find(cls, data: Path | None) -> "Texts":
        """Without a folder, WikiText-2 comes from the Hub. Docs is the reference that ships with Python."""
        WORK.mkdir(parents=True, exist_ok=True)
        texts = cls(*((data or WORK).resolve() / f"wiki.{x}.raw" for x in ("valid", "test")), WORK / "docs.txt")
        texts.docs.write_text("\n".join(topics.values()), "utf-8")
        for file, split in ((texts.calibration, "validation"), (texts.wiki, "test")):
            if not file.is_file():
                if data:
                    sys.exit(f"There is no {file}.")
                _fetch(split, file)
        return texts

    def settings(self) -> dict[str, object]:
        windows = {"calibration_samples": WINDOWS, "sequence_length": LENGTH}
        return {"calibration": self.calibration, "evaluation": self.wiki, **windows}

    def score(self, model: Path, digits: int = 1) -> list[str]:
        """Perplexity on both texts, of a model folder or of a container's export."""
        folder = model if model.is_dir() else WORK / "export"
        if folder != model:
            shutil.rmtree(folder, ignore_errors=True)
            measure(BIN / "tensorbit", "export", model, "--output", folder)
        return [f"{value:.{digits}f}" for value in probe("perplexity", folder, self.wiki, 16, self.docs, 8)]


def _fetch(split: str, file: Path) -> None:
    import pandas as pd

    try:
        lines = pd.read_parquet(WIKITEXT.format(split))["text"]
    except Exception as error:
        sys.exit(
            f"WikiText-2 could not be fetched ({type(error).__name__}). Put wiki.valid.raw and "
            'wiki.test.raw in a folder, and name it: ARGS="--data FOLDER".'
        )
    file.write_text("".join(line or " \n" for line in lines), "utf-8")  # the Hub's copy empties blank lines
