"""Sticky actions: by chance, a step ignores the agent and repeats the action that was played last."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxdqn.envs.base import JaxEnv, Outcome, Pictures
from jaxdqn.envs.interface import Interface
from jaxdqn.observation_stores import ObservationStore


class State(NamedTuple):
    game: Any
    played: Array  # 0 at the start of an episode, as in MinAtar.


class StickyActions(JaxEnv):
    """`game`, in which each step sticks with that `chance`. The agent never learns whether it did."""

    def __init__(self, game: JaxEnv, chance: float) -> None:
        self.game, self._chance = game, chance
        self.num_actions, self.has_cheap_steps = game.num_actions, game.has_cheap_steps

    def reset(self, key: Array) -> tuple[Any, State]:
        obs, state = self.game.reset(key)
        return obs, State(state, jnp.zeros((), jnp.int32))

    def draw(self, key: Array) -> tuple[Any, Array]:
        game_key, own_key = jax.random.split(key)
        return self.game.draw(game_key), jax.random.bernoulli(own_key, self._chance)

    def step(self, drawn: tuple[Any, Array], state: State, action: Array) -> Outcome:
        for_game, sticks = drawn
        played = jnp.where(sticks, state.played, action.astype(jnp.int32))
        out = self.game.step(for_game, state.game, played)
        return out._replace(state=State(out.state, jnp.where(out.terminated | out.truncated, 0, played)))

    def view(self, obs: Any, state: State) -> Any:
        return self.game.view(obs, state.game)

    def pictures(self) -> Pictures | None:
        return self.game.pictures()

    @property
    def example(self) -> Any:
        return self.game.example

    @property
    def store(self) -> ObservationStore:
        return self.game.store

    @property
    def max_steps(self) -> int | None:
        return self.game.max_steps

    @property
    def interface(self) -> Interface:
        return self.game.interface

    @property
    def parameters(self) -> Mapping[str, Any]:
        return self.game.parameters
