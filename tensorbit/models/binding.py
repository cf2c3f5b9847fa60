"""Match a checkpoint's tensors to a model's parameters, by transformers' own renaming rules."""

import math
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from tensorbit.encodings import Entry
from tensorbit.errors import TensorbitError
from tensorbit.formats.store import require_tensors

# These leave a parameter equal to its sources' rows, one source after another. So does joining, which is
# allowed for what is no matrix: a layer's sources must be equally large.
STACKING = ([("MergeModulelist", 0)], [("MergeModulelist", 0), ("Concatenate", 1)])


def bind(model: Any, entries: Mapping[str, Entry], label: str) -> dict[str, tuple[str, ...]]:
    """For each parameter and saved buffer, the tensors that fill it, in order."""
    from transformers import conversion_mapping
    from transformers import core_model_loading as loading

    rules = conversion_mapping.get_model_conversion_mapping(model)
    renamings = [rule for rule in rules if isinstance(rule, loading.WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, loading.WeightConverter)]
    state = model.state_dict(keep_vars=True)
    found: dict[str, list[tuple[int, int, str]]] = defaultdict(list)
    for name in sorted(entries, key=loading.dot_natural_key):
        target, pattern = loading.rename_source_key(name, renamings, converters, model.base_model_prefix, state)
        if target not in state:
            target, pattern = name, None
        expert = part = 0
        if pattern is not None:
            rule = next(rule for rule in converters if pattern in rule.source_patterns)
            steps = [(type(step).__name__, getattr(step, "dim", None)) for step in rule.operations]
            if steps not in STACKING and (steps != [("Concatenate", 0)] or state[target].ndim == 2):
                raise TensorbitError(
                    f"{label} cannot be streamed: transformers rearranges {name} as it loads. "
                    "Save it with save_pretrained(folder, save_original_format=False) and use that folder."
                )
            expert = [int(word) for word in name.split(".") if word.isdigit()][-1]
            part = rule.source_patterns.index(pattern)
        if target in state:
            found[target].append((expert, part, name))
    sources = {target: tuple(name for *_, name in sorted(items)) for target, items in found.items()}
    tied = {id(state[target]): sources[target] for target in reversed(state) if target in sources}
    sources = {target: sources.get(target) or tied[id(value)] for target, value in state.items() if id(value) in tied}
    require_tensors([key for key, value in state.items() if value.is_meta and key not in sources], label)
    for target, names in sources.items():
        wanted, shapes = tuple(state[target].shape), [entries[name].shape for name in names]
        if sum(map(math.prod, shapes)) != math.prod(wanted) or (len(shapes[0]) > 1 and shapes[0][-1] != wanted[-1]):
            raise TensorbitError(
                f"{names[0]} in {label} has shape {list(shapes[0])}, but config.json gives {target} the "
                f"shape {list(wanted)}. Use the config that belongs to these weights."
            )
    return sources
