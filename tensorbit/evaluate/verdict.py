"""Whether a compressed model still works, the evidence, and what would help. docs/verdict.md gives the reasons."""

import textwrap
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from tensorbit.evaluate.tally import Pair, count, pair_up
from tensorbit.pattern import parse_sparsity

VERDICTS = CLOSE, DEGRADED, DAMAGED = "close", "degraded", "damaged"
MEANINGS = {
    CLOSE: "it behaves much as the dense model does",
    DEGRADED: "it still works, but is clearly worse than the dense model",
    DAMAGED: "it is not fit to ship",
}
# Past the first limit a model is degraded, and past the second it is damaged.
KL_LIMITS = 0.25, 1.5
LOST_LIMITS = 0.2, 0.75  # the share of the dense model's right answers
UNENDED_LIMITS = 0.25, 0.65  # the share of its ended turns
LOOP_LIMITS = 0.15, 0.5  # more loops than it has, as a share of the instructions
# Of models that write no text: each measure's name, and the limits on how far it falls short of 1.
AGREEMENTS = {
    "cosine": ("Cosine to the dense embeddings", (0.03, 0.2)),
    "neighbour_overlap": ("Overlap of the 10 nearest neighbours", (0.2, 0.5)),
    "rank_correlation": ("Rank correlation of the scores", (0.03, 0.25)),
    "marked_agreement": ("Agreement on tokens outside the commonest label", (0.1, 0.4)),
}
LABEL_LIMITS = 0.04, 0.2  # the share of labels that change
ACCURACY_LIMITS = 0.02, 0.15  # its fall
ENOUGH = 10  # a share of fewer says little
EXAMPLES = 2
WIDER = (2, 4), (6, 8), (7, 8)


class Sign(NamedTuple):
    verdict: str
    text: str


def _sign(value: float, limits: tuple[float, float], text: str) -> Sign:
    return Sign(VERDICTS[sum(not value <= limit for limit in limits)], text)


@dataclass(frozen=True)
class Assessment:
    quality: dict[str, Any]  # on held-out samples
    dense: dict[str, Any]  # answers to the probes
    compressed: dict[str, Any]
    recipe: dict[str, Any]  # empty if it is unknown
    max_kl: float | None = None
    min_kept: float | None = None

    @cached_property
    def pairs(self) -> list[Pair]:
        return pair_up(self.dense, self.compressed)

    @cached_property
    def counts(self) -> dict[str, Any]:
        return count(self.pairs)

    @property
    def skipped(self) -> str:
        return str((self.compressed | self.dense).get("skipped", ""))

    def signs(self) -> list[Sign]:
        kl, counts = self.quality["kl_divergence"], self.counts
        dense, ours, instructions = counts["dense"], counts["compressed"], counts["instructions"]
        signs = []
        if dense["right"] >= ENOUGH:
            text = f"keeps {counts['kept']:.0%} of the dense model's right answers"
            signs.append(_sign((dense["right"] - counts["kept_count"]) / dense["right"], LOST_LIMITS, text))
        if self.dense.get("chat") and dense["ended"] >= ENOUGH:  # a base model has no turns
            text = f"ends {ours['ended']} turns where the dense model ends {dense['ended']}"
            signs.append(_sign(1 - ours["ended"] / dense["ended"], UNENDED_LIMITS, text))
        if instructions >= ENOUGH:
            text = f"loops on {ours['loops']} of {instructions} instructions, and the dense model on {dense['loops']}"
            signs.append(_sign((ours["loops"] - dense["loops"]) / instructions, LOOP_LIMITS, text))
        return [*signs, *self._agreements(), _sign(kl, KL_LIMITS, f"has a KL divergence of {kl:.3f}")]

    def _agreements(self) -> Iterator[Sign]:
        quality = self.quality
        for key, (name, limits) in AGREEMENTS.items():
            if key in quality:
                yield _sign(1 - quality[key], limits, f"has {quality[key]:.3f} for {name[0].lower()}{name[1:]}")
        if not quality.keys() & {"dense_perplexity", "cosine"}:
            same = quality["top1_agreement"]
            yield _sign(1 - same, LABEL_LIMITS, f"gives the dense model's label {same:.1%} of the time")
        if "dense_accuracy" in quality:
            dense, ours = quality["dense_accuracy"], quality["pruned_accuracy"]
            yield _sign(
                dense - ours, ACCURACY_LIMITS, f"has an accuracy of {ours:.1%}, and the dense model {dense:.1%}"
            )

    @property
    def verdict(self) -> str:
        return max((sign.verdict for sign in self.signs()), key=VERDICTS.index)

    @property
    def reason(self) -> str:
        """The signs that decide the verdict."""
        deciding = [sign.text for sign in self.signs() if sign.verdict == self.verdict]
        return f"it {'; '.join(deciding[:1] if self.verdict == CLOSE else deciding)}"

    def missed(self) -> list[str]:
        """The gates that it misses. One that could not be measured is missed."""
        kl, kept, found = self.quality["kl_divergence"], self.counts["kept"], []
        if self.max_kl is not None and not kl <= self.max_kl:
            found.append(f"max_kl is {self.max_kl:g}, and the KL divergence is {kl:.3g}")
        if self.min_kept and kept is None:
            cause = self.skipped or "the dense model answers no question rightly"
            found.append(f"min_kept is {self.min_kept:g}, and could not be measured: {cause}")
        elif self.min_kept and kept < self.min_kept:
            found.append(f"min_kept is {self.min_kept:g}, and the share kept is {kept:.3f}")
        return found

    @property
    def passes(self) -> bool:
        gated = self.max_kl is not None or self.min_kept is not None
        return not self.missed() if gated else self.verdict != DAMAGED

    def advice(self) -> list[str]:
        """Settings, with the likeliest to help first."""
        return [] if self.verdict == CLOSE and not self.missed() else list(self._changes())[:3]

    def _changes(self) -> Iterator[str]:
        recipe, text = self.recipe, self.recipe.get("calibration", {})
        pattern, bits = parse_sparsity(recipe.get("sparsity", "2:4")), recipe.get("bits", 16)
        if recipe.get("method") == "magnitude":
            yield "method=ehap"
        if self.dense.get("chat") and text and not text["text"].get("chats"):
            yield "calibration=self"
        if recipe.get("table_bits") == 4:
            yield "table_bits=8"
        if "dense_perplexity" not in self.quality and "distill" not in recipe:
            yield "distill_tokens=256k"
        if pattern:
            yield "sparsity=none bits=4"
            yield from [f"sparsity={n}:{m}" for n, m in WIDER if n / m > pattern.n / pattern.m][:1]
            yield from [f"keep_dense={share}" for share in (0.25, 0.5) if share > recipe.get("keep_dense", 0)][:1]
        if bits == 4:
            yield "bits=8"
        if recipe.get("strategy") != "BlockOBS":
            yield "strategy=BlockOBS"
        if text:
            yield f"calibration_samples={4 * text['count']}"

    def summary(self) -> list[str]:
        """For a terminal."""
        quality, counts = self.quality, self.counts
        measured = f"KL {quality['kl_divergence']:.3f}, top-1 agreement {quality['top1_agreement']:.1%}"
        if "dense_perplexity" in quality:
            pruned, dense = quality["pruned_perplexity"], quality["dense_perplexity"]
            measured = f"perplexity {pruned:.2f} (dense {dense:.2f}), {measured}"
        for key in (key for key in (*AGREEMENTS, "pruned_accuracy", "dense_accuracy") if key in quality):
            measured += f", {key.replace('_', ' ')} {quality[key]:.3f}"
        rows = [("verdict", f"{self.verdict}: {self.reason}"), ("quality", measured)]
        both = {key: f"{counts['compressed'][key]} (dense {counts['dense'][key]})" for key in counts["dense"]}
        if self.skipped and "dense_perplexity" in quality:
            rows.append(("probes", f"skipped: {self.skipped}"))
        if counts["questions"]:
            rows.append(("answers", f"right {both['right']} of {counts['questions']}, kept {counts['kept_count']}"))
        if counts["instructions"]:
            rows.append(("turns", f"ended {both['ended']} and loops {both['loops']} of {counts['instructions']}"))
        for pair in [pair for pair in self.pairs if pair.change == "lost"][:EXAMPLES]:
            shown = ("lost", pair.prompt), ("  dense", pair.dense.text), ("  pruned", pair.compressed.text)
            rows += [(label, textwrap.shorten(text, 100, placeholder="...")) for label, text in shown]
        rows += [("try", ", or ".join(self.advice()))] if self.advice() else []
        rows += [("gate", missed) for missed in self.missed()]
        return [f"{label:12}{text}" for label, text in rows]

    def measures(self) -> list[tuple[str, float, float]]:
        """Each with its dense and its pruned value."""
        quality, counts = self.quality, self.counts
        probed = ("Right answers", "right", "questions"), ("Turns ended", "ended", "instructions")
        rows = [
            *(
                (f"{name}, of {counts[asked]}", counts["dense"][key], counts["compressed"][key])
                for name, key, asked in (*probed, ("Loops", "loops", "instructions"))
                if counts[asked]
            ),
            ("Right answers kept (%)", 100.0, counts["kept"] and 100 * counts["kept"]),
            ("Perplexity", quality.get("dense_perplexity"), quality.get("pruned_perplexity")),
            *((name, 1.0, quality.get(key)) for key, (name, _) in AGREEMENTS.items()),
            ("Accuracy", quality.get("dense_accuracy"), quality.get("pruned_accuracy")),
            ("KL divergence (nats)", 0.0, quality["kl_divergence"]),
            ("Top-1 agreement (%)", 100.0, 100 * quality["top1_agreement"]),
        ]
        return [(name, dense, pruned) for name, dense, pruned in rows if dense is not None and pruned is not None]

    def answer_rows(self) -> list[dict[str, str]]:
        return [
            {"prompt": pair.prompt, "expected": " | ".join(pair.answers), "change": pair.change}
            | {"dense": pair.dense.text, "compressed": pair.compressed.text}
            for pair in self.pairs
        ]

    def as_json(self) -> dict[str, Any]:
        return {
            "verdict": self.verdict,
            "evidence": [sign._asdict() for sign in self.signs()],
            **self.quality,
            "probes": {"skipped": self.skipped} if self.skipped else self.counts,
            "measures": self.measures(),
            "advice": self.advice(),
            "missed_gates": self.missed(),
            "answers": self.answer_rows(),
        }
