"""What `tensorbit.run` returns. docs/python.md explains each field."""

from dataclasses import dataclass, field
from pathlib import Path

from tensorbit.evaluate.results import Contender, Gate, Headline
from tensorbit.evaluate.standing import kinds_of, mean_of, statements
from tensorbit.pipeline.graph import Outcome
from tensorbit.pipeline.making import export_folder
from tensorbit.pipeline.session import Session
from tensorbit.storage import Bucket
from tensorbit.targets import TARGETS

Location = Path | str  # a string is an address on S3


@dataclass(frozen=True)
class Score:
    """How one file did. A field is None where the run stopped before it was measured."""

    name: str
    file_bytes: int | None = None
    bits_per_weight: float | None = None
    kl_divergence: float | None = None
    kl_error: float | None = None
    kl_by_kind: dict[str, float] = field(default_factory=dict)
    kept: float | None = None
    verdict: str | None = None


@dataclass(frozen=True)
class Result(Score):
    """Of one recipe."""

    path: Location | None = None  # of the file that the target runs
    model: Location | None = None  # model.tbm
    report: Location | None = None
    gates: list[Gate] = field(default_factory=list)
    missed_gates: list[str] = field(default_factory=list)
    passed: bool = True  # unless it misses a gate
    peers: list[Score] = field(default_factory=list)
    standing: list[str] = field(default_factory=list)  # against those, in sentences


@dataclass(frozen=True)
class Estimate:
    """What a dry run expects on this machine."""

    steps: list[str]
    file_bytes: list[int]  # of each recipe's file
    seconds: float
    memory_bytes: int
    disk_bytes: int


def location(session: Session, name: str) -> Location:
    results = session.results
    return f"{results.address}/{name}" if isinstance(results, Bucket) else results.root / name


def result_of(session: Session, outcome: Outcome, name: str) -> Result:
    target = TARGETS[session.recipe.target]
    finished = session.finished
    has_model = outcome.model in finished
    has_file = export_folder(outcome.model) in finished if target.is_export else has_model
    path = location(session, f"{outcome.model}/{target.weights_file}") if has_file else None
    model = location(session, f"{outcome.model}/model.tbm") if has_model else None
    if outcome.report not in finished:
        stamp = session.results.stamp(f"{outcome.model}/{target.weights_file}") if has_file else None
        return Result(name, stamp.size if stamp else None, path=path, model=model)
    headline = Headline.read(session.results.fetch(f"{outcome.report}/headline.json"))
    own, *peers = headline.contenders
    is_gated = outcome.report in session.wanted  # a run that is told to stop earlier judges nothing
    return Result(
        **vars(_score(own)),
        path=path,
        model=model,
        report=location(session, f"{outcome.report}/report.html"),
        gates=headline.gates if is_gated else [],
        missed_gates=headline.missed if is_gated else [],
        passed=not (is_gated and headline.missed),
        peers=[_score(peer) for peer in peers],
        standing=[f"{one.ours} against {one.peer}: {one.text}" for one in statements(headline.contenders)],
    )


def _score(contender: Contender) -> Score:
    return Score(
        name=contender.name,
        file_bytes=contender.file_bytes,
        bits_per_weight=contender.bits_per_weight,
        kl_divergence=contender.kl_divergence,
        kl_error=contender.kl_error,
        kl_by_kind={kind: mean_of(contender.stretches, kind).mean for kind in kinds_of(contender)},
        kept=contender.kept,
        verdict=contender.verdict,
    )
