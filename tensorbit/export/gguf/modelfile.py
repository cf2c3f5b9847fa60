"""Write Ollama's Modelfile: the file, its template, its stops and its recommended sampling."""

import json

from tensorbit.errors import TensorbitError
from tensorbit.export.gguf.go_template import GoTemplate
from tensorbit.export.inherited import recommended_sampling
from tensorbit.models.vocabulary import Vocabulary

MODELFILE = "Modelfile"


def modelfile(vocabulary: Vocabulary, gguf_name: str) -> str:
    if not gguf_name.isprintable() or '"' in gguf_name:
        raise TensorbitError(f"A Modelfile cannot name {gguf_name!r}. Choose a name without quotes or line breaks.")
    lines = [f"FROM ./{gguf_name}"]
    if template := GoTemplate(vocabulary).text():
        lines.append(f'TEMPLATE """{template}"""')
        lines += [f'PARAMETER stop "{text}"' for text in _stops(vocabulary)]
    lines += [f"PARAMETER {name} {value}" for name, value in recommended_sampling(vocabulary.store).items()]
    return "\n".join(lines) + "\n"


def hub_files(vocabulary: Vocabulary) -> dict[str, bytes]:
    """What stands for a Modelfile in a repository, for `ollama run hf.co/OWNER/NAME`."""
    parameters: dict[str, object] = dict(recommended_sampling(vocabulary.store))
    files = {}
    if template := GoTemplate(vocabulary).text():
        files["template"] = template.encode()
        parameters["stop"] = _stops(vocabulary)
    if parameters:
        files["params"] = json.dumps(parameters, indent=2).encode()
    return files


def ollama_notes(vocabulary: Vocabulary) -> list[str]:
    if vocabulary.turn and "tools" in vocabulary.template_source("tool_use") and not GoTemplate(vocabulary).takes_tools:
        return ["The Modelfile's template has no tools, since Ollama could not follow the model's. llama-server can."]
    return []


def _stops(vocabulary: Vocabulary) -> list[str]:
    texts = map(vocabulary.piece, sorted(vocabulary.turn_ends))
    return [text for text in texts if text.isprintable() and '"' not in text]  # which a Modelfile cannot escape
