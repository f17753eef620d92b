import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from lapid_jax import models
from lapid_jax.kernels import convolution, pooling

pytestmark = pytest.mark.usefixtures("float64")


def normal(*shape):
    return np.random.default_rng(sum(shape)).normal(size=shape)


def assert_same_to_second_order(ours, reference, *args):
    """Value, gradient, and Hessian products both forward over reverse and reverse over reverse."""
    direction = jax.tree.map(lambda x: np.cos(7 * x), args)

    @jax.jit(static_argnums=0)
    def derivatives(function):
        gradient = jax.grad(lambda a: jnp.sum(jnp.sin(function(*a))))
        first, pull_back = jax.vjp(gradient, args)
        return function(*args), first, jax.jvp(gradient, (args,), (direction,))[1], pull_back(direction)

    chex.assert_trees_all_close(derivatives(ours), derivatives(reference), rtol=1e-8, atol=1e-8)


def window_max(x, size=2, padding=0):
    pads = [(padding, padding)] * 2 + [(0, 0)] * 2
    return jax.lax.reduce_window(x, -jnp.inf, jax.lax.max, (size, size, 1, 1), (2, 2, 1, 1), pads)


def corner_max(x):
    height, width = x.shape[0] // 2, x.shape[1] // 2
    return x[: 2 * height, : 2 * width].reshape(height, 2, width, 2, *x.shape[2:]).max((1, 3))


@pytest.mark.parametrize(
    ("height", "width", "size", "stride"),
    [
        (8, 8, 3, 1),
        (7, 10, 3, 1),
        (6, 5, 3, 1),
        (2, 3, 3, 1),
        (1, 1, 3, 1),
        (7, 6, 3, 2),
        (5, 5, 1, 1),
        (5, 4, 1, 2),
        (9, 9, 7, 2),
    ],
)
def test_convolution_matches_lax(height, width, size, stride):
    def reference(x, kernel):
        pads, layout = [(size // 2,) * 2] * 2, ("NHWC", "HWIO", "NHWC")
        y = jax.lax.conv_general_dilated(
            x.transpose(2, 0, 1, 3), kernel, (stride, stride), pads, dimension_numbers=layout
        )
        return y.transpose(1, 2, 0, 3)

    x, kernel = normal(height, width, 2, 3), normal(size, size, 3, 4) / 4
    assert_same_to_second_order(lambda x, k: convolution.matmul_conv(x, k, stride), reference, x, kernel)


def test_winograd_rounds_little_in_float32():
    x, kernel = normal(16, 16, 3, 48), normal(3, 3, 48, 48)
    exact = convolution.lax_conv(x, kernel)
    rounded = convolution.matmul_conv(x.astype(np.float32), kernel.astype(np.float32))
    assert np.linalg.norm(rounded - exact) < 2e-6 * np.linalg.norm(exact)


@pytest.mark.parametrize("shape", [(4, 6, 2, 3), (5, 3, 1, 2)])
def test_pooling_matches_lax(shape):
    x = normal(*shape)
    np.testing.assert_array_equal(models.max_pool(x), window_max(x))
    assert_same_to_second_order(models.max_pool, corner_max, x)
    np.testing.assert_array_equal(pooling.relu_overlapping_pool(x), window_max(nn.relu(x), 3, 1))


def test_a_tie_sends_its_gradient_to_one_corner():
    gradient = jax.grad(lambda x: models.max_pool(x).sum())(jnp.ones((2, 2, 1, 1)))
    assert gradient.ravel().tolist() == [1, 0, 0, 0]


@pytest.mark.parametrize(
    ("first", "pool", "method"), [(1, 1, "matmul"), (0, 1, "matmul"), (0, 0, "matmul"), (1, 1, "lax")]
)
def test_fused_block_is_convolution_then_norm_then_pool(first, pool, method):
    params = {"kernel": normal(3, 3, 2, 3), "scale": np.array([1.5, -0.7, 0.2]), "bias": normal(3)}

    def ours(params, images):
        x = models.patches(images) if first else images.transpose(1, 2, 0, 3)
        layer = models.ConvNorm(3, convolution=method, pool=pool)
        y, stats = layer.apply({"params": params}, x, mutable="stats")
        return y + layer.apply({"params": params, **stats}, x)

    def reference(params, images):
        y = convolution.lax_conv(images.transpose(1, 2, 0, 3), params["kernel"])
        y = (y - y.mean((0, 1, 2))) / jnp.sqrt(y.var((0, 1, 2)) + 1e-5) * params["scale"] + params["bias"]
        return 2 * (corner_max(y) if pool else y)

    assert_same_to_second_order(ours, reference, params, normal(2, 6, 5, 2))


def test_own_models_work_under_vmap_and_forward_mode():
    model = nn.Sequential([models.Conv(4), models.Norm(), nn.relu, models.max_pool])
    x = normal(3, 6, 6, 2, 2)
    params = model.init(jax.random.key(0), x[0])["params"]
    slopes = jax.jit(jax.jacfwd(lambda p, x: jnp.sum(model.apply({"params": p}, x, mutable="stats")[0] ** 2)))
    gradient = jax.jit(jax.grad(lambda p, x: jnp.sum(model.apply({"params": p}, x, mutable="stats")[0] ** 2)))
    together = jax.vmap(gradient, (None, 0))(params, x)
    chex.assert_trees_all_close(jax.tree.map(lambda g: g[1], together), slopes(params, x[1]), atol=1e-9)


@pytest.mark.parametrize(
    ("name", "size", "head", "expected"),
    [
        # Conv-4's usual counts include 4 × 48 convolution biases, which normalisation cancels.
        ("conv4", 84, True, 70_085 - 192),
        ("conv4", 32, True, 65_045 - 192),
        ("resnet12", 84, True, 7_999_365),
        ("resnet18", 224, False, 11_176_512),
        ("resnet34", 224, False, 21_284_672),
        ("wrn28_10", 80, False, 36_472_784),
    ],
)
def test_parameter_counts(name, size, head, expected):
    model = models.BACKBONES[name]()
    images = jnp.zeros((1, size, size, 3))
    features, variables = jax.eval_shape(
        lambda: model.init_with_output(jax.random.key(0), model.prepare(images))
    )
    assert (
        sum(x.size for x in jax.tree.leaves(variables["params"])) + head * 5 * (features.size + 1) == expected
    )
