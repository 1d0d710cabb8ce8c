"""The fused learner against the XLA path.

Without a GPU there are three checks. The kernel lowers for CUDA. Its body gives XLA's numbers in Pallas's interpreter,
free of races. And the loads and stores in PTX, which the interpreter replaces, reach the right bytes when evaluated
for each thread. None of them runs the hardware's swizzles, fences or asynchrony: the tests for a Hopper GPU do.
"""

import multiprocessing
import re
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_same
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.interpreters import mlir
from jax.sharding import Mesh, PartitionSpec
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith

from jaxdqn import networks
from jaxdqn.agent import pieces
from jaxdqn.agent.network import Network
from jaxdqn.backend.kernels.plan import Plan
from jaxdqn.backend.kernels.tiles import Matrix
from jaxdqn.dqn import DQN
from jaxdqn.errors import UsageError
from jaxdqn.loops.fused import make_fit, unsupported
from jaxdqn.replay import Batch
from jaxdqn.settings.config import Config

BOOK = Plan(batch=200, inputs=64, first=150, second=100, actions=4)
SMALL = Plan(batch=64, inputs=4, first=64, second=64, actions=2)
ODD = Plan(batch=77, inputs=67, first=131, second=65, actions=3)
TINY = Plan(batch=1, inputs=1, first=1, second=1, actions=1)
WIDE = Plan(batch=33, inputs=10, first=70, second=256, actions=70)
FULL = Plan(batch=448, inputs=6, first=190, second=64, actions=3)  # All the shared memory that is allowed.

needs_hopper = pytest.mark.skipif(
    getattr(jax.devices()[0], "compute_capability", None) != "9.0", reason="needs a Hopper GPU (H100, H200)"
)


class Problem:
    """Random runs, each with its own weights, rate and batches, and the two ways to train them."""

    def __init__(self, plan, runs=1, updates=1, interpret=False, **settings):
        hidden, rng = (plan.first, plan.second), np.random.default_rng(0)
        self.config = Config(batch_size=plan.batch, hidden=hidden, precision="bfloat16", **settings)
        self.dqn = DQN(self.config)
        self.state, self.dqn.network = (
            self.dqn.init(jax.random.key(0)),
            Network(networks.make_network("mlp", plan.actions, hidden, dtype=jnp.bfloat16)),
        )
        self.fused = make_fit(self.config, np.zeros(plan.inputs), plan.actions, interpret=interpret)

        def normal(*shape):
            return rng.normal(size=(runs, *shape)).astype(np.float32)

        obs, rows = normal(updates, plan.batch, plan.inputs), (runs, updates, plan.batch)
        shapes = jax.eval_shape(self.dqn.network.init, jax.random.key(0), obs[0, 0])
        if plan.inputs % 2 and plan.inputs > 1:  # Some observations are pytrees, with leaves of any rank.
            obs = {"rest": obs[..., 1:, None], "first": obs[..., 0]}
        params = jax.tree.map(lambda leaf: normal(*leaf.shape) / np.float32(leaf.shape[0] ** 0.5), shapes)
        hyper = {"learning_rate": np.linspace(1e-3, 3e-3, runs, dtype=np.float32)}
        opt_state = jax.eval_shape(jax.vmap(pieces.make_optimizer(self.config, None)(hyper).init), params)
        opt_state = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), opt_state)
        weight = (rng.uniform(0.2, 1, rows) * (rng.uniform(size=rows) > 0.2)).astype(np.float32)
        weight[..., -1] = 1
        action = rng.integers(plan.actions, size=rows, dtype=np.int32)
        batches = Batch(obs, action, None, None, None, weight, None, None)
        self.arguments = (params, opt_state, batches, 2 * normal(updates, plan.batch), hyper)

    def xla(self, params, opt_state, batch, targets, hyper):
        state = self.state._replace(params=params, opt_state=opt_state, hyper=self.state.hyper | hyper)
        fitted = self.dqn.fit(state, batch, targets, state.key)
        return fitted.params, fitted.opt_state, self.dqn.loss(params, state, batch, targets, state.key).q

    @staticmethod
    def training(fit):
        def train(params, opt_state, batches, targets, hyper):
            def update(state, rows):
                *state, q = fit(*state, *rows, hyper)
                return tuple(state), q

            return jax.lax.scan(update, (params, opt_state), (batches, targets))

        return jax.vmap(train)

    def assert_agreement(self, *, gradients=0.02, steps=0.05):
        """Compares each array of each run by its relative error. Adam's first moment shows the gradients."""
        results = [jax.device_get(jax.jit(self.training(fit))(*self.arguments)) for fit in (self.fused, self.xla)]
        assert jax.tree.structure(results[0]) == jax.tree.structure(results[1])

        def parts(result):
            (params, (adam, schedule)), q = result
            change = jax.tree.map(np.subtract, params, self.arguments[0])
            return {"q": q, "mu": adam.mu, "nu": adam.nu, "change": change, "counts": (adam.count, schedule.count)}

        limits = {"q": gradients / 2, "mu": gradients, "nu": 2 * gradients, "change": steps, "counts": 0}

        def check(path, actual, expected):
            assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
            for ours, theirs in zip(actual, expected, strict=True):
                error, size = np.linalg.norm(ours - theirs), np.linalg.norm(theirs)
                assert error <= limits[path[0].key] * size, f"{jax.tree_util.keystr(path)} is off by {error / size:.2%}"

        jax.tree.map_with_path(check, *map(parts, results))


# What is supported.


@pytest.mark.parametrize(
    "setting",
    [
        {"network": "linear"},
        {"network": "mine:network"},
        {"hidden": (64,)},
        {"hidden": (64, 64, 64)},
        {"hidden": (64, 257)},
        {"hidden": (1024, 64)},
        {"dueling": True},
        {"layer_norm": True},
        {"optimizer": "rmsprop"},
        {"max_grad_norm": 10.0},
        {"loss": "mine:loss"},
        {"precision": "float32"},
        {"batch_size": 513},
    ],
    ids=str,
)
def test_a_refusal_names_the_setting(setting):
    [name], config, obs = setting, Config(precision="auto"), np.zeros(4)
    assert unsupported(config, obs, 2) is None
    assert name in unsupported(config.replace(**setting), obs, 2)
    with pytest.raises(UsageError, match=name):
        make_fit(config.replace(**setting), obs, 2)


def test_every_leaf_of_an_observation_counts_towards_its_size():
    config = Config(precision="bfloat16")
    assert unsupported(config, {"board": np.zeros((16, 16))}, 2) is None
    assert "observation size is 257" in unsupported(config, {"board": np.zeros((16, 16)), "clock": np.zeros(())}, 2)
    assert "action count is 300" in unsupported(config, np.zeros(4), 300)


# Lowering for CUDA.


def assert_one_launch_in_place(function, *arguments):
    text = jax.jit(function).trace(*arguments).lower(lowering_platforms=("cuda",)).as_text()
    assert text.count("custom_call @mosaic_gpu") == 1
    assert text.count("#stablehlo.output_operand_alias") == 3 * 6 + 1  # Six arrays with two moments each, and q.
    return text


def first_update(problem):
    params, opt_state, *rows, hyper = problem.arguments
    return params, opt_state, *jax.tree.map(lambda array: array[:, 0], rows), hyper


@pytest.mark.parametrize("plan", [BOOK, SMALL, TINY, FULL], ids=["book", "small", "tiny", "full"])
def test_one_run_lowers(plan):
    problem = Problem(plan)
    assert_one_launch_in_place(problem.fused, *jax.tree.map(lambda array: array[0], first_update(problem)))


def sharded_training(problem, *, check_vma):
    mesh, runs = Mesh(jax.devices()[:1], ("runs",)), PartitionSpec("runs")
    return jax.shard_map(problem.training(problem.fused), mesh=mesh, in_specs=runs, out_specs=runs, check_vma=check_vma)


@pytest.mark.parametrize("plan", [BOOK, SMALL, ODD], ids=["book", "small", "odd"])
def test_runs_lower_inside_scan_and_shard_map(plan):
    problem = Problem(plan, runs=3, updates=2, loss="huber")
    assert_one_launch_in_place(sharded_training(problem, check_vma=False), *problem.arguments)


def test_a_checked_shard_map_is_refused_with_the_way_out():
    problem = Problem(TINY)
    with pytest.raises(UsageError, match="check_vma=False"):
        jax.eval_shape(sharded_training(problem, check_vma=True), *problem.arguments)


def test_nested_vmaps_share_one_launch():
    problem = Problem(WIDE, runs=3)
    *arguments, _ = first_update(problem)
    sweep = jax.vmap(lambda rate: jax.vmap(lambda *run: problem.fused(*run, {"learning_rate": rate}))(*arguments))
    assert "tensor<15x70x256xf32>" in assert_one_launch_in_place(sweep, np.ones(5, np.float32))


# The kernel's body in the interpreter.


def test_interpreted_runs_follow_xla_through_a_schedule():
    # Three updates make the whole run, so the rate falls fast; a large epsilon makes its place in the formula show.
    settings = {"learning_rate_decay": "linear", "steps": 1003, "optimizer_epsilon": 1e-2, "loss": "huber"}
    plan = Plan(batch=20, inputs=5, first=19, second=70, actions=3)
    Problem(plan, runs=2, updates=3, interpret=True, **settings).assert_agreement(steps=0.02)


def interpret_all_warpgroups():
    from jax._src.pallas.mosaic_gpu.interpret import gpu_callbacks

    for plan in (BOOK, ODD._replace(actions=66)):
        Problem(plan, interpret=plgpu.InterpretGPUParams(detect_races=True)).assert_agreement(steps=0.1)
        assert not gpu_callbacks.get_races().races_found


def test_interpreted_warpgroups_agree_with_xla_and_do_not_race(monkeypatch):
    # Each warpgroup blocks one of XLA's threads, whose number is fixed when a process starts JAX.
    monkeypatch.setenv("PJRT_NPROC", "8")
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        pool.apply_async(interpret_all_warpgroups).get(timeout=300)


# The loads and stores in PTX.

THREAD = np.arange(128)
ARITHMETIC = {
    "addi": np.add,
    "muli": np.multiply,
    "divui": np.floor_divide,
    "remui": np.remainder,
    "andi": np.bitwise_and,
}


def run_warpgroup(block, memory, values):
    """Evaluates the operations of `block` for 128 threads on float32 `memory`, adding their results to `values`."""
    for operation in block.operations:
        name, text = operation.operation.name.split(".")[1], str(operation)
        operands = [values[operand] for operand in operation.operands]
        if name == "inline_asm":
            offset = int(re.search(r"\+(\d+)\]", text)[1])
            inside, address, *stored = operands
            address, count = address[inside] + offset, 2 if ".v2." in text else 1
            assert (address % (4 * count) == 0).all() and (address >= 0).all()
            result = np.zeros((count, 128))
            for element in range(count):
                if stored:
                    memory[address // 4 + element] = stored[element][inside]
                else:
                    result[element, inside] = memory[address // 4 + element]
            result = result.squeeze()
        elif name == "constant":
            result = np.full(128, operation.attributes["value"].value)
        elif name in ("thread_id", "block_dim"):
            along_x = {"thread_id": (0, THREAD + 256), "block_dim": (1, 384)}  # The third warpgroup of three.
            result = along_x[name][bool(re.search(rf"{name} +x", text))]
        elif name == "cmpi":
            assert "slt" in text
            result = operands[0] < operands[1]
        elif name == "broadcast":
            result = np.stack(operands * 2)
        elif name == "extractvalue":
            result = operands[0][operation.attributes["position"][0]]
        elif name == "extractelement":
            result = operands[0][operands[1][0]]
        elif name == "insertelement":
            result = operands[0].copy()
            result[operands[2][0]] = operands[1]
        elif name in ("index_cast", "index_castui", "extui"):
            [result] = operands
        else:
            result = ARITHMETIC[name](*operands)
        values.update(dict.fromkeys(operation.results, result))


def in_registers(tile):
    """(registers, 2, threads): the layout of a `wgmma` accumulator, as the PTX manual gives it."""
    rows, columns = THREAD // 32 * 16 + THREAD % 32 // 4, THREAD % 4 * 2
    steps = np.ndindex(tile.shape[1] // 8, 2)
    return np.array([[tile[rows + 8 * half, columns + 8 * group + i] for i in (0, 1)] for group, half in steps])


@pytest.mark.parametrize(
    ("shape", "start", "view"),
    [
        ((150, 100), (64, 32), {}),
        ((150, 100), (128, 88), {}),
        ((67, 131), (64, 120), {}),
        ((67, 131), (128, 56), {"transposed": True}),
        ((4, 150), (128, 0), {"transposed": True}),
        ((1, 150), (128, 0), {"transposed": True}),
        ((1, 100), (0, 88), {}),
        ((1, 150), (0, 144), {"repeated": True}),
        ((1, 3), (0, 0), {"repeated": True}),
    ],
    ids=str,
)
@pytest.mark.parametrize("known_start", [False, True])
def test_a_tile_reaches_its_own_elements_and_no_others(shape, start, view, known_start):
    width, size = 16, shape[0] * shape[1]
    memory = np.arange(1.0, 3 * size + 1)  # Three runs, of which ours is the second.
    seen = memory[size : 2 * size].reshape(shape)
    seen = seen.T if "transposed" in view else seen.repeat(64, 0) if "repeated" in view else seen
    expected = np.pad(seen, ((0, 64), (0, width)))[start[0] :, start[1] :][:64, :width]
    window = Matrix(SimpleNamespace(shape=shape), **view).window(*(start if known_start else (None, None)), width)

    with mlir.make_ir_context(), ir.Location.unknown():
        module, values = ir.Module.create(), {}
        with ir.InsertionPoint(module.body):
            base = arith.constant(ir.IntegerType.get_signless(64), 4 * size)
            row, column = (arith.constant(ir.IntegerType.get_signless(32), number) for number in start)
            tile = window.emit_load(base, row, column)
            if "repeated" not in view:
                # Moved on by one run, a store of what was loaded copies the tile.
                window.emit_store(arith.addi(base, base), row, column, tile)
        after = memory.copy()
        run_warpgroup(module.body, after, values)
        np.testing.assert_array_equal([values[register] for register in tile.registers.flat], in_registers(expected))
    if "repeated" not in view:
        copied = expected[expected > 0]
        memory[copied.astype(int) - 1 + size] = copied
    np.testing.assert_array_equal(after, memory)


# On the hardware. With a tiny epsilon, Adam's first steps follow the gradient's sign, which rounding flips near zero.

GPU_PLANS = pytest.mark.parametrize(
    "plan", [BOOK, SMALL, ODD, TINY, WIDE, FULL, Plan(128, 256, 100, 30, 18), Plan(50, 8, 500, 33, 5)], ids=str
)


@needs_hopper
@GPU_PLANS
@pytest.mark.parametrize("loss", ["squared", "huber"])
def test_gradients_match_xla_on_the_gpu(plan, loss):
    Problem(plan, runs=3, loss=loss, optimizer_epsilon=1e-3).assert_agreement()


@needs_hopper
@GPU_PLANS
def test_sequences_of_updates_match_xla_on_the_gpu(plan):
    problem = Problem(plan, runs=3, updates=20, learning_rate_decay="cosine", steps=1030, optimizer_epsilon=1e-2)
    # Differences grow: XLA ends up to 13% from itself when its first weights are nudged by one part in 100,000.
    problem.assert_agreement(gradients=0.25, steps=0.15)


@needs_hopper
def test_a_run_on_the_gpu_does_not_depend_on_the_others():
    problem = Problem(ODD, runs=300, updates=3)  # More blocks than a chip holds at once.
    train = jax.jit(problem.training(problem.fused))
    alone, together = train(*jax.tree.map(lambda runs: runs[-1:], problem.arguments)), train(*problem.arguments)
    jax.tree.map(lambda one, many: assert_same(one[0], many[-1], 1e-5), alone, together)
