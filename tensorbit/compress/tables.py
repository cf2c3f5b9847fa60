"""Round an embedding or a head so that the logits change least."""

from torch import Tensor

from tensorbit.compress.quantize import quantize
from tensorbit.compress.rounder import Rounder, column_sizes
from tensorbit.compress.statistics import SharedInput
from tensorbit.models.layers import read_tensors
from tensorbit.models.network import Network
from tensorbit.number_formats import NumberFormat
from tensorbit.quantized import Quantized


def read_table(network: Network, name: str) -> Tensor:
    return read_tensors(network.store, [name], network.device).reshape(network.store.entries[name].matrix)


def embedding_name(network: Network) -> str | None:
    embedding = network.model.get_input_embeddings()
    paths = [path for path, module in network.model.named_modules() if module is embedding]
    return next((network.sources[f"{path}.weight"][0] for path in paths if f"{path}.weight" in network.sources), None)


def serves_as_head(network: Network, name: str, head: SharedInput | None) -> bool:
    """Whether a table is the head, or is tied with it."""
    if head is None:
        return False
    stored_head = head.layers[0].sources[0]
    return network.ties.get(name, name) == network.ties.get(stored_head, stored_head)


def round_table(rounder: Rounder, name: str, number_format: NumberFormat, head: SharedInput | None) -> Quantized:
    """A table that is only an embedding has no inputs, so each weight takes its nearest level."""
    table = read_table(rounder.network, name)
    if head is None or not serves_as_head(rounder.network, name, head):
        return quantize(table, number_format, limits=rounder.limits(name)).quantized
    factors = rounder.factors_for(name, column_sizes([table]), head.hessian, number_format)
    return quantize(table, number_format, head.hessian, factors, limits=rounder.limits(name)).quantized
