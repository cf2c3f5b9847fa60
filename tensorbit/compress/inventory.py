"""List the weights of a network that a plan can change."""

from tensorbit.models.layers import Layer
from tensorbit.models.network import Network
from tensorbit.models.tasks import IMAGES
from tensorbit.planning.form import Form
from tensorbit.planning.inventory import Inventory, Matrix, TensorShape
from tensorbit.planning.plan import Plan


def take_inventory(network: Network) -> Inventory:
    by_tensors: dict[tuple[str, ...], list[Layer]] = {}
    for layer in network.block_layers():
        by_tensors.setdefault(layer.sources, []).append(layer)
    entries = network.store.entries
    table_parameters = _table_parameters(network)
    return Inventory(
        model=network.label,
        tensors={name: TensorShape(dtype=entry.dtype, shape=entry.shape) for name, entry in entries.items()},
        parameters=list(network.sources),
        matrices=[_matrix(layers) for layers in by_tensors.values()],
        tables=sorted(set(table_parameters.values())),
        table_parameters=table_parameters,
        ties=network.ties,
    )


def _matrix(layers: list[Layer]) -> Matrix:
    first = layers[0]
    return Matrix(
        name=first.name,
        parameter=first.parameter,
        tensors=list(first.sources),
        inputs=first.shape[1],
        weights=sum(layer.count for layer in layers),
        transposed=first.transposed,
    )


def _table_parameters(network: Network) -> dict[str, str]:
    if network.modality.task == IMAGES:
        return {}
    modules = (network.model.get_input_embeddings(), network.model.get_output_embeddings())
    parameters = [f"{name}.weight" for name, module in network.model.named_modules() if module in modules]
    return {name: network.sources[name][0] for name in parameters if name in network.sources}


def layer_forms(plan: Plan, layers: list[Layer]) -> dict[Layer, Form]:
    """Those of the layers that the plan changes, each with its form."""
    forms = {layer: plan.tensors[layer.sources[0]] for layer in layers}
    return {layer: form for layer, form in forms.items() if form.changes}
