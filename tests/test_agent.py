"""The pure agent, against exact solutions, probe environments and NumPy."""

import itertools
import re

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from gymnax.wrappers import LogWrapper
from helpers import Counter, Masked, assert_same, play, run, tiny
from jax.sharding import PartitionSpec

import jaxdqn
from jaxdqn.agent.state import Stream, stream_key
from jaxdqn.backend import machine
from jaxdqn.envs import gridworld_solver, gymnax_envs
from jaxdqn.replay import Batch

KEYS = jax.random.split(jax.random.key(0), 2)
SWITCHES = dict(double=True, dueling=True, n_step=3, prioritized=True, munchausen=True, layer_norm=True)


def batch_of(obs, action, reward, discount, next_obs, weight):
    return Batch(obs, action, reward, discount, next_obs, weight, None, None)


@pytest.mark.parametrize("double", [False, True])
def test_an_update_matches_numpy(double, strict):
    dqn, random = jaxdqn.DQN(tiny(double=double, learning_rate=0.01)), np.random.default_rng(0)
    state = jax.jit(dqn.init)(KEYS[0])
    state = state._replace(target_params=jax.tree.map(lambda x: x[::-1], state.params))
    obs, next_obs = random.normal(size=(2, 16, 64)).astype(np.float32)
    reward, weight = random.uniform(0.1, 1, size=(2, 16)).astype(np.float32)
    action, discount = random.integers(4, size=16), np.float32(0.9) * (np.arange(16) % 3 > 0)
    batch = batch_of(obs, action, reward, discount, next_obs, weight)
    targets = dqn.targets(state, batch, KEYS[0])
    fitted = jax.jit(dqn.fit)(state, batch, targets, KEYS[0])
    params, opt_state, loss = fitted.params, fitted.opt_state, dqn.loss(state.params, state, batch, targets, KEYS[0])

    def forward(p, x):
        hidden = np.maximum(x @ p["hidden_0"]["kernel"] + p["hidden_0"]["bias"], 0)
        return hidden, hidden @ p["output"]["kernel"] + p["output"]["bias"]

    online, target, rows = *jax.device_get((state.params, state.target_params)), np.arange(16)
    best = forward(online if double else target, next_obs)[1].argmax(1)
    hidden, q = forward(online, obs)
    error = q[rows, action] - (reward + discount * forward(target, next_obs)[1][rows, best])
    dq = np.eye(4)[action] * (2 * weight * error / 16)[:, None]
    dh = dq @ online["output"]["kernel"].T * (hidden > 0)
    grads = {
        "hidden_0": {"kernel": obs.T @ dh, "bias": dh.sum(0)},
        "output": {"kernel": hidden.T @ dq, "bias": dq.sum(0)},
    }
    assert_same((fitted.updates.loss, loss.error), ((weight * error**2).mean(), -error), 1e-5)
    assert_same(optax.tree.get(opt_state, "mu"), jax.tree.map(lambda g: 0.1 * g, grads), 1e-6)
    assert_same(params, jax.tree.map(lambda p, g: p - 0.01 * g / (np.abs(g) + 1e-8), online, grads), 1e-5)


def test_munchausen_target_by_hand():
    dqn = jaxdqn.DQN(tiny(network="linear", munchausen=True, munchausen_temperature=0.5), env=Counter())
    weights = {"output": {"kernel": 0.5 * jnp.log(jnp.array([[1.0, 3.0]])), "bias": jnp.zeros(2)}}
    state, one = dqn.init(KEYS[0])._replace(target_params=weights), jnp.ones(1)
    target = dqn.targets(state, batch_of(one[None], jnp.array([0]), one, 0.8 * one, 2 * one[None], one), KEYS[0])
    assert target[0] == pytest.approx(1 + 0.9 * 0.5 * np.log(1 / 4) + 0.8 * 0.5 * np.log(1 + 9))


def test_learned_q_values_match_the_solver():
    config = jaxdqn.preset(
        "gridworld", mode="player", steps=128_000, hidden=(64,), batch_size=64, epsilon=1, learning_rate=0.01
    )
    dqn = jaxdqn.DQN(config)
    params = jax.jit(dqn.run, compiler_options={"xla_backend_optimization_level": 1})(jax.random.key(0))[0].params
    grades = gridworld_solver.grade(lambda obs: dqn.q_values(params, obs), gridworld_solver.make_exam(dqn.env), 4, 0.9)
    assert grades["win_rate"] == 1
    assert grades["q_error"] < 0.02


@pytest.mark.parametrize(
    ("terminate_at", "changes", "value"),
    [
        (None, {}, 2),
        (1, {}, 1),
        (None, {"replay": False, "target_network": False}, 2),
        (None, {"tau": 0.1, "n_step": 3}, 2),
    ],
)
def test_a_time_limit_is_not_an_ending(terminate_at, changes, value):
    config = tiny(steps=4000, gamma=0.5, epsilon=1, learning_rate=0.01, **changes)
    dqn = jaxdqn.DQN(config, env=Counter(limit=1, terminate_at=terminate_at, count=False))
    assert_same(dqn.q_values(run(dqn)[0].params, jnp.ones((1, 1))), np.full((1, 2), value), 0.02)


@pytest.mark.parametrize("wrap", [lambda env: env, LogWrapper])
def test_the_true_successor_is_stored(wrap):
    dqn = jaxdqn.DQN(tiny(), env=wrap(Counter(limit=3)))
    state, curves = run(dqn)
    batch = dqn.buffer.gather(state.replay, jnp.arange(512), 0.9)
    assert set(zip(batch.obs[:, 0].tolist(), batch.next_obs[:, 0].tolist(), strict=True)) == {(0, 1), (1, 2), (2, 3)}
    assert curves["return"].tolist() == curves["length"].tolist() == [3] * 4


@pytest.mark.parametrize("changes", [{}, SWITCHES | {"n_step": 1, "munchausen_scale": 0}])
def test_masks_are_obeyed_in_exploring_bootstrapping_and_evaluating(changes):
    dqn = jaxdqn.DQN(
        tiny(steps=4000, gamma=1, epsilon=0.5, learning_rate=0.01, learning_rate_decay="linear", **changes),
        env=Masked(),
    )
    state, curves = run(dqn)
    batch = dqn.buffer.gather(state.replay, jnp.arange(512), 1.0)
    assert batch.obs["action_mask"][jnp.arange(512), batch.action].all()
    assert np.isfinite(curves["loss"]).all()
    first = jax.tree.map(lambda x: x[None], dqn.env.reset(KEYS[0])[0])
    assert_same(dqn.q_values(state.params, first)[0, :2], np.array([-2, -3]), 0.05)
    assert play(dqn, state.params, KEYS[0]).score.tolist() == [-2] * 4


@pytest.mark.parametrize(
    ("changes", "updates", "syncs"),
    [
        (dict(num_envs=64, target_period=500, steps=32_000, learning_starts=0, steps_per_update=10), 3200, 64),
        (dict(num_envs=3, target_period=7, steps=100, learning_starts=11, steps_per_update=5), 18, 14),
        (dict(num_envs=8, tau=0.1, steps=80, learning_starts=3, steps_per_update=1), 77, 77),
    ],
)
def test_no_update_or_sync_is_skipped(changes, updates, syncs):
    state, curves = run(jaxdqn.DQN(tiny(**changes), env=Counter()))
    assert (state.opt_state[0].count, curves["updates"][-1], state.target_syncs) == (updates, updates, syncs)


@pytest.mark.parametrize(("n_step", "halfway"), [(9, 6), (2, 2)])
def test_only_a_longer_window_falls_to_n_step_end(n_step, halfway):
    dqn = jaxdqn.DQN(tiny(n_step=n_step, n_step_end=3, n_step_steps=80))
    assert dqn.buffer.window_length(dqn.state_shapes.at_tick(jnp.int32(10)).replay) == halfway


def test_step_and_advance_agree_and_the_target_is_frozen_between_syncs():
    dqn = jaxdqn.DQN(tiny(learning_starts=0))
    states, step = [jax.jit(dqn.init)(KEYS[0])], jax.jit(dqn.step)
    losses = []
    for _ in range(12):
        state, metrics = step(states[-1])
        states.append(state)
        losses.append(metrics["loss"])
    assert_same(states[9].target_params, states[0].params)
    assert_same(states[12].target_params, states[10].params)
    advanced = jax.jit(dqn.advance)(states[0], 12)
    assert_same(advanced.params, states[12].params, 1e-6)
    assert_same((advanced.updates.loss, advanced.updates.loss_squares / 12), (np.mean(losses), np.var(losses)), 1e-3)


def test_a_seed_alone_matches_the_same_seed_in_a_batch_and_differs_from_others():
    dqn = jaxdqn.DQN(tiny())
    periods = jnp.array([40, 100])
    states, _ = jax.jit(jax.vmap(dqn.run))(KEYS, {"target_period": periods})
    alone, _ = jax.jit(jaxdqn.DQN(tiny(target_period=100)).run)(KEYS[1])
    assert_same(jax.tree.map(lambda x: x[1], states.params), alone.params, 1e-5)
    assert states.target_syncs.tolist() == [16, 6]
    starts = jax.vmap(dqn.init)(KEYS)
    drawn = jax.vmap(lambda state: dqn.sample(state, stream_key(state.key, Stream.SAMPLE)).row)(states)
    first_actions = jax.jit(jax.vmap(lambda state: dqn.advance(state, 8).replay.action[:32]))(starts)  # All random.
    for first, second in (starts.params["output"]["kernel"], starts.env_state.board, first_actions, drawn):
        assert (first != second).mean() > 0.5


def test_runs_under_shard_map():
    dqn, runs = jaxdqn.DQN(tiny()), PartitionSpec("runs")
    mesh = jax.sharding.Mesh(np.array(jax.devices("cpu")[:2]), ("runs",))
    states, _ = jax.jit(jax.shard_map(jax.vmap(dqn.run), mesh=mesh, in_specs=runs, out_specs=runs))(KEYS)
    assert_same(jax.tree.map(lambda x: x[1], states.params), jax.jit(dqn.run)(KEYS[1])[0].params, 1e-5)


def test_a_hand_written_polyak_rule_matches_the_built_in_one():
    def polyak(online, target, state, hyper):
        return jax.tree.map(lambda o, t: t + hyper["tau"] * (o - t), online, target), state

    own, built_in = (run(jaxdqn.DQN(tiny(tau=0.05), **rule))[0] for rule in ({"target_update": polyak}, {}))
    assert_same(own.target_params, built_in.target_params, 1e-5)
    assert np.abs(own.target_params["output"]["bias"] - own.params["output"]["bias"]).max() > 1e-3


def test_running_statistics_are_refused():
    network = nn.Sequential([nn.BatchNorm(use_running_average=False), nn.Dense(4)])
    with pytest.raises(jaxdqn.UsageError, match="batch_stats"):
        jaxdqn.DQN(tiny(), network=network)


def test_evaluation_is_unbiased_by_length():
    class ShortOrLong(Counter):
        def ends(self, state):
            return state.time == jnp.where(state.long, 10, 1)

    dqn = jaxdqn.DQN(tiny(eval_episodes=2), env=ShortOrLong(limit=99))
    params = dqn.init(KEYS[0]).params
    scores = jax.vmap(lambda key: play(dqn, params, key).score)(jax.random.split(KEYS[0], 1000))
    assert set(scores.mean(-1).tolist()) == {1, 5.5, 10}
    assert scores.mean() == pytest.approx(5.5, abs=0.3)


def test_an_endless_game_is_cut_off():
    dqn = jaxdqn.DQN(tiny(eval_max_steps=100), env=Counter(limit=2**30))
    played = play(dqn, dqn.init(KEYS[0]).params, KEYS[0])
    assert (played.score.tolist(), played.going.tolist()) == ([100] * 4, [True] * 4)


@pytest.mark.parametrize("env", [env for env in gymnax_envs.discrete_ids() if "MNIST" not in env])
def test_every_discrete_gymnax_environment_steps_as_gymnax_does(env):
    dqn = jaxdqn.DQN(tiny(env=env, max_episode_steps=5))
    ours = dqn.env

    def both(carry, key):
        action = jax.random.randint(key, (), 0, ours.num_actions)
        outcome = ours.step(ours.draw(key), carry, action)
        obs, _, reward, terminated, truncated, info = ours.env.step(key, carry, action, ours.params)
        encode = (lambda cell: jnp.eye(16)[cell]) if env == "FrozenLake-misc" else (lambda obs: obs)
        seen = (encode(obs), encode(info["final_observation"]), reward, terminated, truncated)
        return outcome.state, ((outcome.obs, *outcome[2:]), seen)

    found, expected = jax.jit(lambda key: jax.lax.scan(both, ours.reset(key)[1], jax.random.split(key, 12))[1])(KEYS[0])
    assert_same(jax.tree.map(np.ravel, found), jax.tree.map(np.ravel, expected), 1e-5)
    assert (found[3] | found[4]).any()
    assert jax.eval_shape(dqn.run, KEYS[0])[1]["return"].shape == (4,)


def test_every_combination_of_switches_keeps_the_states_types():
    for on in itertools.product([False, True], repeat=4):
        chosen = dict(
            itertools.compress([item for item in SWITCHES.items() if item[0] not in ("dueling", "layer_norm")], on)
        )
        dqn = jaxdqn.DQN(tiny(**chosen, **({"tau": 0.1} if sum(on) % 2 else {})), env=Counter())
        assert jax.eval_shape(dqn.step, dqn.state_shapes)[0] == dqn.state_shapes


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
@pytest.mark.parametrize(
    ("name", "changes"), [("gridworld-book", {}), ("minatar", SWITCHES | {"precision": "bfloat16"})]
)
def test_lowers_for_accelerators(platform, name, changes, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: {"cuda": "gpu"}.get(platform, platform))
    traced = jax.jit(jax.vmap(jaxdqn.DQN(jaxdqn.preset(name, **changes)).run)).trace(KEYS)
    text = traced.lower(lowering_platforms=(platform,)).as_text()
    assert "stablehlo.while" in text
    assert "callback" not in text


@pytest.mark.parametrize("changes", [{}, {"prioritized": True, "n_step": 3}])
def test_a_tick_never_copies_the_buffer_and_memory_ignores_the_length(changes):
    def compiled(**more):
        dqn = jaxdqn.DQN(tiny(noise=0.1, log_period=None, replay_capacity=10**6, **changes, **more))
        return jax.jit(jax.vmap(dqn.run)).lower(KEYS).compile()

    short, long = compiled(steps=10**5), compiled(steps=10**8)
    sizes = [(m.output_size_in_bytes, m.temp_size_in_bytes) for m in (short.memory_analysis(), long.memory_analysis())]
    assert sizes[0] == pytest.approx(sizes[1], abs=10_000)
    assert sizes[1][1] < 0.01 * sizes[1][0]
    on_the_buffer = re.findall(r"= \w+\[2,(?:1000000|62500)[,\]]\S* ([\w-]+)\(", long.as_text().split("ENTRY")[0])
    assert "dynamic-update-slice" in on_the_buffer
    assert "copy" not in on_the_buffer


def test_a_wrapper_that_forgets_the_final_observation_is_refused():
    class Scaled(LogWrapper):
        def step(self, *arguments):
            obs, *rest = super().step(*arguments)
            return 100 * obs, *rest

    with pytest.raises(jaxdqn.UsageError, match="final_observation"):
        jaxdqn.DQN(tiny(), env=Scaled(Counter()))


def test_a_state_that_would_be_truncated_to_integers_is_refused():
    class Drifting(Counter):
        def step_env(self, key, state, action, params):
            return super().step_env(key, state.replace(time=state.time + 0.4), action, params)

    with pytest.raises(jaxdqn.UsageError, match="int32 and steps it as float32"):
        jax.eval_shape(jaxdqn.DQN(tiny(), env=Drifting()).run, KEYS[0])


@pytest.mark.parametrize("changes", [{}, SWITCHES, {"env": "CartPole-v1", "tau": 0.1}, {"replay": False}])
def test_weights_stay_float32_under_x64(changes):
    with jax.enable_x64():
        state, _ = jax.eval_shape(jaxdqn.DQN(tiny(**changes)).run, KEYS[0])
    assert {leaf.dtype for leaf in jax.tree.leaves(state.params)} == {jnp.dtype("float32")}


def test_the_fused_learner_is_wired_into_the_whole_run_and_needs_its_gpu(monkeypatch):
    config = jaxdqn.preset("gridworld-book", learner="fused", precision="bfloat16")
    monkeypatch.setattr(machine, "has_hopper_gpu", lambda: False)
    with pytest.raises(jaxdqn.UsageError, match="Hopper"):
        jaxdqn.train(config)
    monkeypatch.setattr(machine, "has_hopper_gpu", lambda: True)
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    traced = jax.jit(jax.vmap(jaxdqn.DQN(config).run)).trace(KEYS)
    assert "mosaic_gpu" in traced.lower(lowering_platforms=("cuda",)).as_text()
