"""How runs are laid out on devices, and what that choice may not change."""

import os

import jax
import numpy as np
import pytest
from helpers import assert_same, tiny

import jaxdqn
from jaxdqn.backend import machine, tuning
from jaxdqn.experiment import checkpoints, runners
from jaxdqn.experiment.devices import Spread
from jaxdqn.experiment.timing import Stopwatch


@pytest.fixture(autouse=True)
def two_cores(monkeypatch):
    monkeypatch.setattr(machine, "usable_cpus", lambda: 2)


@pytest.mark.parametrize(
    ("runs", "per_turn", "turns", "padded"),
    [(1, 4, 1, 1), (5, 1, 3, 6), (8, 4, 1, 8), (9, 4, 2, 12), (22, 4, 3, 24), (9, None, 1, 10)],
)
def test_every_run_gets_its_own_inputs_once(runs, per_turn, turns, padded):
    spread = Spread(runs, per_turn=per_turn)
    assert (spread.turns, spread.padded) == (turns, padded)
    number = np.arange(runs, dtype=np.float32)
    program = spread.over_runs(lambda state, own, shared: (state + own * shared, state * np.ones(3, np.float32)))
    states, outputs = spread.get(program(spread.put_each(number), spread.put_each(10 * number), np.float32(2)))
    np.testing.assert_array_equal(states, 21 * number)
    np.testing.assert_array_equal(outputs, number[:, None].repeat(3, 1))


def test_empty_arrays_may_be_constants_and_part_of_the_state():
    def grow(state, _, count):
        nothing = np.zeros(0, np.int32)
        return jax.lax.fori_loop(0, count, lambda _, s: (s[0].at[nothing].set(9) + 1 + s[1].sum(), s[1]), state), None

    spread = Spread(2)
    states = spread.put_each([(np.full(3, run, np.float32), np.zeros(0, np.float32)) for run in range(2)])
    for _ in range(2):
        states = spread.over_runs(grow)(states, None, np.int32(2))[0]
    full, empty = spread.get(states)
    assert (full.tolist(), empty.shape) == ([[4, 4, 4], [5, 5, 5]], (2, 0))


def test_a_checkpoint_that_gains_padding_fills_it_with_a_real_run(tmp_path):
    before, after = Spread(10), Spread(10, per_turn=4)
    checkpoints.save(tmp_path, 1, {"cell": before.put_each(np.arange(1, 11, dtype=np.int32))})
    restored = checkpoints.restore(tmp_path, 1, {"cell": jax.ShapeDtypeStruct((), np.int32)}, after)
    assert restored["cell"].tolist() == [*range(1, 11), 10, 10]


def test_own_pieces_take_turns_so_that_their_branches_stay_branches():
    alarms = []

    def loss(q, target, hyper):
        jax.lax.cond(jax.numpy.isnan(q).any(), lambda: jax.debug.callback(lambda: alarms.append(1)), lambda: None)
        return (q - target) ** 2

    assert len(jaxdqn.train(tiny(), seeds=4, loss=loss).runs) == 4
    assert not alarms


def test_a_run_in_a_later_turn_matches_that_run_alone():
    among, alone = jaxdqn.train(tiny(), seeds=35), jaxdqn.train(tiny(), seed=34)
    assert_same(among.params(34), alone.params(0), 1e-6)


@pytest.mark.parametrize(
    ("preset", "runs", "apart"), [("atari-fast", 1, True), ("atari-fast", 2, False), ("atari", 1, False)]
)
def test_only_a_light_lone_learner_keeps_off_the_emulators_cores(preset, runs, apart):
    runner = runners.make_runner(jaxdqn.DQN(jaxdqn.preset(preset)), runs, Stopwatch(), only_run=runs == 1)
    [device] = runner.spread.sharding.device_set
    assert (device.client is not jax.devices()[0].client) == apart


@pytest.mark.parametrize("users", [None, "7"])
def test_a_small_lone_run_leaves_the_users_jax_and_environment_alone(users, monkeypatch):
    monkeypatch.setenv("PJRT_NPROC", users) if users else monkeypatch.delenv("PJRT_NPROC", raising=False)
    tuning._device_with_threads.cache_clear()
    [device] = runners.make_runner(jaxdqn.DQN(tiny()), 1, Stopwatch(), only_run=True).spread.sharding.device_set
    assert device.client is not jax.devices()[0].client
    assert os.environ.get("PJRT_NPROC") == users
    assert jax.numpy.zeros(1).devices() == {jax.devices()[0]}
