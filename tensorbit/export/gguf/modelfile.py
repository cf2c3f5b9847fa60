"""Write Ollama's Modelfile. Ollama takes a Go template, which we make from what the model's own template writes."""

import json

from tensorbit.errors import TensorbitError
from tensorbit.export.gguf.tokenizer import adds_start_token
from tensorbit.export.inherited import recommended_sampling
from tensorbit.models.vocabulary import PLACEHOLDER, Vocabulary, placeholder_messages

CONVERSATION = ("user", "assistant", "user")


def modelfile(vocabulary: Vocabulary, gguf_name: str) -> str:
    if not gguf_name.isprintable() or '"' in gguf_name:
        raise TensorbitError(f"A Modelfile cannot name {gguf_name!r}. Choose a name without quotes or line breaks.")
    lines = [f"FROM ./{gguf_name}"]
    if template := _go_template(vocabulary):
        lines.append(f'TEMPLATE """{template}"""')
        lines += [f'PARAMETER stop "{text}"' for text in _stops(vocabulary)]
    lines += [f"PARAMETER {name} {value}" for name, value in recommended_sampling(vocabulary.store).items()]
    return "\n".join(lines) + "\n"


def hub_files(vocabulary: Vocabulary) -> dict[str, bytes]:
    """What stands for a Modelfile in a repository, for `ollama run hf.co/OWNER/NAME`."""
    parameters: dict[str, object] = dict(recommended_sampling(vocabulary.store))
    files = {}
    if template := _go_template(vocabulary):
        files["template"] = template.encode()
        parameters["stop"] = _stops(vocabulary)
    if parameters:
        files["params"] = json.dumps(parameters, indent=2).encode()
    return files


def _stops(vocabulary: Vocabulary) -> list[str]:
    texts = map(vocabulary.piece, sorted(vocabulary.turn_ends))
    return [text for text in texts if text.isprintable() and '"' not in text]  # which a Modelfile cannot escape


def _go_template(vocabulary: Vocabulary) -> str | None:
    """It covers a system message and turns of text. None for a model that cannot chat."""
    plain = _text_around(vocabulary, CONVERSATION)
    if plain is None:
        return None
    opening, before_answer, after_answer, before_last_answer = plain
    with_system = _text_around(vocabulary, ("system", *CONVERSATION))
    if with_system and with_system[2:] == plain[1:]:
        before_system, after_system = with_system[:2]
    else:  # the template has no place of its own for one, so it opens the first request
        before_system, after_system = opening, "\n\n"
    return "".join(
        [
            "{{ if .System }}" + _text(before_system) + "{{ .System }}" + _text(after_system),
            "{{ else }}" + _text(opening) + "{{ end }}",
            "{{ range $i, $_ := .Messages }}{{ $last := eq (len (slice $.Messages $i)) 1 }}",
            '{{ if eq .Role "user" }}{{ .Content }}',
            "{{ if $last }}" + _text(before_last_answer) + "{{ else }}" + _text(before_answer) + "{{ end }}",
            '{{ else if eq .Role "assistant" }}{{ .Content }}',
            "{{ if not $last }}" + _text(after_answer) + "{{ end }}",
            "{{ end }}{{ end }}",
        ]
    )


def _text_around(vocabulary: Vocabulary, roles: tuple[str, ...]) -> list[str] | None:
    """What the model's template writes before, between and after the messages."""
    try:
        text = vocabulary.chat(placeholder_messages(*roles))
    except TensorbitError:
        return None
    if adds_start_token(vocabulary):  # Ollama then adds it too
        text = text.removeprefix(vocabulary.piece(vocabulary.start))
    pieces = text.split(PLACEHOLDER)
    return pieces if len(pieces) == len(roles) + 1 else None


def _text(text: str) -> str:
    """As a string constant, so that neither Go nor the Modelfile acts on anything in it."""
    parts = [json.dumps(part, ensure_ascii=False)[1:-1] for part in text.split('"')]
    return '{{ "' + "\\u0022".join(parts) + '" }}'
