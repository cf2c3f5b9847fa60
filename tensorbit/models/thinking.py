"""The tags between which a reasoning model thinks before it answers."""

from contextlib import suppress
from typing import NamedTuple

from tensorbit.errors import TensorbitError
from tensorbit.models.vocabulary import Vocabulary


class ThinkingTags(NamedTuple):
    opening: str
    closing: str

    def is_open_after(self, prompt: str) -> bool:
        """Some templates begin the thought themselves."""
        return prompt.rstrip().endswith(self.opening)


THINK = ThinkingTags("<think>", "</think>")  # Qwen3, DeepSeek-R1 and most others
MAGISTRAL = ThinkingTags("[THINK]", "[/THINK]")
HARMONY = ThinkingTags("<|channel|>analysis<|message|>", "<|end|><|start|>assistant<|channel|>final<|message|>")


def thinking_tags(vocabulary: Vocabulary) -> ThinkingTags | None:
    """Return the tags that the model's template writes, or that its tokenizer has as tokens."""
    template = ""
    with suppress(TensorbitError):
        template = vocabulary.template_source()
    for tags in (THINK, MAGISTRAL, HARMONY):
        if any(tag in template or tag in vocabulary.added for tag in tags):
            return tags
    return None
