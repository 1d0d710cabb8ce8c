"""Unpadded convolutions as matrix products. Inside a loop, XLA's own are many times slower on a CPU.

Images are (batch, height, width, channels). `blocks` turns a strided convolution into one of stride 1, whose window is
`span` x `span` pixels. Its taps are numbered row by row.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxdqn.backend import machine, products
from jaxdqn.backend.cpu_forms import materialize, transpose

_FEW_CHANNELS = 16
_TERM_COST = 1.75  # Of writing one number of the shifted sums' terms, against one of the windows.


def blocks(images: Array, size: int, *, channels_first: bool = False) -> Array:
    """Each `size` x `size` block as one pixel, with channels ordered (row, column, channel). Remainders are dropped."""
    if channels_first:
        batch, channels, height, width = images.shape
        whole = materialize(images)[:, :, : height // size * size, : width // size * size]
        moved = transpose(whole.reshape(batch, channels, -1, size, width // size, size), 0, 2, 4, 3, 5, 1)
    elif size > 1:
        batch, height, width, channels = images.shape
        whole = materialize(images)[:, : height // size * size, : width // size * size]
        moved = transpose(whole.reshape(batch, -1, size, width // size, size * channels), 0, 1, 3, 2, 4)
    else:
        return images
    return moved.reshape(batch, height // size, width // size, -1)


def convolve(images: Array, weights: Array, bias: Array, span: int, *, training: bool) -> Array:
    """float32 (batch, rows, columns, filters), for `weights` (taps * channels, filters). See `products.fastest`."""
    (batch, height, width, channels), filters = images.shape, len(bias)
    images, matmul = materialize(images.astype(weights.dtype)), products.fastest(weights.dtype, training=training)
    rows, columns = height - span + 1, width - span + 1
    if machine.on_cpu() and _TERM_COST * height * width * filters < rows * columns * channels:
        # Every pixel times every tap: with few filters, that is less to write than the windows are.
        by_tap = transpose(weights.reshape(span**2, channels, filters)[::-1], 1, 0, 2).reshape(channels, -1)
        terms = matmul(images.reshape(-1, channels), by_tap).reshape(batch, height, width, span**2, filters)
        return (_training_shifted_sum if training else _shifted_sum)(terms, span) + bias[None, None, None]
    windows = (_training_windows if training else _windows)(images, span)
    if training and machine.on_gpu():  # Triton cannot join the slices inside the weights' gradient, whose sum is split.
        windows = jax.lax.optimization_barrier(windows)
    y = matmul(windows.reshape(-1, len(weights)), weights)
    if machine.on_cpu():  # Rows of a few filters are too short for its vector loops.
        y, bias = y.reshape(batch, -1), materialize(jnp.tile(bias, len(y) // batch))
    return (y + bias[None]).reshape(batch, rows, columns, filters)


def _taps(span: int) -> list[tuple[int, int]]:
    return [divmod(number, span) for number in range(span**2)]


def _under(images: Array, tap: tuple[int, int], span: int) -> Array:
    """The pixel that `tap` sees in each window."""
    (i, j), height, width = tap, *images.shape[1:3]
    return images[:, i : i + height - span + 1, j : j + width - span + 1]


def _windows(images: Array, span: int) -> Array:
    """(batch, rows, columns, taps * channels)."""
    batch, height, width, channels = images.shape
    if channels >= _FEW_CHANNELS and not machine.on_cpu():
        return jnp.concatenate([_under(images, tap, span) for tap in _taps(span)], -1)
    # Slices would copy a few numbers at a time. This gathers each row of a window whole.
    row, column, within = np.ogrid[: height - span + 1, : width - span + 1, :span]
    starts = ((row + within) * width + column) * channels
    zero = 0 * images[0, 0, 0, 0].astype(jnp.int32)  # A gather is slow under vmap unless its indices are batched too.
    rows = jax.lax.gather(
        images.reshape(-1),
        (zero + jnp.arange(batch)[:, None] * images[0].size + starts.reshape(1, -1)).reshape(-1, 1),
        jax.lax.GatherDimensionNumbers(offset_dims=(1,), collapsed_slice_dims=(), start_index_map=(0,)),
        slice_sizes=(span * channels,),
        mode="promise_in_bounds",
    )
    return materialize(rows).reshape(batch, *starts.shape[:2], -1)


def _windows_gradient(grad: Array, span: int) -> Array:
    by_tap = grad.reshape(*grad.shape[:3], span**2, -1)
    first, *rest = (
        jnp.pad(by_tap[..., number, :], ((0, 0), (i, span - 1 - i), (j, span - 1 - j), (0, 0)))
        for number, (i, j) in enumerate(_taps(span))
    )
    return materialize(sum(rest, first))


def _shifted_sum(terms: Array, span: int) -> Array:
    """(batch, height, width, taps, filters), the last tap first -> (batch, rows, columns, filters)."""
    first, *rest = (_under(terms, tap, span)[..., -1 - number, :] for number, tap in enumerate(_taps(span)))
    return sum(rest, first)


def _shifted_sum_gradient(grad: Array, span: int) -> Array:
    spread = _windows(materialize(jnp.pad(grad, ((0, 0), (span - 1,) * 2, (span - 1,) * 2, (0, 0)))), span)
    return spread.reshape(*spread.shape[:3], span**2, -1)


def _with_gradient(linear: Callable[[Array, int], Array], gradient: Callable[[Array, int], Array]) -> Any:
    """JAX's own gradients of these are scatters, and sums of large arrays that are mostly zeros."""
    function = jax.custom_vjp(linear, nondiff_argnums=(1,))
    function.defvjp(lambda x, span: (linear(x, span), None), lambda span, _, grad: (gradient(grad, span),))
    return function


_training_windows = _with_gradient(_windows, _windows_gradient)
_training_shifted_sum = _with_gradient(_shifted_sum, _shifted_sum_gradient)
