"""The layers against XLA's own operations, and the networks against their papers."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_same

from jaxdqn import layers, networks
from jaxdqn.backend import products

KEY = jax.random.key(0)


def value_and_gradients(function, *arguments):
    def both(*arguments):
        value, backward = jax.vjp(function, *arguments)
        return value, backward(jnp.sin(jnp.arange(value.size)).reshape(value.shape))

    return jax.jit(both)(*arguments)


@pytest.mark.parametrize(
    ("platform", "filters", "size", "stride", "channels", "options"),
    [
        ("cpu", 5, 8, 4, 4, {"channels_first": True, "scale": 0.25}),
        ("cpu", 5, 4, 2, 8, {}),
        ("cpu", 20, 4, 2, 8, {"forward_mode": True}),
        ("cpu", 5, 3, 1, 16, {"padding": 1, "forward_mode": True}),
        ("cpu", 5, 3, 1, 4, {"padding": 3}),  # Enough windows for another form of the weights' gradient.
        ("cpu", 40, 3, 1, 4, {"padding": 3}),
        ("cpu", 5, 3, 1, 4, {"padding": 1, "channels_first": True}),
        ("gpu", 5, 4, 2, 8, {}),
        ("gpu", 5, 3, 1, 4, {}),
    ],
)
def test_conv_and_its_gradients_are_those_of_a_convolution(
    platform, filters, size, stride, channels, options, monkeypatch
):
    monkeypatch.setattr(jax, "default_backend", lambda: platform)
    random, span, layer = np.random.default_rng(0), size // stride, layers.Conv(filters, size, stride, **options)
    images, kernel, bias = (
        random.normal(size=shape).astype(np.float32)
        for shape in ((2, 13, 18, channels), (size * size * channels, filters), filters)
    )

    def ours(images, kernel, bias):
        images = images.transpose(0, 3, 1, 2) if layer.channels_first else images
        return layer.apply({"params": {"kernel": kernel, "bias": bias}}, images)

    def xla(images, kernel, bias):
        window = kernel.reshape(span, span, stride, stride, -1).swapaxes(1, 2).reshape(size, size, channels, filters)
        padding, layouts = [(layer.padding,) * 2] * 2, ("NHWC", "HWIO", "NHWC")
        return bias + jax.lax.conv_general_dilated(
            images * layer.scale, window, (stride, stride), padding, dimension_numbers=layouts
        )

    assert_same(*(value_and_gradients(function, images, kernel, bias) for function in (ours, xla)), 1e-3)


@pytest.mark.parametrize(
    ("layer", "shape", "cause"),
    [
        (layers.Conv(4, 3, 2), (1, 9, 9, 2), "stride 2 must divide size 3"),
        (layers.Conv(4, 3), (9, 9, 2), "four axes"),
        (layers.Conv(4, 8, 4), (1, 4, 84, 84), "smaller than the window"),
    ],
)
def test_conv_names_what_it_cannot_do(layer, shape, cause):
    with pytest.raises(ValueError, match=cause):
        layer.init(KEY, np.zeros(shape))


def test_max_pool_and_its_gradient_are_those_of_xla():
    def xla(images):
        padding = ((0, 0), (1, 1), (1, 1), (0, 0))
        return jax.lax.reduce_window(images, -np.inf, jax.lax.max, (1, 3, 3, 1), (1, 2, 2, 1), padding)

    images = np.random.default_rng(0).normal(size=(2, 7, 10, 3)).astype(np.float32)
    assert_same(value_and_gradients(layers.max_pool, images), value_and_gradients(xla, images), 1e-6)


def test_frame_differences_by_hand():
    stacks = np.array([[[[0, 255]], [[255, 5]], [[10, 30]]]], np.uint8)
    assert networks.frame_differences(stacks).tolist() == [[[[-1020, 1000]], [[980, -100]], [[-10, 10]]]]


def test_a_network_has_forward_and_second_derivatives_under_vmap():
    network, obs = networks.make_network("atari2013", 2, frame_size=42), np.full((2, 1, 4, 42, 42), 200, np.uint8)

    def slopes(key):
        params = network.init(key, obs[0])

        def total(scale):
            return jax.vmap(network.apply, (None, 0))(jax.tree.map(lambda w: scale * w, params), obs).sum()

        return jax.jacfwd(total)(1.0), jax.grad(total)(1.0), jax.jacfwd(jax.grad(total))(1.0)

    forward, reverse, second = map(float, jax.jit(slopes)(KEY))
    assert forward == pytest.approx(reverse, rel=1e-4)
    assert 0 < abs(second) < np.inf


@pytest.mark.parametrize(
    ("name", "options", "count"),
    [
        ("atari2015", {}, 1_684_128 + 513 * 6),
        ("atari2013", {}, 676_144 + 257 * 6),
        ("linear", {}, 28_225 * 6),
        ("impala", {}, 592 + 4 * 2320 + 4640 + 9 * 9248 + (11 * 11 * 32 + 1) * 256 + 257 * 6),
        ("atari2013", {"frame_size": 42, "torso_width": 2}, 65 * 32 + 513 * 64 + (81 * 64 + 1) * 256 + 257 * 6),
    ],
)
def test_published_parameter_counts(name, options, count):
    network = networks.make_network(name, 6, frames=True, **options)
    side = options.get("frame_size", 84)
    shapes = jax.eval_shape(network.init, jax.random.key(0), jnp.zeros((1, 4, side, side), jnp.uint8))
    assert sum(leaf.size for leaf in jax.tree.leaves(shapes)) == count


@pytest.mark.parametrize("platform", ["cpu", "gpu", "tpu"])
@pytest.mark.parametrize("shape", [(8, 3, 7), (64, 9, 2), (64, 1, 1), (1, 20, 12), (8, 20, 12), (64, 20, 12)])
def test_each_machines_product_and_its_gradient_are_those_of_a_product(shape, platform, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: platform)
    random = np.random.default_rng(0)
    x, weights, grad = (random.normal(size=size).astype(np.float32) for size in (shape[:2], shape[1:], shape[::2]))
    product, backward = jax.vjp(products.fastest(jnp.float32, training=True), x, weights)
    x_grad, weights_grad = backward(grad)
    np.testing.assert_allclose(product, x @ weights, atol=1e-5)
    np.testing.assert_allclose(x_grad, grad @ weights.T, atol=1e-5)
    np.testing.assert_allclose(weights_grad, x.T @ grad, atol=1e-5)


def test_dueling_by_hand():
    network = networks.make_network("linear", 3, dueling=True)
    params = {"output": {"kernel": jnp.array([[10.0, 1, 2, 6]]), "bias": jnp.zeros(4)}}
    assert network.apply({"params": params}, jnp.ones((1, 1))).tolist() == [[8, 9, 13]]


def test_layer_norm_removes_the_scale_of_a_layer():
    network, obs = networks.make_network("mlp", 2, (8,), layer_norm=True), jnp.arange(6.0).reshape(2, 3)
    params = network.init(jax.random.key(0), obs)["params"]
    scaled = params | {"hidden_0": jax.tree.map(lambda x: 7 * x, params["hidden_0"])}
    q = network.apply({"params": params}, obs)
    assert np.abs(q).min() > 1e-3
    assert_same(network.apply({"params": scaled}, obs), q, 1e-4)


def test_impala_is_wired_as_in_its_paper():
    network, images = networks.make_network("impala", 3), np.random.default_rng(0).random((2, 9, 9, 2), np.float32)
    params = jax.jit(network.init)(KEY, images)["params"]

    def conv(x, name):
        kernel = params[name]["kernel"].reshape(3, 3, x.shape[-1], -1)
        layouts = ("NHWC", "HWIO", "NHWC")
        return jax.lax.conv_general_dilated(x, kernel, (1, 1), "SAME", dimension_numbers=layouts) + params[name]["bias"]

    def by_hand(x):
        for stage in range(3):
            x = layers.max_pool(conv(x, f"stage_{stage}"))
            for block in (f"block_{stage}a", f"block_{stage}b"):
                x = x + conv(jax.nn.relu(conv(jax.nn.relu(x), f"{block}_0")), f"{block}_1")
        for name in ("hidden_0", "output"):
            x = jax.nn.relu(x).reshape(2, -1) @ params[name]["kernel"] + params[name]["bias"]
        return x

    assert_same(jax.jit(network.apply)({"params": params}, images), jax.jit(by_hand)(images), 1e-6)


def test_atari_light_by_hand():
    """Saved weights mean what these gains make of them."""
    network = networks.make_network("atari_light", 2, (8, 8), frame_size=42, differences=True)
    frames = np.random.default_rng(0).integers(256, size=(2, 4, 42, 42), dtype=np.uint8)
    params = jax.jit(network.init)(KEY, frames)["params"]

    def by_hand(frames):
        x = networks.frame_differences(frames).transpose(0, 2, 3, 1) * (2 / 255)
        for name, filters in (("conv_0", 16), ("conv_1", 32)):
            x = jax.nn.relu(layers.Conv(filters, 4, 2).apply({"params": params[name]}, 6**0.5 * x))
        for name in ("hidden_0", "hidden_1"):
            x = x.reshape(2, -1) @ params[name]["kernel"] + params[name]["bias"]
            x = jax.nn.relu(jax.nn.standardize(x, epsilon=1e-6))
        return (x @ params["output"]["kernel"] + params["output"]["bias"]) / 4

    assert_same(jax.jit(network.apply)({"params": params}, frames), jax.jit(by_hand)(frames), 1e-6)
    assert 3 < np.abs(params["hidden_1"]["kernel"]).max() * 8**0.5 <= 4


def test_dense_takes_any_number_of_leading_axes():
    x, params = np.arange(24.0).reshape(2, 3, 4), {"kernel": np.eye(4), "bias": np.ones(4)}
    assert_same(layers.Dense(4).apply({"params": params}, x), x + 1)
