"""Which texts a run reads, and how many windows it takes from each."""

import math
from typing import NamedTuple

from tensorbit.compress.distill.schedule import samples_needed
from tensorbit.errors import TensorbitError
from tensorbit.models.tasks import LANGUAGE
from tensorbit.pipeline.inputs import Inputs, SourceModel
from tensorbit.provenance import TextIdentity, WindowSettings
from tensorbit.recipe import SELF, Recipe, without_default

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
LONG_SAMPLED = (QUESTIONS, DISTILLATION)  # for these roles, the model writes most of the default text itself
CHATS_VERSION = 1  # raise it when a model would be asked for other chats
BROAD_VERSION = 1  # likewise, for the passages that come with Tensorbit
QUESTION_SHARE = 0.4  # windows of questions, for each one of calibration
MOST_QUESTION_WINDOWS = 28
HELD_OUT = 8  # of a text that is joined to the default one, calibration leaves one window in this many to evaluation
HELD_OUT_VERSION = 2  # in version 1, held-out windows could overlap the calibration's


class TextRequest(WindowSettings):
    """The settings of a windows job."""

    role: str
    avoid: int  # it leaves out the windows that a choice of this many takes from the same text
    reused: bool = False  # calibration has it too, in a way that the job of a model that writes no text cannot see
    split: bool = False  # calibration and evaluation divide the windows of the joined text between them

    @property
    def own_text(self) -> TextIdentity:
        """The user's, if it has one."""
        return self.joined or self.text


class Text(NamedTuple):
    request: TextRequest
    user_files: dict[str, str]  # the sha256 of each, by its path


def question_windows(calibration_windows: int) -> int:
    return min(math.ceil(QUESTION_SHARE * calibration_windows), MOST_QUESTION_WINDOWS)


def joined_role(role: str) -> str:
    """The key of the user's text that is joined to a role's default text."""
    return f"joined {role}"


class _Texts:
    """Collects the texts of a run, by role."""

    def __init__(self, recipe: Recipe, inputs: Inputs, model: SourceModel) -> None:
        self.recipe = recipe
        self.inputs = inputs
        self.model = model
        self.by_role: dict[str, Text] = {}

    def identity(self, role: str, name: str) -> TextIdentity:
        """Of the user's own text, where a name has one."""
        return self.inputs.text(SETTING_OF_ROLE[role], without_default(name), 1)[0]

    def add(self, role: str, name: str, count: int, avoid: int = 0) -> None:
        own_name = without_default(name)
        if own_name == name:
            self.by_role[role] = self._text(role, name, count, avoid)
        elif role == CALIBRATION:
            with_held_out = math.ceil(count * HELD_OUT / (HELD_OUT - 1))
            self.join(role, count, self._text(role, own_name, with_held_out), split=True)
        else:
            self.join(role, count, self._text(role, own_name, count, avoid), split=False)

    def join(self, role: str, count: int, own: Text, split: bool) -> None:
        if own.request.text.kind != "text":
            raise TensorbitError(f"{SETTING_OF_ROLE[role]}: only a text of your own can be joined to `self`.")
        request = self._text(role, SELF, count).request
        self.by_role[role] = Text(request.replace(joined=own.request.text, split=split), {})
        self.by_role[joined_role(role)] = own

    def _text(self, role: str, name: str, count: int, avoid: int = 0) -> Text:
        identity, user_files = self.inputs.text(SETTING_OF_ROLE[role], name, count, avoid)
        if identity.kind == SELF and self.model.chat:
            identity = identity.replace(chats=CHATS_VERSION)
        if identity.kind == SELF and role != QUESTIONS:
            identity = identity.replace(broad=BROAD_VERSION)
        request = TextRequest(role=role, text=identity, count=count, length=self.recipe.sequence_length, avoid=avoid)
        if identity.kind == SELF:
            request = request.replace(seed=self.recipe.seed)
        else:
            request = request.replace(column=self.recipe.text_column)
        if avoid and identity.kind == "text":
            request = request.replace(version=HELD_OUT_VERSION)
        return Text(request, user_files)


def choose_texts(recipes: list[Recipe], inputs: Inputs, model: SourceModel, makes_peers: bool) -> dict[str, Text]:
    """By role. The recipes of a sweep agree on their texts. A peer that the run makes is calibrated too."""
    recipe = recipes[0]
    chosen = _Texts(recipe, inputs, model)
    texts = chosen.by_role
    if makes_peers or any(one.needs_calibration for one in recipes):
        count = max(one.samples(CALIBRATION, model.task) for one in recipes)
        chosen.add(CALIBRATION, recipe.calibration, count)
        if texts[CALIBRATION].request.text.chats and any(one.prunes_with_data for one in recipes):
            chosen.add(QUESTIONS, SELF, question_windows(count))
    if recipe.distill_tokens:
        count = samples_needed(recipe.distill_tokens, recipe.sequence_length, model.task)
        chosen.add(DISTILLATION, recipe.distill_text or recipe.calibration, count)
    _add_evaluation(chosen)
    return texts


def _add_evaluation(chosen: _Texts) -> None:
    """It keeps clear of the windows that calibration takes from the same text."""
    recipe = chosen.recipe
    texts = chosen.by_role
    writes_text = chosen.model.task == LANGUAGE
    count = recipe.samples(EVALUATION, chosen.model.task)
    name = recipe.evaluation
    if name == SELF and not writes_text:
        name = recipe.calibration  # the model samples nothing, so some samples are held out
    joined = texts.get(joined_role(CALIBRATION))
    is_shared = CALIBRATION in texts and chosen.identity(CALIBRATION, recipe.calibration).has_content_of(
        chosen.identity(EVALUATION, name)
    )
    joins_the_same_text = is_shared and without_default(name) != name
    if joined and (name.lower() == SELF or joins_the_same_text):
        chosen.join(EVALUATION, count, joined, split=True)
        return
    avoid = (joined or texts[CALIBRATION]).request.count if is_shared else 0
    chosen.add(EVALUATION, name, count, avoid)
    if is_shared and not writes_text and _is_reused(texts, named=recipe.evaluation != SELF):
        request, user_files = texts[EVALUATION]
        texts[EVALUATION] = Text(request.replace(reused=True), user_files)


def _is_reused(texts: dict[str, Text], named: bool) -> bool:
    """Return whether evaluation takes some of calibration's images, or the user `named` one text for both."""
    evaluation = texts[EVALUATION]
    shares_files = not evaluation.user_files.keys().isdisjoint(texts[CALIBRATION].user_files)
    if evaluation.request.text.kind == "images" and shares_files:
        return True
    return named and DISTILLATION not in texts  # a distilled model's folder is named after this request
