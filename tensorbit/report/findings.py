"""Everything that a run found about one recipe."""

import json
import re
from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

from tensorbit.artifacts import digest
from tensorbit.evaluate.advice import advice
from tensorbit.evaluate.results import Contender, Headline, SmokeResult
from tensorbit.evaluate.verdict import Assessment
from tensorbit.planning.forecast import Forecast
from tensorbit.planning.form import Form
from tensorbit.planning.from_settings import ignore_warnings
from tensorbit.planning.plan import Plan
from tensorbit.provenance import LayerResult, Provenance, WindowsResult
from tensorbit.report.comparison import MB
from tensorbit.report.evidence import Measure, quality_measures
from tensorbit.report.naming import recipe_name
from tensorbit.report.weights import Weights


class JobCost(NamedTuple):
    name: str
    seconds: float
    peak_bytes: int


class Setting(NamedTuple):
    name: str
    value: str


class JudgedPeer(NamedTuple):
    name: str
    file_bytes: int
    assessment: Assessment


@dataclass(frozen=True)
class Findings:
    model_folder: str  # under the results
    provenance: Provenance
    plan: Plan
    file_bytes: int  # of the file that the target runs
    export_notes: list[str]
    weights: Weights
    assessment: Assessment
    forecasts: list[Forecast] | None  # of goals that would do better
    smoke: SmokeResult
    layers: list[LayerResult]
    texts: dict[str, WindowsResult]  # by their use, such as "calibration" or "evaluation"
    jobs: list[JobCost]
    weight_count: int  # of the source
    peers: list[JudgedPeer]

    @property
    def size_ratio(self) -> float:
        return self.file_bytes / self.provenance.source.weight_bytes

    def form(self, layer: LayerResult) -> Form:
        return self.plan.tensors[layer.tensors[0]]

    @property
    def pruned_share(self) -> float:
        """This share of the blocks' weights lies in pruned layers."""
        pruned = sum(layer.weights for layer in self.layers if self.form(layer).pattern)
        return pruned / sum(layer.weights for layer in self.layers)

    @property
    def commonest_bits(self) -> int:
        """Most of the blocks' weights have this width."""
        weights: Counter[int] = Counter()
        for layer in self.layers:
            weights[self.form(layer).bits] += layer.weights
        return max(weights, key=lambda bits: weights[bits])

    def advice(self) -> list[str]:
        return advice(self.assessment, self.forecasts)

    def headline(self) -> Headline:
        recipe = self.provenance.recipe
        quality = self.assessment.quality
        keep_dense = recipe.keep_dense
        if recipe.goal and recipe.goal.free_pattern and self.pruned_share:
            keep_dense = round(1 - self.pruned_share, 3)
        return Headline(
            recipe=recipe_name(recipe),
            sparsity=recipe.sparsity if self.pruned_share else "none",
            bits=self.commonest_bits if recipe.goal else recipe.bits,
            keep_dense=keep_dense,
            strategy=recipe.strategy or recipe.method,
            size_ratio=self.size_ratio,
            file_bytes=self.file_bytes,
            perplexity=quality.pruned_perplexity,
            dense_perplexity=quality.dense_perplexity,
            kl_divergence=quality.kl_divergence,
            top1_agreement=quality.top1_agreement,
            tokens_per_second=quality.tokens_per_second,
            kept=self.assessment.counts.kept,
            verdict=self.assessment.verdict,
            border=self.assessment.border,
            decided_by=self.assessment.deciding_sign.brief,
            gated=self.assessment.gated,
            passes=self.assessment.passes,
            gates=self.assessment.gates,
            missed=self.assessment.missed_gates,
            forecasts=self.forecasts or [],
            contenders=self.contenders(),
            model_folder=self.model_folder,
        )

    def contenders(self) -> list[Contender]:
        """This model, and then its peers."""
        name = re.sub(r" target=\S+", "", recipe_name(self.provenance.recipe))
        ours = self._contender(name, self.file_bytes, self.assessment, is_ours=True)
        return [ours, *(self._contender(*peer, is_ours=False) for peer in self.peers)]

    def _contender(self, name: str, file_bytes: int, assessment: Assessment, is_ours: bool) -> Contender:
        prompts = [answer.prompt for answer in assessment.dense_answers.answers]
        return Contender(
            name=name,
            is_ours=is_ours,
            file_bytes=file_bytes,
            bits_per_weight=8 * file_bytes / self.weight_count,
            kl_divergence=assessment.quality.kl_divergence,
            kl_error=assessment.quality.kl_error,
            stretches=assessment.quality.stretches,
            kept=assessment.counts.kept,
            verdict=assessment.verdict,
            judged_on=digest([self.texts["evaluation"].record.windows_sha256, prompts]),
        )

    def measures(self) -> list[Measure]:
        """List the measures of quality, and then size and speed."""
        measures = list(quality_measures(self.assessment))
        measures.append(Measure("Size (MB)", self.provenance.source.weight_bytes / MB, self.file_bytes / MB))
        quality = self.assessment.quality
        if quality.dense_tokens_per_second is not None and quality.tokens_per_second is not None:
            speed = Measure("CPU decoding (tokens/s)", quality.dense_tokens_per_second, quality.tokens_per_second)
            measures.append(speed)
        if latency := quality.latency:
            measures.append(Measure("CPU time for one sample (ms)", latency.alone.dense, latency.alone.compressed))
            name = f"CPU time for each of a batch of {latency.batch} (ms)"
            measures.append(Measure(name, latency.in_batch.dense, latency.in_batch.compressed))
        return measures

    def warnings(self) -> list[str]:
        warnings = list(self.provenance.source.notes)
        warnings += dict.fromkeys(warning for text in self.texts.values() for warning in text.warnings)
        if self.provenance.distillation:
            warnings += self.provenance.distillation.warnings
        return warnings + ignore_warnings(self.provenance.recipe) + self.export_notes

    def towers(self) -> list[str]:
        """Describe each part of the model that text does not pass through."""
        return [f"{name}, with {count:,} weights" for name, count in self.provenance.towers.items()]


def recipe_settings(provenance: Provenance) -> list[Setting]:
    """List the settings that made a model, under the names that a user gives them."""
    source = provenance.source
    recipe = provenance.recipe
    settings: dict[str, object] = {"model": source.name, "revision": source.revision or "a local folder"}
    if source.base:
        settings["base_model"] = source.base
    if recipe.goal:
        settings["goal"] = str(recipe.goal)
    if windows := recipe.calibration:
        settings["calibration"] = windows.text.address or windows.text.name or "self"
        if windows.joined:
            settings["calibration"] = f"self+{windows.joined.address or windows.joined.name}"
        settings["calibration_samples"] = windows.count
        settings["sequence_length"] = windows.length
        if windows.column:
            settings["text_column"] = windows.column
    if recipe.distill:
        settings["distill_tokens"] = recipe.distill.tokens
        settings["distill_rate"] = recipe.distill.rate
        settings["distill_devices"] = recipe.distill.devices
    if provenance.distillation:
        settings["distill_text"] = provenance.distillation.text.name
    for name in sorted(recipe.model_fields_set - {"calibration", "distill", "goal"}):
        settings[name] = getattr(recipe, name)
    if recipe.goal and recipe.goal.free_pattern:
        settings["keep_dense"] = "auto"
    if recipe.goal and recipe.goal.free_bits:
        settings["bits"] = "auto"
    settings["tensorbit"] = provenance.tensorbit
    return [Setting(name, value if isinstance(value, str) else json.dumps(value)) for name, value in settings.items()]
