"""Matrix products, (rows, inputs) times (inputs, outputs) summed in float32, in the forms that suit each machine."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxdqn.backend import machine
from jaxdqn.backend.cpu_forms import materialize, transpose

Matmul = Callable[[Array, Array], Array]

_SMALL_ON_CPU, _SMALL_ON_GPU = 2**15, 2**17  # Multiplications.
_MANY_ROWS = 512  # Past which a transposed copy costs more than a slower kernel does.
_NARROW = 6  # Rows, inputs or outputs; each may cost a term or a call of its own.


def plain(x: Array, weights: Array) -> Array:
    return jnp.dot(x, weights, preferred_element_type=jnp.float32)


def fastest(dtype: Any, *, training: bool = False) -> Matmul:
    """The form for operands of `dtype` here. One for `training` has a faster reverse-mode gradient, and no other."""
    if machine.on_cpu() and dtype == jnp.float32:
        return _training_on_cpu if training else _on_cpu
    if machine.on_gpu():
        return _training_on_gpu if training else _on_gpu
    return _training_plain if training else plain


def _term_by_term(x: Array, weights: Array) -> Array:
    terms = [x[:, k, None] * weights[None, k] for k in range(len(weights))]
    return sum(terms[1:], terms[0])


def _on_cpu(x: Array, weights: Array) -> Array:
    """Calling a library costs more than a small, narrow product."""
    (inputs, outputs), small = weights.shape, len(x) * weights.size <= _SMALL_ON_CPU
    if small and inputs <= _NARROW:
        return _term_by_term(x, weights)
    if small and outputs <= _NARROW:
        return jnp.stack([x @ weights[:, k] for k in range(outputs)], -1)
    return x @ weights


def _on_gpu(x: Array, weights: Array) -> Array:
    """A product is a launch of its own, but sums share one with the operations around them."""
    if len(x) * weights.size > _SMALL_ON_GPU or min(len(x), *weights.shape) > _NARROW:
        return plain(x, weights)
    x, weights = x.astype(jnp.float32), weights.astype(jnp.float32)
    return _term_by_term(x, weights) if len(weights) <= _NARROW else (x[:, :, None] * weights[None]).sum(1)


def _weights_gradient_on_cpu(x: Array, grad: Array) -> Array:
    """x.T @ grad. XLA's fastest kernels take no transposed left operand, so we copy whichever is less to copy."""
    if len(x) > _MANY_ROWS:  # Eigen's need no copy. They are fast only with the narrower operand on the left.
        x, grad = materialize((x, grad))
        return x.T @ grad if x.shape[1] <= grad.shape[1] else transpose(grad.T @ x, 1, 0)
    if x.size <= grad.size + x.shape[1] * grad.shape[1]:
        return transpose(x, 1, 0) @ grad
    return transpose(transpose(grad, 1, 0) @ x, 1, 0)


def _with_gradient(form: Matmul, weights_gradient: Matmul = lambda x, grad: plain(x.T, grad)) -> Matmul:
    """The backward products keep the operands' dtype, where JAX's own would widen them to float32."""

    def backward(saved: tuple[Array, Array], grad: Array) -> tuple[Array, Array]:
        x, weights = saved
        grad = grad.astype(x.dtype)
        return form(grad, weights.T).astype(x.dtype), weights_gradient(x, grad).astype(weights.dtype)

    product = jax.custom_vjp(form)
    product.defvjp(lambda x, weights: (form(x, weights), (x, weights)), backward)
    return product


_training_plain = _with_gradient(plain)
_training_on_cpu = _with_gradient(_on_cpu, _weights_gradient_on_cpu)
_training_on_gpu = _with_gradient(_on_gpu)
