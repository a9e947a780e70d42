"""An NNX module split into plain named arrays and a static structure for `jax.jit` to cache on."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import jax
from flax import nnx

from coalscope._utils.errors import CoalscopeError
from coalscope._utils.validation import check_choice
from coalscope.networks import NETWORKS


@dataclass(frozen=True, eq=False)  # hashed by identity, which is fast; equal graphs are interned
class ModuleGraph:
    """Everything about a module except the values of its arrays."""

    definition: nnx.GraphDef
    structure: Any
    shapes: tuple[tuple[str, tuple[int, ...]], ...]
    # Tuples, because a set's order differs between processes and would defeat the kernel cache.
    parameters: tuple[str, ...]
    statistics: tuple[str, ...]
    random_keys: tuple[str, ...]
    is_builtin: bool

    def build_module(self, weights: Mapping[str, Any]) -> Any:
        """Return the module with `weights`."""
        self.check_weights(weights)
        leaves = [
            jax.random.wrap_key_data(weights[name]) if name in self.random_keys else weights[name]
            for name, _ in self.shapes
        ]
        return nnx.merge(self.definition, jax.tree.unflatten(self.structure, leaves))

    def check_weights(self, weights: Mapping[str, Any]) -> None:
        """Raise `CoalscopeError` unless `weights` has this module's names and shapes."""
        expected = dict(self.shapes)
        actual = {name: array.shape for name, array in weights.items()}
        for name in expected | actual:
            if actual.get(name) != expected.get(name):
                raise CoalscopeError(
                    f"The fitted weights belong to another network: weights_[{name!r}] has shape "
                    f"{actual.get(name)}, but this one expects {expected.get(name)}. Restore "
                    "network and widths, or fit with warm_start=False."
                )


_intern_graph = lru_cache(maxsize=64)(ModuleGraph)


def split_network(
    network: str | nnx.Module | Callable[..., nnx.Module],
    channels: int,
    outputs: int,
    widths: tuple[int, ...] | None,
    seed: int,
) -> tuple[ModuleGraph, dict[str, Any]]:
    """Return the graph and weights of a module, which is first built if `network` is not one."""
    if not isinstance(network, nnx.Module):
        if not callable(network):
            check_choice("network", network, NETWORKS)
        constructor = NETWORKS[network] if isinstance(network, str) else network
        options = {} if widths is None else {"widths": widths}
        network = constructor(channels, outputs, **options, rngs=nnx.Rngs(seed))
    definition, state = nnx.split(network)
    weights = extract_weights(state)
    graph = _intern_graph(
        definition,
        jax.tree.structure(state),
        shapes=tuple((name, array.shape) for name, array in weights.items()),
        parameters=tuple(extract_weights(state, nnx.Param)),
        statistics=tuple(extract_weights(state, nnx.BatchStat)),
        random_keys=tuple(extract_weights(state, nnx.RngKey)),
        is_builtin=type(network) in NETWORKS.values(),
    )
    return graph, weights


def extract_weights(state: Any, variable_type: Any = ...) -> dict[str, Any]:
    """Return the arrays in an NNX `state` by their paths, with random keys as plain integers."""
    weights = {}
    for path, leaf in jax.tree.leaves_with_path(nnx.filter_state(state, variable_type)):
        name = jax.tree_util.keystr(path, simple=True, separator="/").removesuffix("/value")
        is_key = jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)
        weights[name] = jax.random.key_data(leaf) if is_key else leaf
    return weights
