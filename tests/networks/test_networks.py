import jax
import jax.extend
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from scipy import ndimage
from scipy.special import expit

from coalscope import networks
from coalscope.networks import layers

NETWORK_TYPES = list(dict.fromkeys(networks.NETWORKS.values()))


@pytest.fixture(autouse=True)
def no_silent_broadcasting():
    with jax.numpy_rank_promotion("raise"):
        yield


def draw_noise(*shape):
    return np.random.default_rng(0).normal(size=shape).astype(np.float32)


def call_jitted(module, x):
    return np.asarray(nnx.jit(lambda module, x: module(x))(module, x))


def randomize_weights(module):
    """Give every array generic values, and switch to inference."""
    rng = np.random.default_rng(1)

    def draw_values(x):
        low = 0.5 if x.ndim == 1 else -0.5
        return jax.device_put(rng.uniform(low, low + 1, x.shape).astype(np.float32))

    nnx.update(module, jax.tree.map(draw_values, nnx.state(module)))
    module.eval()
    return module


def convolve_with_scipy(x, kernel):
    kernel, x = np.asarray(kernel[...], float), x.astype(float)
    result = np.zeros((*x.shape[:2], kernel.shape[3]))
    for i, o in np.ndindex(kernel.shape[2:]):
        result[..., o] += ndimage.correlate(x[..., i], kernel[..., i, o], mode="constant")
    return result


def apply_conv_with_scipy(layer, x):
    return convolve_with_scipy(x, layer.kernel) + np.asarray(layer.bias[...])


def apply_block_with_scipy(block, x):
    norm = {name: np.asarray(value[...]) for name, value in nnx.state(block.norm).items()}
    normalized = (convolve_with_scipy(x, block.kernel) - norm["mean"]) / np.sqrt(norm["var"] + 1e-5)
    return np.maximum(normalized * norm["scale"] + norm["bias"], 0)


def test_multi_scale_is_three_branches_fused_plus_the_input():
    block, x = randomize_weights(networks.MultiScale(2, 3, rngs=nnx.Rngs(0))), draw_noise(9, 8, 2)
    shallow, middle, deep = np.split(apply_block_with_scipy(block.first, x), 3, axis=-1)
    middle = apply_block_with_scipy(block.rest_of_two, middle)
    for layer in block.rest_of_three.layers:
        deep = apply_block_with_scipy(layer, deep)
    fused = apply_block_with_scipy(
        block.fusion.mix, np.concatenate([shallow, middle, deep], axis=-1)
    )
    expected = fused + apply_conv_with_scipy(block.fusion.shortcut, x)
    np.testing.assert_allclose(call_jitted(block, x[None])[0], expected, atol=1e-4)


@pytest.mark.parametrize("cell", [None, 4])  # 5x5 cells of 4 pixels reach across the whole input
def test_cbam_follows_its_equations(cell):
    cbam, x = randomize_weights(networks.CBAM(6, cell, rngs=nnx.Rngs(0))), draw_noise(12, 8, 6)
    pooled = [pool(x, axis=(0, 1), keepdims=True) for pool in (np.mean, np.max)]
    scores = [
        apply_conv_with_scipy(cbam.excite, np.maximum(apply_conv_with_scipy(cbam.squeeze, p), 0))
        for p in pooled
    ]
    weighted = x * expit(sum(scores))
    summary = np.stack([weighted.mean(axis=-1), weighted.max(axis=-1)], axis=-1)
    expected = weighted * expit(apply_conv_with_scipy(cbam.spatial, summary))
    np.testing.assert_allclose(call_jitted(cbam, x[None])[0], expected, atol=1e-5)


@pytest.mark.parametrize(("cell", "depends"), [(None, True), (2, False)])
def test_only_global_pooling_depends_on_distant_pixels(cell, depends):
    cbam, x = randomize_weights(networks.CBAM(4, cell, rngs=nnx.Rngs(0))), draw_noise(2, 8, 32, 4)
    x[1] = x[0]
    x[1, :, 24:] += 5
    first, second = call_jitted(cbam, x)[:, :, :8]
    assert np.allclose(first, second, atol=1e-5) != depends


def test_upsample_is_a_transposed_convolution():
    layer, x = randomize_weights(networks.Upsample(3, 2, rngs=nnx.Rngs(0))), draw_noise(1, 4, 5, 3)
    expected = jax.lax.conv_transpose(x, layer.kernel[...][::-1, ::-1], (2, 2), "VALID")
    expected = np.asarray(expected) + np.asarray(layer.bias[...])
    np.testing.assert_allclose(call_jitted(layer, x), expected, atol=1e-5)


def test_depth_to_space_inverts_space_to_depth():
    x = draw_noise(1, 4, 6, 3)
    np.testing.assert_array_equal(layers.space_to_depth(x, 2)[0, 1, 2], x[0, 2:, 4:].ravel())
    np.testing.assert_array_equal(layers.depth_to_space(layers.space_to_depth(x, 2), 2), x)


@pytest.mark.parametrize("network", NETWORK_TYPES)
def test_network_accepts_any_size_under_jit_and_vmap(network):
    module, x = (
        randomize_weights(network(2, 3, widths=(4, 4), rngs=nnx.Rngs(0))),
        draw_noise(2, 7, 10, 2),
    )
    batched, mapped = jax.jit(lambda x: (module(x), jax.vmap(module)(x)))(x)
    assert batched.shape == (2, 7, 10, 3)
    np.testing.assert_allclose(mapped, batched, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("network", NETWORK_TYPES)
def test_default_network_uses_every_weight_and_preserves_bfloat16(network):
    module = nnx.eval_shape(lambda: network(3, 2, rngs=nnx.Rngs(0)))
    graph, parameters, rest = nnx.split(module, nnx.Param, ...)
    traced = jax.make_jaxpr(lambda p, rest, x: nnx.merge(graph, p, rest, copy=True)(x))(
        parameters, rest, jax.ShapeDtypeStruct((1, 32, 32, 3), jnp.bfloat16)
    )
    operations = traced.jaxpr.eqns
    used = {id(variable) for operation in operations for variable in operation.invars}
    assert all(id(variable) in used for variable in traced.jaxpr.invars)
    nested = [op for inner in jax.extend.core.subjaxprs(traced.jaxpr) for op in inner.eqns]
    convolutions = [
        op for op in [*operations, *nested] if op.primitive.name == "conv_general_dilated"
    ]
    assert {op.outvars[0].aval.dtype.name for op in convolutions} == {"bfloat16"}
    assert traced.out_avals[0].dtype == jnp.float32


def test_max_pool_and_its_gradient_match_flax():
    x = draw_noise(2, 4, 6, 3)
    actual = jax.value_and_grad(lambda x: (layers.max_pool(x) ** 2).sum())(x)
    expected = jax.value_and_grad(lambda x: (nnx.max_pool(x, (2, 2), (2, 2)) ** 2).sum())(x)
    np.testing.assert_allclose(actual[1], expected[1])
    np.testing.assert_array_equal(layers.max_pool(x), nnx.max_pool(x, (2, 2), (2, 2)))
