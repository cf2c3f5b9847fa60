"""What a run found, as tables and as a few lines of text."""

import json
import re
from dataclasses import dataclass
from typing import Any

import pandas as pd

from tensorbit.evaluate.verdict import Assessment
from tensorbit.progress import printable, size

ANSWER_COLUMNS = ["prompt", "expected", "change", "dense", "compressed"]


def recipe_rows(provenance: dict[str, Any]) -> list[tuple[str, str]]:
    source, recipe = provenance["source"], dict(provenance["recipe"])
    settings = {"model": source["name"], "revision": source["revision"] or "a local folder"}
    if windows := recipe.pop("calibration", None):
        settings |= {"calibration": windows["text"].get("address") or windows["text"].get("name", "self")}
        settings |= {"calibration_samples": windows["count"], "sequence_length": windows["length"]}
        settings |= {"text_column": windows["column"]} if windows.get("column") else {}
    if trained := recipe.pop("distill", None):
        settings |= {f"distill_{key}": trained[key] for key in ("tokens", "rate", "devices")}
        settings["distill_text"] = provenance["distillation"]["text"]["name"]
    settings |= {**recipe, "tensorbit": provenance["tensorbit"]}
    return [(key, value if isinstance(value, str) else json.dumps(value)) for key, value in settings.items()]


@dataclass(frozen=True)
class Findings:
    provenance: dict[str, Any]
    size: int
    assessment: Assessment
    smoke: dict[str, Any]
    layers: list[dict[str, Any]]
    texts: dict[str, dict[str, Any]]
    receipts: dict[str, dict[str, Any]]

    @property
    def quality(self) -> dict[str, Any]:
        return self.assessment.quality

    @property
    def source_size(self) -> int:
        return sum(
            file["size"] for name, file in self.provenance["source"]["files"].items() if name.endswith(".safetensors")
        )

    @property
    def distillation(self) -> dict[str, Any]:
        return self.provenance.get("distillation", {})

    def headline(self) -> dict[str, Any]:
        recipe = self.provenance["recipe"]
        return {
            "sparsity": recipe["sparsity"],
            "bits": recipe.get("bits", 16),
            "keep_dense": recipe["keep_dense"],
            "strategy": recipe.get("strategy", recipe["method"]),
            "size_ratio": self.size / self.source_size,
            "perplexity": self.quality.get("pruned_perplexity"),
            **{key: self.quality.get(key) for key in ("dense_perplexity", "kl_divergence", "top1_agreement")},
            "tokens_per_second": self.quality.get("tokens_per_second"),
            "kept": self.assessment.counts["kept"],
            "verdict": self.assessment.verdict,
            "passes": self.assessment.passes,
            "missed": self.assessment.missed(),
        }

    def measures(self) -> list[tuple[str, float, float]]:
        """Each with its dense and its pruned value."""
        quality = self.quality
        rows = [
            *self.assessment.measures(),
            ("Size (MB)", self.source_size / 1e6, self.size / 1e6),
            ("CPU decoding (tokens/s)", quality.get("dense_tokens_per_second"), quality.get("tokens_per_second")),
        ]
        return [(name, dense, pruned) for name, dense, pruned in rows if dense is not None and pruned is not None]

    def recipe(self) -> list[tuple[str, str]]:
        return recipe_rows(self.provenance)

    def stages(self) -> list[tuple[str, float, float]]:
        """Seconds and peak megabytes of each job."""
        names = {folder: folder.rpartition("/")[2].rpartition("-")[0] for folder in self.receipts}
        return [
            ("merge" if receipt["stage"] == "merge" else names[folder], receipt["seconds"], receipt["peak_bytes"] / 1e6)
            for folder, receipt in self.receipts.items()
            if receipt
        ]

    def tables(self) -> dict[str, pd.DataFrame]:
        return {
            "quality": pd.DataFrame(self.measures(), columns=["measure", "dense", "pruned"]),
            "answers": pd.DataFrame(self.assessment.answer_rows(), columns=ANSWER_COLUMNS),
            "layers": pd.DataFrame(self.layers).drop(columns="tensors"),
            "stages": pd.DataFrame(self.stages(), columns=["job", "seconds", "peak_mb"]),
            "texts": pd.DataFrame([{"use": role, **text["record"]} for role, text in self.texts.items()]),
            "generated": pd.DataFrame([{key: self.smoke[key] for key in ("prompt", "text")}]),
            "recipe": pd.DataFrame(self.recipe(), columns=["setting", "value"]),
        }

    def warnings(self) -> list[str]:
        return [warning for text in (*self.texts.values(), self.distillation) for warning in text.get("warnings", ())]

    @property
    def loss_name(self) -> str:
        return "KL" if "dense_perplexity" in self.quality else "loss"

    def towers(self) -> list[str]:
        return [f"{name}, with {count:,} weights" for name, count in self.provenance.get("towers", {}).items()]

    def _distilled(self) -> list[str]:
        if not self.distillation.get("applied"):
            return []
        (_, before), *_, (tokens, after) = self.distillation["curve"]
        return [f"distilled   on {tokens:,} tokens: held-out {self.loss_name} from {before:.3f} to {after:.3f}"]

    def summary(self) -> str:
        prompt, text = self.smoke["prompt"], self.smoke["text"]
        lines = [
            *self.assessment.summary(),
            *self._distilled(),
            *(f"left dense  {tower}" for tower in self.towers()),
            f"size        {size(self.size)}, {self.size / self.source_size:.3f} of the source",
            *(f"warning     {warning}" for warning in self.warnings()),
            *(
                [f"prompt      {prompt}", f"text        {text}"]
                if self.smoke.get("chat")
                else [f"text        {prompt}{text}"]
            ),
        ]
        return "\n".join(printable(re.sub(r"\s*\n\s*", " ", line).rstrip()) for line in lines)
