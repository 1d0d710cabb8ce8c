"""Memory, clusters and accelerators, as far as a CPU can stand in for them."""

import re
import subprocess
from pathlib import Path
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import all_params, assert_same, assert_same_curves, stand_in, tiny

import jaxdqn
from jaxdqn.backend import hosts, machine
from jaxdqn.experiment import devices, evaluator, learners, memory, runners
from jaxdqn.experiment.devices import size_of
from jaxdqn.experiment.timing import Program
from jaxdqn.loops import fused
from jaxdqn.settings.presets import PRESETS

ROOT = Path(__file__).parents[1]
OUT_OF_MEMORY = jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory while trying to allocate 9 bytes")


@pytest.mark.parametrize(
    ("own", "limits"),
    [
        ("0::/slurm/job_7/step_0/task_0", {"slurm/job_7/memory.max": "5000000000", "slurm/cpu.max": "100000 100000"}),
        (
            "4:memory:/slurm/job_7/step_0\n3:cpu,cpuacct:/job",
            {
                "memory/slurm/job_7/memory.limit_in_bytes": "5000000000",
                "cpu,cpuacct/job/cpu.cfs_quota_us": "50000",
                "cpu,cpuacct/job/cpu.cfs_period_us": "100000",
            },
        ),
    ],
    ids=["version 2", "version 1"],
)
def test_a_jobs_limits_are_found_above_the_tasks_own_cgroup(own, limits, tmp_path, monkeypatch):
    for name, text in (limits | {"own": own, "memory.max": "max"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(machine, "_CGROUPS", tmp_path)
    monkeypatch.setattr(machine, "_OWN_CGROUP", tmp_path / "own")
    monkeypatch.setattr(machine.psutil, "virtual_memory", lambda: SimpleNamespace(available=10**12))
    monkeypatch.setattr(
        machine.psutil, "Process", lambda: SimpleNamespace(memory_info=lambda: SimpleNamespace(rss=10**9))
    )
    assert (machine.free_memory(), machine.usable_cpus()) == (4 * 10**9, 1)


@pytest.mark.parametrize(
    ("stats", "free"), [({"bytes_limit": 90, "bytes_in_use": 20}, 70), ({"bytes_in_use": 0}, 80), (None, 80)]
)
def test_an_allocator_need_not_report_a_limit(stats, free, monkeypatch):
    device = SimpleNamespace(memory_stats=lambda: stats, device_memory_bytes_limit=80)
    monkeypatch.setattr(jax, "local_devices", lambda: [device])
    assert machine.free_device_memory() == free


def test_waves_are_sized_by_the_compiled_programs_where_the_rough_bound_is_too_rough(monkeypatch):
    dqn = jaxdqn.DQN(tiny(env="CartPole-v1", replay_capacity=10_000, checkpoint_seconds=None))
    state = size_of(dqn.state_shapes)
    monkeypatch.setattr(machine, "free_memory", lambda: 20 * state)
    size = memory.wave_size(dqn, 1000)
    assert 18 * state // memory.rough_bytes(dqn) < size < 18
    assert memory.wave_bytes(dqn, size, memory.compile_programs(dqn, size)) <= 18 * state


def test_a_wave_leaves_room_on_the_host_for_its_save(monkeypatch):
    dqn = jaxdqn.DQN(tiny())
    monkeypatch.setattr(machine, "on_cpu", lambda: False)
    monkeypatch.setattr(machine, "free_device_memory", lambda: 10**12)
    monkeypatch.setattr(machine, "free_memory", lambda: 12 * size_of(dqn.state_shapes))
    assert (memory.wave_size(dqn, 100), memory.wave_size(jaxdqn.DQN(tiny(checkpoint_seconds=None)), 100)) == (10, 100)


def test_the_processes_of_a_host_share_its_memory(monkeypatch):
    monkeypatch.setattr(machine, "free_memory", lambda: 3000)
    monkeypatch.setattr(devices, "from_all_hosts", lambda own: np.array([own, own, own, [own[0] + 1]], np.float32))
    assert memory._free_on_host() == 900


def test_a_checkpoint_may_pass_orbaxs_own_limit_on_an_array(tmp_path, monkeypatch):
    monkeypatch.setattr("orbax.checkpoint._src.handlers.pytree_checkpoint_handler.DEFAULT_CONCURRENT_GB", 1e-8)
    jaxdqn.train(tiny(), out=tmp_path)
    assert jaxdqn.resume(tmp_path, steps=2 * tiny().steps).summary()["finished"]


@pytest.mark.parametrize(
    ("owner", "method", "waves"),
    [(runners.Runner, "advance", [[0, 1], [2, 3]]), (evaluator.Evaluator, "_evaluate", [[0, 1, 2, 3]])],
)
def test_a_wave_that_runs_out_of_memory_is_split_and_goes_on(owner, method, waves, tmp_path, monkeypatch):
    whole, original = jaxdqn.train(tiny(), seeds=4), getattr(owner, method)

    def within_memory(self, *arguments):
        if (getattr(self, "spread", None) or self._spread).runs > 2:
            raise OUT_OF_MEMORY
        return original(self, *arguments)

    monkeypatch.setattr(owner, method, within_memory)
    jaxdqn.train(tiny(), seeds=4, out=tmp_path)
    result = jaxdqn.load(tmp_path)
    assert [wave.runs for wave in result.manifest.waves] == waves
    assert_same(all_params(result), all_params(whole), 1e-6)
    assert_same_curves(result.curve("score"), whole.curve("score"), 1e-6)


@pytest.mark.parametrize(
    ("fault", "seconds", "chosen"), [(0, 1, True), (0.2, 1, False), (0, 3, False), (None, 1, False)]
)
def test_auto_takes_the_fused_learner_only_if_it_is_right_and_faster(fault, seconds, chosen, monkeypatch):
    def kernel(dqn, state, batch, targets):
        return dqn.fit(state, batch, targets * (1 + fault), state.key)

    measure, times = learners._measure, iter([2, seconds])
    monkeypatch.setattr(machine, "has_hopper_gpu", lambda: True)
    monkeypatch.setattr(fused, "fit", kernel)
    monkeypatch.setattr(learners, "_measure", lambda *arguments: (measure(*arguments)[0], next(times)))
    choice = learners.choose(jaxdqn.DQN(tiny(steps=10**7, hidden=(4, 4), precision="bfloat16")), 2)
    assert choice.dqn.tricks.fused == chosen
    assert ("failed its check" if fault is None else "of XLA's here") in choice.reason


def test_an_unused_gpu_is_pointed_out_unless_the_cpu_was_chosen(tmp_path, monkeypatch, recwarn):
    (tmp_path / "nvidia0").touch()
    monkeypatch.setattr(machine, "_DEVICE_FILES", tmp_path)
    monkeypatch.setattr(machine, "on_cpu", lambda: True)
    monkeypatch.setattr(machine, "_chosen_platforms", lambda: None)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    machine.warn_of_unused_gpu()
    assert not recwarn
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    with pytest.warns(UserWarning, match="JAX cannot use this machine's NVIDIA GPU"):
        jaxdqn.bench(tiny(), seconds=1e-3)


@pytest.mark.parametrize(
    ("variables", "gpus"),
    [
        (dict(SLURM_LOCALID="0", SLURM_STEP_TASKS_PER_NODE="1(x2)", SLURM_NODEID="1"), [0, 1, 2, 3]),
        (dict(SLURM_LOCALID="1", SLURM_STEP_TASKS_PER_NODE="4(x2),2", SLURM_NODEID="2"), [2, 3]),
        (
            dict(SLURM_LOCALID="1", SLURM_STEP_TASKS_PER_NODE="2", SLURM_NODEID="0", SLURM_GPUS_PER_TASK="4"),
            [0, 1, 2, 3],
        ),
        (dict(OMPI_COMM_WORLD_LOCAL_RANK="2", OMPI_COMM_WORLD_LOCAL_SIZE="4"), [2]),
        (dict(OMPI_COMM_WORLD_LOCAL_RANK="1", OMPI_COMM_WORLD_LOCAL_SIZE="2", CUDA_VISIBLE_DEVICES="5"), [0]),
        (dict(OMPI_COMM_WORLD_LOCAL_RANK="0", OMPI_COMM_WORLD_LOCAL_SIZE="1", JAX_LOCAL_DEVICE_IDS="1"), None),
        ({}, None),
    ],
)
def test_the_processes_of_a_host_share_out_its_gpus(variables, gpus):
    assert hosts.own_gpus({"CUDA_VISIBLE_DEVICES": "4,5,6,7"} | variables) == gpus


@pytest.mark.parametrize(
    ("cards", "extra"),
    [("580.1, 9.0", "cuda"), ("580.1, 9.0\n580.1, 7.0", "cuda12"), ("570.8, 9.0", "cuda12"), ("", "")],
)
def test_cuda_12_is_installed_for_old_cards_and_old_drivers(cards, extra, tmp_path):
    environment = stand_in(tmp_path, "nvidia-smi", f"echo '{cards}'")
    assert subprocess.check_output(ROOT / "scripts/cuda-extra", env=environment, text=True).strip() == extra


def lowered_programs(config, platform, monkeypatch):
    """The text of every program of a wave."""

    def lower(self, *arguments):
        text = self._jitted.trace(*arguments).lower(lowering_platforms=(platform,)).as_text()
        return SimpleNamespace(result=lambda: text)

    monkeypatch.setattr(jax, "default_backend", lambda: {"cuda": "gpu"}.get(platform, platform))
    monkeypatch.setattr(Program, "prepare", lower)
    return memory.compile_programs(jaxdqn.DQN(config), 4)


@pytest.mark.parametrize("name", [name for name in PRESETS if name not in ("gridworld", "acrobot", "minatar")])
def test_every_program_lowers_for_a_tpu_and_in_bfloat16_has_no_float32_product(name, monkeypatch):
    programs = lowered_programs(jaxdqn.preset(name, precision="bfloat16", prioritized=False), "tpu", monkeypatch)
    assert not any("callback" in text for text in programs.values())
    operands = re.findall(r"dot_general.* : \(tensor<\S*x(\w+)>, tensor<\S*x(\w+)>\)", "".join(programs.values()))
    assert len(operands) >= 3 + 3 + 5
    assert set(operands) == {("bf16", "bf16")}


def test_an_accelerators_atari_ticks_equal_the_cpus(monkeypatch):
    small = dict(steps=120, num_envs=6, learning_starts=9, replay_capacity=4800, batch_size=2, target_period=24)
    config = jaxdqn.preset("atari", network="linear", eval_episodes=1, eval_max_steps=1, log_period=120, **small)
    plain = jaxdqn.train(config)
    monkeypatch.setattr(runners, "machine", SimpleNamespace(on_cpu=lambda: False))
    assert_same(jaxdqn.train(config).params(), plain.params(), 1e-6)


def test_a_write_under_vmap_is_a_slice_if_the_runs_share_their_clock():
    def write(ring, tick):
        return jaxdqn.observation_stores.write_rows(ring, tick, jnp.ones(1))

    rings, shared = jnp.zeros((2, 3)), jax.vmap(write, (0, None))
    assert "scatter" not in jax.jit(shared).lower(rings, 4).as_text()
    np.testing.assert_array_equal(shared(rings, 4), [[0, 1, 0], [0, 1, 0]])
    np.testing.assert_array_equal(jax.vmap(write)(rings, jnp.array([0, 2])), [[1, 0, 0], [0, 0, 1]])
