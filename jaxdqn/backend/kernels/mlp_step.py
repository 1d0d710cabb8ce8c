"""The Mosaic GPU kernel: forward pass, backward pass and Adam for a two-hidden-layer ReLU network, a block per run.

A block works in four phases with a barrier between them. In each, its warpgroups share out tiles of 64: rows of the
batch going forward, and a layer's units going backward. So one warpgroup sums each gradient in registers and applies
it from there, and no gradient of a weight reaches memory. Padded units have zero weights, and padded rows zero scale.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxdqn.backend.kernels.plan import TILE, Plan, padded
from jaxdqn.backend.kernels.products import TensorCores
from jaxdqn.backend.kernels.tiles import Matrix, Start

FIRST_DECAY, SECOND_DECAY = 0.9, 0.999  # Adam's, as in optax.
_NOT_ZERO = 1e-37
_ADAM_WIDTH = 32  # Columns updated at once; weights and moments then take 48 registers.


class Trained(NamedTuple):
    """A kernel (inputs, outputs) or a bias (1, outputs), with Adam's moments."""

    value: Any
    mu: Any
    nu: Any


class Layer(NamedTuple):
    kernel: Trained
    bias: Trained


class Inputs(NamedTuple):
    """What one update reads. The batch and the observations are padded with zeros to whole tiles."""

    obs: Any  # bfloat16 (batch, inputs)
    action: Any  # int32 (batch,)
    target: Any  # (batch,)
    scale: Any  # (batch,): the loss's gradient in a row's Q-value, per unit of error.
    adam: Any  # (2,): the rate over the first moment's bias correction, and 1 over the second's.


@dataclasses.dataclass(frozen=True)
class Block:
    """One warpgroup's view of its run."""

    plan: Plan
    huber: bool
    epsilon: float
    layers: tuple[Layer, ...]  # Of `Matrix`.
    inputs: Inputs
    q: Any
    shared: dict[str, Any]  # See `Plan.shared_shapes`.
    cores: TensorCores
    warpgroup: Array
    warpgroups: int

    def update(self, obs_arrived: Any, phase_done: Any) -> None:
        def end_phase() -> None:
            plgpu.commit_smem()
            plgpu.barrier_arrive(phase_done)
            plgpu.barrier_wait(phase_done)

        @pl.when(self.warpgroup == 0)
        def _() -> None:
            plgpu.copy_gmem_to_smem(self.inputs.obs, self.shared["obs"], obs_arrived)
            for layer in self.layers:
                layer.bias.value.prefetch()

        self._share_out(self.plan.first, self._load_hidden_kernels)
        self._share_out(self.plan.second, self._load_output_kernel)
        end_phase()
        # The moments are most of what is read. They travel while the forward pass runs.
        pl.when(self.warpgroup == self.warpgroups - 1)(self._prefetch_moments)
        plgpu.barrier_wait(obs_arrived)
        self._share_out(self.plan.batch, self._forward)
        end_phase()
        self._share_out(self.plan.second, self._backward_second_units)
        pl.when(self.warpgroup == self.warpgroups - 1)(self._fit_output_bias)
        end_phase()
        self._share_out(self.plan.first, self._backward_first_units)

    def _share_out(self, size: int, work: Callable[[Array], None]) -> None:
        """Calls `work` with the start of each tile that falls to this warpgroup."""
        pl.loop(self.warpgroup, padded(size) // TILE, step=self.warpgroups)(lambda tile: work(tile * TILE))

    def _load_hidden_kernels(self, unit: Array) -> None:
        first = _transposed(self.layers[0].kernel).value.load(unit, 0, padded(self.plan.inputs))
        second = self.layers[1].kernel.value.load(unit, 0, padded(self.plan.second))
        self.shared["first_kernel"][_tile(unit)] = first.astype(jnp.bfloat16)
        self.shared["second_kernel"][_tile(unit)] = second.astype(jnp.bfloat16)

    def _load_output_kernel(self, unit: Array) -> None:
        kernel = self.layers[2].kernel.value.load(unit, 0, padded(self.plan.actions))
        self.shared["output_kernel"][_tile(unit)] = kernel.astype(jnp.bfloat16)

    def _prefetch_moments(self) -> None:
        for layer in reversed(self.layers):
            for trained in layer:
                trained.mu.prefetch()
                trained.nu.prefetch()

    def _forward(self, row: Array) -> None:
        """For 64 rows: the second layer's activations, the Q-values taken, and the loss's gradient in them."""
        plan, shared, rows = self.plan, self.shared, _tile(row)
        first_bias, second_bias, output_bias = (_repeated(layer.bias.value) for layer in self.layers)

        def through_first_units(unit: Array) -> tuple[Any, Any]:
            bias = first_bias.load(0, unit, TILE)
            first = self.cores.product(shared["obs"].at[rows], _flip(shared["first_kernel"].at[_tile(unit)]))
            return _relu(first + bias), shared["second_kernel"].at[_tile(unit)]

        width = padded(plan.second)
        second = _relu(
            self.cores.sum_of_products(plan.first, width, through_first_units) + second_bias.load(0, 0, width)
        )
        shared["second"][rows] = second
        q = self.cores.product(second, shared["output_kernel"]) + output_bias.load(0, 0, padded(plan.actions))

        def per_row(ref: Any) -> Array:
            values = plgpu.load(ref.at[rows], layout=plgpu.Layout.WGMMA.reduce(1), optimized=False)
            return _across(values, q.shape[1])

        taken = plgpu.broadcasted_iota(jnp.int32, q.shape, 1, layout=plgpu.Layout.WGMMA) == per_row(self.inputs.action)
        self.q[rows] = jnp.where(taken, q, 0.0).sum(1)
        error = q - per_row(self.inputs.target)
        if self.huber:
            error = jnp.minimum(jnp.maximum(error, -1.0), 1.0)
        shared["q_gradient"][rows] = jnp.where(taken, error * per_row(self.inputs.scale), 0.0).astype(jnp.bfloat16)

    def _backward_second_units(self, unit: Array) -> None:
        """For 64 units of the second layer: fits their bias and their outgoing weights, and leaves their gradient."""
        shared, units = self.shared, _tile(unit)
        second, q_gradient = shared["second"], shared["q_gradient"]
        outgoing = self.cores.product(_flip(second.at[:, units]), q_gradient)
        self._adam(self.layers[2].kernel, unit, 0, outgoing, self.plan.actions)

        @pl.loop(0, padded(self.plan.batch) // TILE)
        def _(tile: Array) -> None:
            rows = _tile(tile * TILE)
            gradient = self.cores.product(q_gradient.at[rows], _flip(shared["output_kernel"].at[units]))
            active = second[rows, units].astype(jnp.float32) > 0
            second[rows, units] = jnp.where(active, gradient, 0.0).astype(jnp.bfloat16)

        plgpu.commit_smem()
        bias = self.cores.sum_of_products(self.plan.batch, TILE, lambda row: (_ones(), second.at[_tile(row), units]))
        self._adam(self.layers[1].bias, 0, unit, bias, TILE)

    def _fit_output_bias(self) -> None:
        plan, q_gradient = self.plan, self.shared["q_gradient"]
        bias = self.cores.sum_of_products(
            plan.batch, padded(plan.actions), lambda row: (_ones(), q_gradient.at[_tile(row)])
        )
        self._adam(self.layers[2].bias, 0, 0, bias, plan.actions)

    def _backward_first_units(self, unit: Array) -> None:
        """For 64 units of the first layer: fits their outgoing weights, their incoming weights and their bias.

        Their activations are computed again, transposed: keeping them would take too much shared memory.
        """
        plan, shared, units = self.plan, self.shared, _tile(unit)
        obs, second_gradient = shared["obs"], shared["second"]
        kernel, bias = map(_transposed, self.layers[0])
        biases = _across(bias.value.load(unit, 0, 8).sum(1), TILE)  # All but the first column is zero.

        def before_relu(row: Array) -> Array:
            return self.cores.product(shared["first_kernel"].at[units], _flip(obs.at[_tile(row)])) + biases

        outgoing = self.cores.sum_of_products(
            plan.batch, padded(plan.second), lambda row: (_relu(before_relu(row)), second_gradient.at[_tile(row)])
        )
        self._adam(self.layers[1].kernel, unit, 0, outgoing, plan.second)

        def sum_incoming(total: Any) -> tuple[Array, Array]:
            def add_rows(tile: Array, bias_gradient: Array) -> Array:
                row = tile * TILE
                active = before_relu(row) > 0
                gradient = self.cores.product(shared["second_kernel"].at[units], _flip(second_gradient.at[_tile(row)]))
                gradient = jnp.where(active, gradient, 0.0)
                self.cores.accumulate(total, gradient.astype(jnp.bfloat16), obs.at[_tile(row)])
                return bias_gradient + gradient.sum(1)

            zeros = plgpu.layout_cast(jnp.zeros(TILE, jnp.float32), plgpu.Layout.WGMMA.reduce(1))
            bias_gradient = lax.fori_loop(0, padded(plan.batch) // TILE, add_rows, zeros)
            return total[...], bias_gradient

        incoming, bias_gradient = pl.run_scoped(sum_incoming, plgpu.ACC((TILE, padded(plan.inputs)), jnp.float32))
        self._adam(kernel, unit, 0, incoming, plan.inputs)
        self._adam(bias, unit, 0, _across(bias_gradient, 8), 1)

    def _adam(self, trained: Trained, row: Start, column: Start, gradient: Array, columns: int) -> None:
        """Steps the tile at `row` and `column`. Columns of `gradient` after the first `columns` are padding."""
        rate, correction = self.inputs.adam[0], self.inputs.adam[1]
        columns = -(-columns // 8) * 8
        for start in range(0, columns, _ADAM_WIDTH):
            part = gradient[:, start : min(start + _ADAM_WIDTH, columns)]
            value, mu, nu = (matrix.load(row, column + start, part.shape[1]) for matrix in trained)
            mu = FIRST_DECAY * mu + (1 - FIRST_DECAY) * part
            nu = SECOND_DECAY * nu + (1 - SECOND_DECAY) * (part * part)
            # The reciprocal root is one instruction, where a division is many.
            variance = nu * correction
            root = lax.rsqrt(variance * lax.rsqrt(variance + _NOT_ZERO) + self.epsilon)
            for matrix, tile in zip(trained, (value - rate * (mu * root * root), mu, nu), strict=True):
                matrix.store(row, column + start, tile)


def _tile(start: Array) -> Any:
    return pl.ds(start, TILE)


def _flip(ref: Any) -> Any:
    return ref.transpose((1, 0))


def _transposed(trained: Trained) -> Trained:
    return Trained(*(dataclasses.replace(matrix, transposed=True) for matrix in trained))


def _repeated(bias: Matrix) -> Matrix:
    return dataclasses.replace(bias, repeated=True)


def _relu(x: Array) -> Array:
    return jnp.maximum(x, 0.0).astype(jnp.bfloat16)


def _ones() -> Array:
    """A left operand that puts the column sums of the right one in every row."""
    return plgpu.layout_cast(jnp.ones((TILE, TILE), jnp.bfloat16), plgpu.Layout.WGMMA)


def _across(per_row: Array, width: int) -> Array:
    return plgpu.layout_cast(lax.broadcast_in_dim(per_row, (TILE, width), [0]), plgpu.Layout.WGMMA)
