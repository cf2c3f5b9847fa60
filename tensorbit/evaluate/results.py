"""The records that the stages after `merge` write. They also read the files of earlier releases."""

from dataclasses import dataclass
from typing import NamedTuple

from tensorbit.number_formats import SOURCE_BITS
from tensorbit.planning.forecast import Forecast
from tensorbit.records import Record
from tensorbit.schemas import Schema


class Paired(Record):
    """One measure, of both models."""

    dense: float
    compressed: float
    error: float = 0.0  # the standard error of their difference


class Retrieval(Record):
    queries: int
    candidates: int  # passages, for each
    recall_at_1: Paired  # the share of the queries that have a right passage first
    recall_at_10: Paired | None = None
    mrr: Paired  # the mean of one over the first right passage's rank

    def measures(self) -> dict[str, Paired]:
        named = {"recall at 1": self.recall_at_1, "recall at 10": self.recall_at_10, "MRR": self.mrr}
        return {name: measure for name, measure in named.items() if measure}


class Latency(Record):
    """Milliseconds for each sample on the CPU. The dense model is in plain transformers."""

    alone: Paired
    in_batch: Paired
    batch: int  # samples
    threads: int


class Stretch(NamedTuple):
    """Some neighbouring tokens of the held-out text."""

    kind: str  # empty for a text of the user's
    tokens: int
    kl_divergence: float


class Quality(Record):
    """quality.json compares the compressed model with the dense one, on held-out samples."""

    kl_divergence: float
    top1_agreement: float
    kl_error: float | None = None  # the standard error of the KL divergence
    judged_by: str | None = None  # as `shipped.judge_name` explains
    # Of a language model:
    kl_by_kind: dict[str, float] = {}  # of the default text, whose windows are of several kinds
    stretches: list[Stretch] = []  # of which the whole text consists
    dense_perplexity: float | None = None
    pruned_perplexity: float | None = None
    dense_tokens_per_second: float | None = None
    tokens_per_second: float | None = None
    threads: int | None = None  # with which both were timed
    # Of a classifier, if the samples have labels:
    dense_accuracy: float | None = None
    pruned_accuracy: float | None = None
    # Of a token classifier: the agreement on tokens that either model puts outside the commonest label.
    marked_agreement: float | None = None
    # Of a reranker:
    rank_correlation: float | None = None
    # Of an embedding model:
    cosine: float | None = None
    neighbour_overlap: float | None = None
    # Of either, if the samples are pairs of a query and its passage:
    retrieval: Retrieval | None = None
    latency: Latency | None = None  # of any model that writes no text
    # Of a model that writes no text, by the measure's field. That of pruned_accuracy is of the fall in accuracy.
    standard_errors: dict[str, float] = {}

    @property
    def is_language_model(self) -> bool:
        return self.dense_perplexity is not None

    @property
    def is_embedding_model(self) -> bool:
        return self.cosine is not None


class Answer(Record):
    """A probe, and what a model said to it."""

    prompt: str
    answers: list[str]  # any one is right; an instruction has none
    json_schema: Schema | None = None  # which it had to keep unaided
    text: str
    ended: bool  # False if the limit of tokens cut it off


class Answers(Record):
    """answers.json holds an answer to each probe, or the reason why the probes were skipped."""

    answers: list[Answer] = []
    chat: bool = False  # whether the probes went through a chat template
    skipped: str = ""


class ExportResult(Record):
    """export.json"""

    file_bytes: int  # of the file that holds the weights
    notes: list[str]  # on what the format could not keep


class PeerResult(Record):
    """peer.json"""

    name: str
    file_bytes: int


class SmokeResult(Record):
    """smoke.json holds what the runtime gave for one prompt, and how far it was from transformers."""

    prompt: str
    chat: bool = False
    text: str
    logit_error: float  # as a share of the logits' range
    reference: str = "transformers"  # or "streamed", for a model that is too large for it


@dataclass(frozen=True)
class Gate:
    name: str  # of its setting
    limit: float
    measured: float | None
    passed: bool


class Contender(Record):
    """A file in a comparison: a run's own, or a peer."""

    name: str
    is_ours: bool
    file_bytes: int
    bits_per_weight: float  # of the whole file
    kl_divergence: float
    kl_error: float | None
    stretches: list[Stretch]
    kept: float | None
    verdict: str
    judged_on: str  # a digest of the held-out samples and the probes


class SweepMember(Record):
    """Its folders, from that of the source model's results."""

    model: str
    report: str


class Sweep(Record):
    """sweep.json"""

    members: list[SweepMember]


class Headline(Record):
    """headline.json sums up one recipe. It is a row of a sweep's table."""

    recipe: str = ""  # the goal, or the settings that differ from the defaults, as a user would type them
    sparsity: str
    bits: int = SOURCE_BITS  # for a goal, the width of most weights
    keep_dense: float = 0.0
    strategy: str
    size_ratio: float  # of the file that ships, to the source's weights
    file_bytes: int = 0  # of that file; 0 in the files of earlier releases
    perplexity: float | None = None
    dense_perplexity: float | None = None
    kl_divergence: float
    top1_agreement: float
    tokens_per_second: float | None = None
    kept: float | None = None  # the share of the dense model's right answers
    verdict: str | None = None
    border: str | None = None  # the verdict that another seed could give
    decided_by: str = ""  # the measure that weighed most, with its value
    gated: bool = False  # whether the user set a gate
    passes: bool = False
    gates: list[Gate] = []
    missed: list[str] = []  # a sentence for each gate that it misses
    forecasts: list[Forecast] = []  # goals that would do better
    contenders: list[Contender] = []  # this model, and then its peers
    model_folder: str = ""  # under the results
