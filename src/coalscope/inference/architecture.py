"""The description of a network, which imports Flax and builds the module only when it must."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Any

import jax

if TYPE_CHECKING:
    from flax import nnx

    from coalscope.networks.graph import ModuleGraph

type Network = str | nnx.Module | Callable[..., nnx.Module]
type Weights = dict[str, Any]

STRIDE = 32  # pixels; crops and tiles are multiples of it, so a network may halve them five times


@dataclass(frozen=True, eq=False)
class Architecture:
    """A network without its weights. Equal architectures share their compiled functions."""

    network: Network
    channels: int
    outputs: int
    widths: tuple[int, ...] | None

    @cached_property
    def graph(self) -> ModuleGraph:
        """The structure of the module."""
        with jax.ensure_compile_time_eval():  # the first use may be inside a trace
            return self._split_network(seed=0)[0]

    @property
    def builtin_key(self) -> tuple[Hashable, ...] | None:
        """For a network given by name, a key that identifies it in any process."""
        if not isinstance(self.network, str):
            return None
        return self.network, self.channels, self.outputs, self.widths

    @property
    def shapes(self) -> tuple[tuple[str, tuple[int, ...]], ...]:
        """The name and shape of each array."""
        return self.graph.shapes

    @property
    def parameters(self) -> tuple[str, ...]:
        """The names of the arrays that the optimizer updates."""
        return self.graph.parameters

    @property
    def statistics(self) -> tuple[str, ...]:
        """The names of the batch normalization statistics."""
        return self.graph.statistics

    @property
    def supports_compiled_loop(self) -> bool:
        """False for a user's module: in a loop on a CPU, Flax's convolutions are 10x slower."""
        return self.graph.is_builtin

    def build_module(self, weights: Mapping[str, Any]) -> Any:
        """Return the module with `weights`. Raise `CoalscopeError` if they are another's."""
        return self.graph.build_module(weights)

    def __hash__(self) -> int:
        return hash(self.builtin_key or self.graph)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Architecture):
            return NotImplemented
        return (self.builtin_key or self.graph) == (other.builtin_key or other.graph)

    def _split_network(self, seed: int) -> tuple[ModuleGraph, Weights]:
        from coalscope.networks.graph import split_network

        return split_network(self.network, self.channels, self.outputs, self.widths, seed)


#: Returns one instance for equal arguments, so that its `graph` is built once.
get_architecture = lru_cache(maxsize=64)(Architecture)


def build_network(
    network: Network, channels: int, outputs: int, widths: tuple[int, ...] | None, seed: int
) -> tuple[Architecture, Weights]:
    """Return an architecture and its initial weights. A ready module keeps its own weights."""
    architecture = Architecture(network, channels, outputs, widths)
    graph, weights = architecture._split_network(seed)
    vars(architecture)["graph"] = graph  # fills the cached property
    return architecture, weights
