"""Which texts a run reads, and how many windows it takes from each."""

import math
from typing import NamedTuple

from tensorbit.compress.distill.schedule import samples_needed
from tensorbit.models.tasks import LANGUAGE
from tensorbit.pipeline.inputs import Inputs, SourceModel
from tensorbit.provenance import WindowSettings
from tensorbit.recipe import SELF, Recipe

CALIBRATION = "calibration"
DISTILLATION = "distillation"
EVALUATION = "evaluation"
QUESTIONS = "questions"  # which join the default calibration text where a chat model is pruned
SETTING_OF_ROLE = {
    CALIBRATION: "calibration",
    QUESTIONS: "calibration",
    DISTILLATION: "distill_text",
    EVALUATION: "evaluation",
}
LONG_SAMPLED = (QUESTIONS, DISTILLATION)  # the roles of whose default text the model must write most
CHATS_VERSION = 1  # raise it when the chats that a model samples would change
BROAD_VERSION = 1  # likewise, for the passages that come with Tensorbit
QUESTION_SHARE = 0.4  # windows of questions, for each one of calibration
HELD_OUT_VERSION = 2  # in version 1, held-out windows could overlap the calibration's


class TextRequest(WindowSettings):
    """The settings of a windows job."""

    role: str
    avoid: int  # it leaves out the windows that a choice of this many takes from the same text
    reused: bool = False  # calibration has it too, in a way that the job of a model that writes no text cannot see


class Text(NamedTuple):
    request: TextRequest
    user_files: dict[str, str]  # the sha256 of each, by its path


def choose_texts(recipes: list[Recipe], inputs: Inputs, model: SourceModel, makes_peers: bool) -> dict[str, Text]:
    """By role. The recipes of a sweep agree on their texts. A peer that the run makes is calibrated too."""
    recipe = recipes[0]

    def text(role: str, name: str, count: int, avoid: int = 0) -> Text:
        identity, user_files = inputs.text(SETTING_OF_ROLE[role], name, count, avoid)
        if identity.kind == SELF and model.chat:
            identity = identity.replace(chats=CHATS_VERSION)
        if identity.kind == SELF and role != QUESTIONS:
            identity = identity.replace(broad=BROAD_VERSION)
        request = TextRequest(role=role, text=identity, count=count, length=recipe.sequence_length, avoid=avoid)
        if identity.kind == SELF:
            request = request.replace(seed=recipe.seed)
        else:
            request = request.replace(column=recipe.text_column)
        if avoid and identity.kind == "text":
            request = request.replace(version=HELD_OUT_VERSION)
        return Text(request, user_files)

    evaluation = recipe.evaluation
    if evaluation == SELF and model.task != LANGUAGE:
        evaluation = recipe.calibration  # the model samples nothing, so some samples are held out

    texts = {}
    shared_windows = 0
    if makes_peers or any(one.needs_calibration for one in recipes):
        count = max(one.samples(CALIBRATION, model.task) for one in recipes)
        texts[CALIBRATION] = text(CALIBRATION, recipe.calibration, count)
        if texts[CALIBRATION].request.text.chats and any(one.prunes_with_data for one in recipes):
            texts[QUESTIONS] = text(QUESTIONS, SELF, math.ceil(QUESTION_SHARE * count))
        calibration_text, _ = inputs.text(CALIBRATION, recipe.calibration, 1)
        evaluation_text, _ = inputs.text(EVALUATION, evaluation, 1)
        if calibration_text.has_content_of(evaluation_text):
            shared_windows = count
    if recipe.distill_tokens:
        count = samples_needed(recipe.distill_tokens, recipe.sequence_length, model.task)
        texts[DISTILLATION] = text(DISTILLATION, recipe.distill_text or recipe.calibration, count)
    texts[EVALUATION] = text(EVALUATION, evaluation, recipe.samples(EVALUATION, model.task), shared_windows)
    if shared_windows and model.task != LANGUAGE and _is_reused(texts, named=recipe.evaluation != SELF):
        request, user_files = texts[EVALUATION]
        texts[EVALUATION] = Text(request.replace(reused=True), user_files)
    return texts


def _is_reused(texts: dict[str, Text], named: bool) -> bool:
    """Return whether evaluation takes some of calibration's images, or the user `named` one text for both."""
    evaluation = texts[EVALUATION]
    shares_files = not evaluation.user_files.keys().isdisjoint(texts[CALIBRATION].user_files)
    if evaluation.request.text.kind == "images" and shares_files:
        return True
    return named and DISTILLATION not in texts  # a distilled model's folder is named after this request
