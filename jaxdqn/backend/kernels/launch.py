"""Launches the kernel with one block for each run, however many `vmap`s the runs come from."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxdqn.backend.kernels.interpreted import PaddedMatrix, staged_wgmma
from jaxdqn.backend.kernels.mlp_step import Block, Inputs, Layer
from jaxdqn.backend.kernels.plan import TILE, Plan, padded
from jaxdqn.backend.kernels.products import TensorCores
from jaxdqn.backend.kernels.tiles import Matrix

Layers = tuple[Layer, ...]

_RUN, _WARPGROUP = "fused_run", "fused_warpgroup"


def update_run(layers: Layers, inputs: Inputs, **settings: Any) -> tuple[Layers, Array]:
    """One run's new layers and its padded Q-values. `settings` are those of `_launch`."""

    @jax.custom_batching.custom_vmap
    def update_runs(layers: Layers, inputs: Inputs) -> tuple[Layers, Array]:
        return _launch(layers, inputs, **settings)

    @update_runs.def_vmap
    def _(size: int, batched: Any, *operands: Any) -> tuple[Any, Any]:
        def merge(is_batched: bool, runs: Array) -> Array:
            runs = runs if is_batched else jnp.broadcast_to(runs, (size, *runs.shape))
            return runs.reshape(-1, *runs.shape[2:])

        results = update_runs(*jax.tree.map(merge, tuple(batched), operands))
        results = jax.tree.map(lambda runs: runs.reshape(size, -1, *runs.shape[1:]), results)
        return results, jax.tree.map(lambda _: True, results)

    results = update_runs(*jax.tree.map(lambda array: array[None], (layers, inputs)))
    return jax.tree.map(lambda runs: runs.squeeze(0), results)


def pad_to_tiles(array: Array, first_axis: int = 0) -> Array:
    """Pads the axes from `first_axis` on with zeros."""
    return jnp.pad(array, [(0, padded(size) - size if i >= first_axis else 0) for i, size in enumerate(array.shape)])


def _launch(
    layers: Layers, inputs: Inputs, *, plan: Plan, huber: bool, epsilon: float, interpret: Any
) -> tuple[Layers, Array]:
    """Every array has a leading axis of runs."""
    # Interpreted warpgroups wait for each other on XLA's threads, and hang where there are too few.
    warpgroups = 1 if interpret is True else plan.warpgroups
    swizzled = (plgpu.TilingTransform((8, TILE)), plgpu.SwizzleTransform(128))  # type: ignore[abstract]
    scratch: dict[str, Any] = {
        name: plgpu.SMEM(shape, jnp.bfloat16, transforms=swizzled) for name, shape in plan.shared_shapes.items()
    }
    scratch |= {"obs_arrived": plgpu.Barrier(), "phase_done": plgpu.Barrier(num_arrivals=warpgroups)}
    matrix, stored = Matrix, layers
    if interpret:
        matrix, stored = PaddedMatrix, jax.tree.map(functools.partial(pad_to_tiles, first_axis=1), layers)
        scratch["staging"] = plgpu.SMEM((warpgroups, TILE, padded(max(plan))), jnp.bfloat16)

    def update_block(refs: Layers, *operands: Any, obs_arrived: Any, phase_done: Any, **shared: Any) -> None:
        run, warpgroup = lax.axis_index(_RUN), lax.axis_index(_WARPGROUP)
        *own_inputs, q = (ref.at[run] for ref in operands)
        wgmma = functools.partial(staged_wgmma, shared["staging"].at[warpgroup]) if interpret else plgpu.wgmma
        Block(
            plan=plan,
            huber=huber,
            epsilon=epsilon,
            layers=jax.tree.map(lambda ref: matrix(ref.at[run]), refs),
            inputs=Inputs(*own_inputs),
            q=q,
            shared=shared,
            cores=TensorCores(wgmma),
            warpgroup=warpgroup,
            warpgroups=warpgroups,
        ).update(obs_arrived, phase_done)

    def update_in_place(refs: tuple[Layers, Any]) -> None:
        layers, q = refs

        def fused_fit(*operands: Any, **scratch: Any) -> None:
            update_block(layers, *operands, q, **scratch)

        plgpu.kernel(
            fused_fit,
            scratch_types=scratch,
            grid=q.shape[:1],
            grid_names=(_RUN,),
            num_threads=warpgroups,
            thread_name=_WARPGROUP,
            # Every layout is spelt out, so the slower lowering that infers them is not needed.
            compiler_params=plgpu.CompilerParams(approx_math=True, lowering_semantics=plgpu.LoweringSemantics.Lane),
            interpret=plgpu.InterpretGPUParams() if interpret is True else interpret,
        )(*inputs)

    stored, q = pl.run_state(update_in_place)((stored, lax.empty(inputs.target.shape, jnp.float32)))
    return jax.tree.map(lambda new, old: new[:, : old.shape[1], : old.shape[2]], stored, layers), q
