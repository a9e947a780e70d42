"""Removing code and machine-specific objects from an estimator, and restoring a user's network."""

import sys
from collections.abc import Iterator
from copy import deepcopy
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator

from coalscope._utils.errors import CoalscopeError


@dataclass(frozen=True)
class NetworkPlaceholder:
    """What a file stores in place of a user's network, which is code."""

    name: str


def get_qualified_name(value: Any) -> str:
    """Return the module and name of a class or function, or of an instance's class."""
    value = getattr(value, "func", value)  # a partial is named after its function
    named = value if hasattr(value, "__name__") else type(value)
    return f"{named.__module__}.{named.__name__}"


def make_portable_copy(estimator: BaseEstimator) -> BaseEstimator:
    """Copy `estimator`, with paths as strings, JAX arrays as NumPy's and no user's network."""
    conversions: dict[int, Any] = {}
    for member in walk_objects(estimator):
        if isinstance(member, PurePath):
            conversions[id(member)] = str(member)
        elif "jax" in sys.modules and isinstance(member, sys.modules["jax"].Array):
            conversions[id(member)] = np.asarray(member)
    copy = deepcopy(estimator, conversions)
    for member in walk_objects(copy):
        # Assigned, because `deepcopy` does not consult its memo for functions and classes.
        if isinstance(member, BaseEstimator) and callable(network := vars(member).get("network")):
            member.network = NetworkPlaceholder(get_qualified_name(network))
        if request := getattr(member, "_metadata_request", None):
            # A request refers back to its estimator, but only to name it in messages.
            for owned in request, *vars(request).values():
                if hasattr(owned, "owner"):
                    owned.owner = type(member).__name__
    return copy


def restore_network(estimator: Any, network: Any, path: object) -> None:
    """Replace each `NetworkPlaceholder` in `estimator`, which was read from `path`, in place."""
    owners = [
        member
        for member in walk_objects(estimator)
        if isinstance(getattr(member, "network", None), NetworkPlaceholder)
    ]
    if owners and network is None:
        raise CoalscopeError(
            f"{path} holds the weights of {owners[0].network.name}, but never its code. "
            "In Python, pass the network that it was fitted with: load(path, network=...)."
        )
    if network is not None and not owners:
        raise CoalscopeError(f"{path} holds no network of your own. Leave out network=.")
    for owner in owners:
        owner.network = network


def walk_objects(value: Any) -> Iterator[Any]:
    """Yield `value`, then everything in the estimators, containers and coalscope types in it."""
    yield value
    is_coalscope = type(value).__module__.startswith("coalscope.") and not callable(value)
    has_state = hasattr(value, "__dict__") and (is_coalscope or isinstance(value, BaseEstimator))
    members = vars(value) if has_state else value
    if isinstance(members, dict | list | tuple):
        for member in members.values() if isinstance(members, dict) else members:
            yield from walk_objects(member)
