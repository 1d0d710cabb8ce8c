"""MinAtar as its papers play it: sticky actions, and no time limit."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import cli, cli_json, tiny, tiny_flags

import jaxdqn

KEY = jax.random.key(0)
STAY, LEFT, RIGHT = 0, 1, 2  # In Breakout, whose paddle starts in column 4.


def breakout(**changes):
    return jaxdqn.DQN(tiny(env="Breakout-MinAtar", **changes)).env


def paddle(obs):
    return obs[..., 9, :, 0].argmax(-1)


def test_a_sticky_step_repeats_what_was_played_and_not_what_was_chosen():
    env, columns = breakout(sticky_actions=0.1, max_episode_steps=5), []
    (_, state), step, (drawn, _) = env.reset(KEY), jax.jit(env.step), env.draw(KEY)
    # The first step of each episode repeats a no-op. The fifth ends the first episode.
    for action, sticks in [(LEFT, True), (RIGHT, False), (LEFT, True), (STAY, True), (LEFT, False), (RIGHT, True)]:
        out = step((drawn, jnp.bool_(sticks)), state, jnp.int32(action))
        state = out.state
        columns.append(int(paddle(out.next_obs)))
    assert columns == [4, 5, 6, 7, 6, 4]


def test_a_tenth_of_the_steps_stick():
    env = breakout(sticky_actions=0.1)

    def first_step(key):
        return paddle(env.step(env.draw(key), env.reset(KEY)[1], jnp.int32(RIGHT)).obs)

    columns = np.asarray(jax.jit(jax.vmap(first_step))(jax.random.split(KEY, 10_000)))
    assert set(columns) == {4, 5}
    assert (columns == 4).mean() == pytest.approx(0.1, abs=0.01)


@pytest.mark.parametrize(
    ("game", "limit", "time", "truncated"),
    [("Breakout", None, 999, True), ("Breakout", 0, 10**6, False), ("Freeway", 0, 2499, True)],
)
def test_only_freeway_ends_by_the_clock_once_the_limit_is_lifted(game, limit, time, truncated):
    env = jaxdqn.DQN(tiny(env=f"{game}-MinAtar", max_episode_steps=limit)).env
    state = env.reset(KEY)[1].replace(time=jnp.int32(time))
    assert jax.jit(env.step)(env.draw(KEY), state, jnp.int32(STAY)).truncated == truncated


@pytest.mark.parametrize(
    ("env", "setting"),
    [
        ("CartPole-v1", {"sticky_actions": 0.1}),
        ("gridworld", {"sticky_actions": 0.1}),
        ("CartPole-v1", {"max_episode_steps": 0}),
        ("Pong", {"max_episode_steps": 0}),
    ],
)
def test_other_environments_refuse_them(env, setting):
    with pytest.raises(jaxdqn.UsageError, match=f"{next(iter(setting))}.* minatar only"):
        jaxdqn.Config(env=env, **setting)


def test_stickiness_is_kept_for_as_long_as_it_applies():
    config = jaxdqn.Config.from_layers({"sticky_actions": 0.1}, {"env": "Breakout-MinAtar"})
    kept = [config.replace(env=env).sticky_actions for env in ("Seaquest", "Pong-v5", "CartPole-v1", "gridworld")]
    assert kept == [0.1, 0.1, 0, 0]


def test_sticky_games_need_no_random_opening():
    config = jaxdqn.Config(env="SpaceInvaders-MinAtar")
    assert (config.random_opening, config.replace(sticky_actions=0.1).random_opening) == (8, 0)


def test_the_protocol_is_printed_and_kept(tmp_path, capsys):
    flags = tiny_flags(env="Breakout-MinAtar", sticky_actions=0.1, max_episode_steps=0)
    status, _, err = cli(capsys, "train", *flags, "--out", tmp_path / "run")
    assert status == 0
    assert "Breakout-MinAtar: sticky_actions 0.1, no time limit but the game's own" in err
    assert cli_json(capsys, "resume", tmp_path / "run", "--steps", 800)["finished"]
    config = jaxdqn.load(tmp_path / "run").config
    assert (config.sticky_actions, config.max_episode_steps) == (0.1, 0)
    assert cli(capsys, "watch", tmp_path / "run", "--out", tmp_path / "film.gif")[0] == 0
