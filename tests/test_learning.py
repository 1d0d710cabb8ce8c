"""Each switch learns exact values, and a convolutional network learns from pictures."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnax.environments import spaces
from helpers import Counter, ProbeState, assert_same, play, tiny

import jaxdqn

KEY = jax.random.key(0)


class TwoChoices(Counter):
    """Two steps. The first pays 0 or 1 by the action, and the second 2 or -1."""

    def __init__(self):
        super().__init__(limit=9, terminate_at=2)

    def see(self, state):
        return jax.nn.one_hot(state.time, 2)

    def step_env(self, key, state, action, params):
        obs, after, _, ended, info = super().step_env(key, state, action, params)
        return obs, after, jnp.array([[0.0, 1], [2, -1]])[state.time, action], ended, info


def munchausen_values(temperature, scale):
    """Its fixed point, by iterating the paper's equation in float64."""
    q = np.zeros((2, 2))
    for _ in range(500):
        soft = temperature * np.log(np.exp(q / temperature).sum(-1))
        q = np.array([[0, 1], [2, -1]]) + scale * np.clip(q - soft[:, None], -1, 0) + [[0.5 * soft[1]], [0]]
    return q


OPTIMAL = [[0 + 0.5 * 2, 1 + 0.5 * 2], [2, -1]]
SWITCHES = {
    "plain": ({}, OPTIMAL),
    "double": ({"double": True}, OPTIMAL),
    "dueling": ({"dueling": True}, OPTIMAL),
    "prioritized": ({"prioritized": True}, OPTIMAL),
    "layer_norm": ({"layer_norm": True}, OPTIMAL),
    "huber": ({"loss": "huber"}, OPTIMAL),
    "soft sync": ({"tau": 0.1}, OPTIMAL),
    "no target network": ({"target_network": False}, OPTIMAL),
    "no replay": ({"replay": False}, OPTIMAL),
    "replay_share": ({"replay_share": 0.2}, OPTIMAL),
    "bfloat16": ({"precision": "bfloat16"}, OPTIMAL),
    # Two steps hold the random second action's mean reward, and not the best one's.
    "n_step": ({"n_step": 2, "replay_capacity": 8000}, [[0 + 0.5 * 0.5, 1 + 0.5 * 0.5], [2, -1]]),
    "n_step_end": ({"n_step": 2, "n_step_end": 1, "n_step_steps": 4000}, OPTIMAL),
    "munchausen": (
        dict(munchausen=True, munchausen_temperature=1, munchausen_scale=0.5),
        munchausen_values(1, 0.5),
    ),
}


def trained(dqn):
    return jax.jit(lambda: dqn.advance(dqn.init(KEY), dqn.config.ticks).params)()


@pytest.mark.parametrize(("changes", "values"), SWITCHES.values(), ids=SWITCHES)
def test_each_switch_alone_learns_the_exact_values(changes, values):
    config = tiny(steps=8000, gamma=0.5, epsilon=1, learning_rate=0.01, learning_rate_decay="linear", **changes)
    dqn = jaxdqn.DQN(config, env=TwoChoices())
    sampled = config.n_step > 1 and not config.shrinking  # Its targets are random to the end.
    assert_same(dqn.q_values(trained(dqn), jnp.eye(2)), np.array(values), 0.06 if sampled else 0.02)


class WhichWay(Counter):
    """A bar of three pixels lies anywhere in a picture. Action 1 pays if it is upright, and action 0 if it is not."""

    def __init__(self):
        super().__init__(terminate_at=1)

    def action_space(self, params):
        return spaces.Discrete(2)

    def reset_env(self, key, params):
        upright, row, column = jax.random.randint(key, (3,), 0, jnp.array([2, 8, 6]))
        lying = (jnp.arange(8)[:, None] == row) & (jnp.abs(jnp.arange(8)[None] - column - 1) <= 1)
        return jnp.where(upright, lying.T, lying)[..., None].astype(jnp.float32), ProbeState(time=0, long=upright == 1)

    def step_env(self, key, state, action, params):
        return jnp.zeros((8, 8, 1)), state.replace(time=1), 1.0 * (action == state.long), True, {}


def test_a_convolutional_network_learns_from_pictures():
    dqn = jaxdqn.DQN(
        tiny(network="conv", steps=4000, epsilon=1, learning_rate=0.005, eval_episodes=200), env=WhichWay()
    )
    assert play(dqn, trained(dqn), KEY).score.mean() == 1
