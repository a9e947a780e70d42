"""The blocks that a network applies at one resolution."""

import jax
import jax.numpy as jnp
from flax import nnx

from coalscope.networks.layers import Conv, ConvBlock


class DoubleConv(nnx.Sequential):
    """U-Net's two convolution blocks.

    Parameters
    ----------
    inputs, outputs : int
        The numbers of channels.
    rngs : flax.nnx.Rngs
        The source of the initial weights.

    Examples
    --------
    >>> DoubleConv(3, 4, rngs=nnx.Rngs(0))(jnp.ones((1, 8, 8, 3))).shape
    (1, 8, 8, 4)
    """

    def __init__(self, inputs: int, outputs: int, *, rngs: nnx.Rngs) -> None:
        super().__init__(
            ConvBlock(inputs, outputs, rngs=rngs), ConvBlock(outputs, outputs, rngs=rngs)
        )


class MultiScale(nnx.Module):
    """Branches of one, two and three convolution blocks, fused, plus the input.

    Parameters
    ----------
    inputs, outputs : int
        The numbers of channels.
    rngs : flax.nnx.Rngs
        The source of the initial weights.

    References
    ----------
    Wang, Kan, Zhang and Sun, Int. J. Netw. Dyn. Intell. 3, 100022 (2024), Figure 5.

    Examples
    --------
    >>> MultiScale(3, 4, rngs=nnx.Rngs(0))(jnp.ones((1, 8, 8, 3))).shape
    (1, 8, 8, 4)
    """

    def __init__(self, inputs: int, outputs: int, *, rngs: nnx.Rngs) -> None:
        self.first = ConvBlock(inputs, 3 * outputs, rngs=rngs)  # of all three branches at once
        self.rest_of_two = ConvBlock(outputs, outputs, rngs=rngs)
        self.rest_of_three = DoubleConv(outputs, outputs, rngs=rngs)
        self.fusion = _Fusion(inputs, 3 * outputs, outputs, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        shallow, middle, deep = jnp.split(self.first(x), 3, axis=-1)
        return self.fusion(x, [shallow, self.rest_of_two(middle), self.rest_of_three(deep)])


class SharedMultiScale(nnx.Module):
    """`MultiScale` with half-width branches, each of which continues the one before it.

    Parameters
    ----------
    inputs, outputs : int
        The numbers of channels.
    rngs : flax.nnx.Rngs
        The source of the initial weights.

    Examples
    --------
    >>> SharedMultiScale(3, 4, rngs=nnx.Rngs(0))(jnp.ones((1, 8, 8, 3))).shape
    (1, 8, 8, 4)
    """

    def __init__(self, inputs: int, outputs: int, *, rngs: nnx.Rngs) -> None:
        branch = max(1, outputs // 2)
        self.first = ConvBlock(inputs, branch, rngs=rngs)
        self.second = ConvBlock(branch, branch, rngs=rngs)
        self.third = ConvBlock(branch, branch, rngs=rngs)
        self.fusion = _Fusion(inputs, 3 * branch, outputs, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        shallow = self.first(x)
        middle = self.second(shallow)
        return self.fusion(x, [shallow, middle, self.third(middle)])


class _Fusion(nnx.Module):
    """Concatenate the branches, apply a 1x1 block, and add the residual connection."""

    def __init__(self, inputs: int, branch_channels: int, outputs: int, *, rngs: nnx.Rngs) -> None:
        self.mix = ConvBlock(branch_channels, outputs, size=1, rngs=rngs)
        self.shortcut = nnx.identity if inputs == outputs else Conv(inputs, outputs, rngs=rngs)

    def __call__(self, x: jax.Array, branches: list[jax.Array]) -> jax.Array:
        return self.mix(jnp.concatenate(branches, axis=-1)) + self.shortcut(x)
