import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from lapid_jax import adapt


@pytest.mark.parametrize("remat", [False, True])
@pytest.mark.parametrize(("first_order", "slope"), [(False, 0.8**3), (True, 1.0)])
@pytest.mark.parametrize("differentiate", [jax.grad, jax.jacfwd])
def test_derivative_of_descent_on_a_quadratic(differentiate, first_order, slope, remat):
    def adapted(start):
        return adapt(jnp.square, start, optax.sgd(0.1), 3, first_order=first_order, remat=remat)

    assert differentiate(adapted)(2.0) == pytest.approx(slope)


def test_inputs_aux_and_probe():
    def loss(x, target):
        return (x - target) ** 2 / 2, target * 10

    targets = jnp.array([1.0, 3.0])
    end, steps = adapt(loss, 0.0, optax.sgd(1.0), 2, inputs=targets, has_aux=True, probe=lambda step: step)
    assert end == 3
    observed = [steps.params, steps.loss, steps.aux, steps.grads, steps.updated]
    np.testing.assert_allclose(observed, [[0, 1], [0.5, 2], [10, 30], [-1, -2], [1, 3]])


def test_optimizers_that_need_the_loss_itself():
    assert adapt(lambda x: (x - 3) ** 2, jnp.zeros(()), optax.lbfgs(), 3) == pytest.approx(3, abs=1e-4)


def test_no_steps_and_negative_steps():
    assert adapt(jnp.square, 2.0, optax.sgd(0.1), 0) == 2
    with pytest.raises(ValueError, match="negative"):
        adapt(jnp.square, 2.0, optax.sgd(0.1), -1)


def test_remat_keeps_memory_flat():
    def temporaries(steps, remat):
        def meta_loss(w, x):
            def loss(w):
                return jnp.tanh(x @ w).var()

            return loss(adapt(loss, w, optax.sgd(0.1), steps, remat=remat))

        compiled = jax.jit(jax.grad(meta_loss)).lower(jnp.ones((8, 8)), jnp.ones((4096, 8))).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    assert temporaries(50, True) < 1.1 * temporaries(5, True) < temporaries(50, False) / 10
