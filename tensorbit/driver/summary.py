"""What a run prints when it has ended: each recipe's summary, its files, and the command that runs it."""

import itertools
import shlex
import sys

from tensorbit.models import tasks
from tensorbit.pipeline import steps
from tensorbit.pipeline.graph import Outcome
from tensorbit.pipeline.inputs import SourceModel
from tensorbit.pipeline.making import export_folder
from tensorbit.pipeline.session import Session
from tensorbit.progress import tolerate_any_locale
from tensorbit.report.summary import ADVICE_LABEL, COMPARED_LABEL, summary_line
from tensorbit.storage import Bucket
from tensorbit.targets import TARGETS, Target

REQUIRED_INPUTS = {  # of tb-run, for the tasks that its default prompt does not serve
    tasks.SCORES: "--prompt 'A question?' --passage 'A text that may answer it.'",
    tasks.IMAGES: "--image PICTURE",
}


def print_summary(session: Session) -> None:
    tolerate_any_locale()
    for outcome, name in zip(session.graph.outcomes, steps.sweep_names(session.recipes), strict=True):
        _print_outcome(session, outcome, name)
    comparison = session.graph.comparison
    if comparison and comparison in session.finished:
        folder = f"{session.results.address}/{comparison}"
        print()
        print(summary_line("comparison", f"{folder}/comparison.tsv, and comparison.html beside it"))
        print(_read_summary(session, comparison))
        if not isinstance(session.results, Bucket):
            print(summary_line("publish", f"tensorbit push {shlex.quote(folder)} OWNER/NAME"))
    sys.stdout.flush()


def _read_summary(session: Session, folder: str) -> str:
    return session.results.fetch(f"{folder}/summary.txt").read_text("utf-8")


def _print_outcome(session: Session, outcome: Outcome, sweep_name: str) -> None:
    address = session.results.address
    model = outcome.model if outcome.model in session.finished else outcome.one_shot
    if model not in session.finished:
        return
    print()
    if sweep_name:
        print(summary_line("recipe", sweep_name))
    if outcome.report in session.finished:
        lines = _read_summary(session, outcome.report).split("\n")
        if sweep_name:  # whose own summary compares, and gives the advice
            lines = list(itertools.takewhile(lambda line: not line.startswith((COMPARED_LABEL, ADVICE_LABEL)), lines))
        print("\n".join(lines))
        print(summary_line("report", f"{address}/{outcome.report}/report.html"))
    print(summary_line("model", f"{address}/{model}/model.tbm"))
    if model != outcome.one_shot:
        print(summary_line("one-shot", f"{address}/{model}/one-shot.tbm"))
    _print_command(session, model)


def _print_command(session: Session, model_folder: str) -> None:
    """For results in a bucket, it names the copy on this machine."""
    target = TARGETS[session.recipe.target]
    if target.is_export:
        if export_folder(model_folder) not in session.finished:
            return
        print(summary_line("export", f"{session.results.address}/{model_folder}/{target.outputs[0]}"))
    file = session.results.root / model_folder / target.weights_file
    if file.exists():
        command = _command_for(session.graph.model, target)
        print(summary_line("run it", command.format(file=shlex.quote(str(file)), folder=shlex.quote(str(file.parent)))))


def _command_for(model: SourceModel, target: Target) -> str:
    """An embedder or a reranker may keep the chat template of the model that it was made from, but cannot chat."""
    if model.task == tasks.LANGUAGE and model.chat and target.chat_command:
        return target.chat_command
    if model.task in REQUIRED_INPUTS and not target.is_export:
        return f"{target.command} {REQUIRED_INPUTS[model.task]}"
    return target.command
