"""Match a checkpoint's tensors to a model's parameters, by transformers' own renaming rules."""

import math
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from tensorbit.encodings import Entry
from tensorbit.errors import TensorbitError
from tensorbit.formats.store import require_tensors

# These leave a parameter equal to its sources' rows, one source after another.
STACKING = ([("MergeModulelist", 0)], [("MergeModulelist", 0), ("Concatenate", 1)])
# So does this, but it is allowed only for what is no matrix, since a layer's sources must be equally large.
JOINING = [("Concatenate", 0)]


def bind(model: Any, entries: Mapping[str, Entry], label: str) -> dict[str, tuple[str, ...]]:
    """Return, for each parameter and saved buffer, the stored tensors that fill it, in order."""
    state = model.state_dict(keep_vars=True)
    direct = _match_names(model, state, entries, label)
    # Tied parameters are one object under several names. One that is not stored takes the first one's sources.
    by_object: dict[int, tuple[str, ...]] = {}
    for target, value in state.items():
        if target in direct:
            by_object.setdefault(id(value), direct[target])
    sources = {}
    for target, value in state.items():
        if id(value) in by_object:
            sources[target] = direct.get(target, by_object[id(value)])

    require_tensors([target for target, value in state.items() if value.is_meta and target not in sources], label)
    for target, names in sources.items():
        expected = state[target].shape
        first = entries[names[0]].shape
        same_count = sum(entries[name].count for name in names) == math.prod(expected)
        if not same_count or (len(first) > 1 and first[-1] != expected[-1]):
            raise TensorbitError(
                f"{names[0]} in {label} has shape {list(first)}, but config.json gives {target} the "
                f"shape {list(expected)}. Use the config that belongs to these weights."
            )
    return sources


def _match_names(
    model: Any, state: dict[str, Tensor], entries: Mapping[str, Entry], label: str
) -> dict[str, tuple[str, ...]]:
    """Group the stored tensors by the key of `state` that transformers would load them into."""
    from transformers import conversion_mapping
    from transformers import core_model_loading as loading

    rules = conversion_mapping.get_model_conversion_mapping(model)
    renamings = [rule for rule in rules if isinstance(rule, loading.WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, loading.WeightConverter)]
    matches: dict[str, list[tuple[int, int, str]]] = defaultdict(list)
    for name in sorted(entries, key=loading.dot_natural_key):
        target, pattern = loading.rename_source_key(name, renamings, converters, model.base_model_prefix, state)
        if target not in state:
            if name in state:
                matches[name].append((0, 0, name))
        elif pattern is None:
            matches[target].append((0, 0, name))
        else:
            rule = next(rule for rule in converters if pattern in rule.source_patterns)
            steps = [(type(step).__name__, getattr(step, "dim", None)) for step in rule.operations]
            if not (steps in STACKING or (steps == JOINING and state[target].ndim != 2)):
                raise TensorbitError(
                    f"{label} cannot be streamed: transformers rearranges {name} as it loads. "
                    "Save it with save_pretrained(folder, save_original_format=False) and use that folder."
                )
            expert = [int(word) for word in name.split(".") if word.isdigit()][-1]
            matches[target].append((expert, rule.source_patterns.index(pattern), name))
    return {target: tuple(name for _expert, _part, name in sorted(items)) for target, items in matches.items()}
