"""The pure training step, compiled once for each architecture and batch shape."""

from functools import cache, lru_cache
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jaxtyping import Array, Float

from coalscope._utils.errors import CoalscopeError
from coalscope.inference import devices
from coalscope.inference.architecture import Architecture, Weights
from coalscope.networks import ConvBlock
from coalscope.networks.graph import extract_weights
from coalscope.segmentation.config import TrainingConfig
from coalscope.segmentation.losses import named_loss
from coalscope.segmentation.optimizers import create_optimizer
from coalscope.segmentation.sampling import Batch


class Objective(NamedTuple):
    """The static arguments of a training step: the loss, the optimizer and the precision."""

    class_count: int
    loss: str
    focal_gamma: float
    class_weights: tuple[float, ...] | None
    optimizer: str
    dtype: str

    @classmethod
    def from_config(cls, config: TrainingConfig, class_count: int) -> Self:
        """Translate `config`. Mixed precision is the default where every device has bfloat16."""
        is_mixed = config.mixed_precision
        if is_mixed is None:
            is_mixed = all(map(devices.supports_bfloat16, jax.local_devices()))
        weights = config.get_class_weights(class_count)
        dtype = "bfloat16" if is_mixed else "float32"
        return cls(class_count, config.loss, config.focal_gamma, weights, config.optimizer, dtype)


class StepHyperparameters(NamedTuple):
    """The values that change from step to step without a new compilation."""

    learning_rate: float = 0.0
    batch_norm_update_rate: float = 0.1  # the batch's weight in the running statistics
    is_batch_norm_frozen: bool = False  # whether to normalize with the running statistics


class TrainingState(NamedTuple):
    """The arrays that a training step updates."""

    weights: Weights
    optimizer: optax.OptState


def create_state(
    architecture: Architecture,
    optimizer: str,
    weights: Weights,
    moments: list[np.ndarray] | None = None,
) -> TrainingState:
    """Pair `weights` with the optimizer's `moments` if their shapes match, and else with zeros."""
    leaves, structure = _get_optimizer_shapes(architecture, optimizer)
    if not moments or [moment.shape for moment in moments] != [leaf.shape for leaf in leaves]:
        moments = [np.zeros(leaf.shape, leaf.dtype) for leaf in leaves]
    return TrainingState(weights, jax.tree.unflatten(structure, moments))


@lru_cache(maxsize=64)
def _get_optimizer_shapes(
    architecture: Architecture, optimizer: str
) -> tuple[list[jax.ShapeDtypeStruct], jax.tree_util.PyTreeDef]:
    shapes = dict(architecture.shapes)
    parameters = {name: np.empty(shapes[name], np.float32) for name in architecture.parameters}
    return jax.tree.flatten(jax.eval_shape(create_optimizer(optimizer).init, parameters))


def train_step(
    architecture: Architecture,
    objective: Objective,
    state: TrainingState,
    batch: Batch,
    hyperparameters: StepHyperparameters,
) -> tuple[TrainingState, Float[Array, ""]]:
    """Update the parameters and the running batch norm statistics once, and return the loss."""
    learning_rate, update_rate, is_frozen = hyperparameters

    def compute_loss(parameters: Weights) -> tuple[Array, Weights]:
        module = architecture.build_module(state.weights | parameters)
        module.train()
        module.set_attributes(nnx.BatchNorm, momentum=0.0, raise_if_not_found=False)
        module.set_attributes(ConvBlock, frozen=nnx.data(is_frozen), raise_if_not_found=False)
        logits = module(batch.images.astype(objective.dtype))
        _check_logits(logits, batch.labels.shape, objective.class_count)
        labels = jnp.asarray(batch.labels)
        loss = named_loss(
            objective.loss, logits, labels, objective.focal_gamma, objective.class_weights
        )
        return loss, extract_weights(nnx.state(module, nnx.Variable))

    parameters = {name: state.weights[name] for name in architecture.parameters}
    (loss, weights), gradients = jax.value_and_grad(compute_loss, has_aux=True)(parameters)
    optimizer = create_optimizer(objective.optimizer)
    updates, optimizer_state = optimizer.update(gradients, state.optimizer, parameters)
    for name, update in updates.items():
        weights[name] = parameters[name] - learning_rate * update
    for name in architecture.statistics:
        running = state.weights[name]
        weights[name] = running + update_rate * (weights[name] - running)
    return TrainingState(weights, optimizer_state), loss


def train_steps(
    architecture: Architecture,
    objective: Objective,
    state: TrainingState,
    batches: Batch,
    hyperparameters: StepHyperparameters,
    step_count: int,
) -> tuple[TrainingState, Float[Array, " steps"]]:
    """Take a step for each of the first `step_count` of the stacked batches and hyperparameters.

    With several steps in one call, a GPU does not wait for the host, and a CPU does not map its
    scratch memory for every step, which costs half as much as the step itself.
    """

    def run_step(index: int, carry: tuple[TrainingState, Array]) -> tuple[TrainingState, Array]:
        state, losses = carry
        inputs = jax.tree.map(lambda stack: stack[index], (batches, hyperparameters))
        state, loss = train_step(architecture, objective, state, *inputs)
        return state, losses.at[index].set(loss)

    carry = state, jnp.zeros(len(batches.labels))
    if len(batches.labels) == 1:
        return run_step(0, carry)
    return jax.lax.fori_loop(0, step_count, run_step, carry)


@cache
def get_compiled_steps() -> jax.stages.Wrapped:
    """Return `train_steps`, jitted for the default backend, which importing must not initialize."""
    options = devices.get_fast_compile_options()
    return jax.jit(train_steps, static_argnums=(0, 1), compiler_options=options)


def _check_logits(logits: Array, shape: tuple[int, ...], class_count: int) -> None:
    expected = (*shape, class_count)
    if logits.shape != expected and (class_count != 2 or logits.shape != (*shape, 1)):
        raise CoalscopeError(
            f"For {class_count} classes, network must return logits of shape {expected}, but it "
            f"returned {logits.shape}."
        )
