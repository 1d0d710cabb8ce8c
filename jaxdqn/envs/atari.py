"""Atari games on EnvPool's emulators. Only checked values reach EnvPool, which crashes on some others."""

import functools
import importlib
import importlib.util
import sys
import types
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxdqn import machine
from jaxdqn.config import Config
from jaxdqn.envs import names
from jaxdqn.errors import UsageError
from jaxdqn.observation_stores import FrameStore

FRAMES_PER_STEP = 4
MAX_EPISODE_STEPS = 27_000
MAX_EMULATORS = 16_384
STORE = FrameStore((84, 84), stack=4)

# Scores of a random policy and of a human tester, as tabulated by DeepMind's dqn_zoo.
RANDOM_AND_HUMAN = {
    "Breakout": (1.7, 30.5),
    "Pong": (-20.7, 14.6),
    "Riverraid": (1338.5, 17118.0),
    "Seaquest": (68.4, 42054.7),
    "SpaceInvaders": (148.0, 1668.7),
}


def human_normalized(env: str, score: float) -> float | None:
    """`score` on a scale from 0 (random) to 1 (human); None for a game without these constants."""
    constants = RANDOM_AND_HUMAN.get(names.atari_game(env) or "")
    return None if constants is None else (score - constants[0]) / (constants[1] - constants[0])


def protocol(config: Config) -> str:
    """The rules of play in force, in one line."""
    return (
        f"{names.atari_game(config.env)}: sticky_actions {config.sticky_actions:g}, life_loss {config.life_loss}, "
        f"noop_max {config.noop_max}, fire_on_reset {str(config.fire_on_reset).lower()}, "
        f"{FRAMES_PER_STEP} frames a step, at most {config.max_episode_steps or MAX_EPISODE_STEPS:,} steps a game"
    )


@functools.cache
def import_envpool() -> Any:
    """EnvPool with its Atari games alone: its other families need system GL libraries even to be imported."""
    if "envpool" in sys.modules:
        return sys.modules["envpool"]
    if importlib.util.find_spec("envpool") is None:
        raise UsageError("Atari needs EnvPool; in the jaxdqn checkout, run: pip install '.[atari]'")
    sys.modules["envpool.entry"] = types.ModuleType("envpool.entry")
    try:
        envpool = importlib.import_module("envpool")
    finally:
        del sys.modules["envpool.entry"]  # So that `import envpool.entry` can still register the other families.
    importlib.import_module("envpool.atari.registration")
    return envpool


class AtariSpec:
    """The observations and actions of a game."""

    example = jax.ShapeDtypeStruct((STORE.stack, *STORE.shape), np.uint8)
    store = STORE

    def __init__(self, env: str) -> None:
        self.task = f"{names.atari_game(env)}-v5"
        self.num_actions = int(import_envpool().make_spec(self.task).gymnasium_action_space.n)


def emulator_seeds(seeds: Sequence[int], count: int, *, evaluation: bool, tick: int = 0) -> list[int]:
    """`count` emulator seeds for each run's seed.

    EnvPool's own `seed + i` would share streams between neighbouring runs. Here each run has a block of
    2 * MAX_EMULATORS seeds, half for training and half for evaluation, and `tick` rotates within a half.
    """
    within = (np.arange(count) + 7919 * tick) % MAX_EMULATORS + evaluation * MAX_EMULATORS
    return [int((seed * 2 * MAX_EMULATORS + offset) % (2**31 - 1)) for seed in seeds for offset in within]


def make_pool(config: Config, seeds: list[int], **options: Any) -> Any:
    """A synchronous EnvPool of one emulator for each of `seeds`, under the config's protocol."""
    return import_envpool().make(
        f"{names.atari_game(config.env)}-v5",
        env_type="gymnasium",
        num_envs=len(seeds),
        batch_size=len(seeds),
        num_threads=min(len(seeds), config.emulator_threads or machine.usable_cpus()),
        env_seed=seeds,
        max_episode_steps=config.max_episode_steps or MAX_EPISODE_STEPS,
        repeat_action_probability=config.sticky_actions,
        noop_max=config.noop_max,
        use_fire_reset=config.fire_on_reset,
        episodic_life=config.life_loss == "end",
        **options,
    )


def restarted_unannounced(info: dict[str, Any], *, was_reset: np.ndarray, lives_before: np.ndarray) -> np.ndarray:
    """Which games ended within the no-ops after a lost life. EnvPool restarts them, and only their lives show it."""
    return was_reset & (info["elapsed_step"] > 0) & (info["lives"] > lives_before)


class Step(NamedTuple):
    """One step of every emulator; each array is (emulators, ...), on the host or on a device."""

    pixels: Any  # The newest frame.
    age: Any  # Earlier frames of this game that belong in the stack.
    reward: Any  # To learn from.
    terminated: Any
    truncated: Any
    skip: Any  # The step only reset its emulator.
    score: Any  # Unclipped points.
    game_over: Any  # The whole game ended, or ran out of time.


class Emulators:
    """Training emulators. `send` returns at once, so that learning can overlap the emulation.

    Call `receive` first: the first step is the reset that starts the games.
    """

    def __init__(self, config: Config, seeds: list[int]) -> None:
        self._config = config
        self._pool = make_pool(config, seeds, stack_num=1)
        self._num_actions = self._pool.action_space.n
        self._ended = np.ones(len(seeds), bool)
        self._age, self._lives = np.zeros((2, len(seeds)), np.int32)
        self._pool.async_reset()
        self._in_flight = True

    def send(self, actions: np.ndarray) -> None:
        """Starts a step with one action for each emulator."""
        if actions.shape != self._ended.shape or actions.min() < 0 or actions.max() >= self._num_actions:
            raise ValueError(f"need {len(self._ended)} actions from 0 to {self._num_actions - 1}, got {actions}")
        self._pool.send(actions)
        self._in_flight = True

    def receive(self) -> Step:
        """Waits for the step under way."""
        obs, score, terminated, truncated, info = self._pool.recv()
        self._in_flight = False
        skip, self._ended = self._ended, terminated | truncated
        lives_before, self._lives = self._lives, info["lives"]
        new_game = info["elapsed_step"] == 0
        restarted = restarted_unannounced(info, was_reset=skip, lives_before=lives_before)
        self._age = np.where(new_game | restarted, 0, np.minimum(self._age + 1, STORE.stack - 1)).astype(np.int32)
        if self._config.life_loss == "discount":
            terminated = terminated | (~skip & (self._lives < lives_before))
        over = info["terminated"] == 1
        return Step(
            pixels=obs[:, 0],
            age=self._age,
            reward=np.clip(score, -1, 1) if self._config.clip_rewards else score,
            terminated=terminated | over,  # EnvPool reports only `truncated` when both fall on one step.
            truncated=truncated,
            skip=skip,
            score=score,
            game_over=over | truncated | restarted,
        )

    def close(self) -> None:
        """Ends the emulators' threads, which only dropping the pool does."""
        if self._in_flight:
            self.receive()
        self._pool = None
