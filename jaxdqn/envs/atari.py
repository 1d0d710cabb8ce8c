"""Atari games on EnvPool's emulators. Only checked values reach EnvPool, which crashes on some others."""

import functools
import importlib
import importlib.util
import sys
import types
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxdqn.backend import machine
from jaxdqn.envs.base import HostEnv, HostStep, Pictures
from jaxdqn.errors import UsageError
from jaxdqn.observation_stores import Frames, FrameStore
from jaxdqn.settings import names
from jaxdqn.settings.config import Config

FRAMES_PER_STEP = 4
MAX_EPISODE_STEPS = 27_000
MAX_EMULATORS = 16_384
STACK = 4
_NOOP, _FIRE = 0, 1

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


class Atari(HostEnv):
    """The game `config.env`, under the config's protocol."""

    max_steps = MAX_EPISODE_STEPS
    frames = True
    max_pool_size = MAX_EMULATORS
    bytes_each = 2_000_000

    def __init__(self, config: Config) -> None:
        self._config = config
        spec = import_envpool().make_spec(f"{names.atari_game(config.env)}-v5")
        self.num_actions = int(spec.gymnasium_action_space.n)

    @property
    def example(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((STACK, *self.store.shape), np.uint8)

    @property
    def store(self) -> FrameStore:
        return FrameStore((self._config.frame_size,) * 2, STACK)

    def open(
        self, seeds: Sequence[int], count: int, *, evaluation: bool, number: int = 0, threads: int | None = None
    ) -> "Emulators":
        config = self._config.replace(emulator_threads=self._config.emulator_threads or threads)
        return Emulators(config, emulator_seeds(seeds, count, evaluation=evaluation, tick=number), stacked=evaluation)

    def example_step(self, count: int) -> HostStep:
        frames = Frames(np.zeros((count, *self.store.shape), np.uint8), np.zeros(count, np.int32))
        points, flags = np.zeros(count, np.float32), np.zeros(count, bool)
        return HostStep(frames, points, flags, flags, flags, points, flags)

    def pictures(self) -> Pictures:
        return Pictures(lambda screen: screen.repeat(2, 0).repeat(2, 1), milliseconds=60)


def emulator_seeds(seeds: Sequence[int], count: int, *, evaluation: bool, tick: int = 0) -> list[int]:
    """`count` emulator seeds for each run's seed.

    EnvPool's own `seed + i` would share streams between neighbouring runs. Here each run has a block of
    2 * MAX_EMULATORS seeds, half for training and half for evaluation, and `tick` rotates within a half.
    """
    within = (np.arange(count) + 7919 * tick) % MAX_EMULATORS + evaluation * MAX_EMULATORS
    return [int((seed * 2 * MAX_EMULATORS + offset) % (2**31 - 1)) for seed in seeds for offset in within]


def make_pool(config: Config, seeds: list[int], **options: Any) -> Any:
    """A synchronous EnvPool of one emulator for each of `seeds`. Its episodes are whole games."""
    return import_envpool().make(
        f"{names.atari_game(config.env)}-v5",
        env_type="gymnasium",
        num_envs=len(seeds),
        batch_size=len(seeds),
        num_threads=min(len(seeds), config.emulator_threads or machine.usable_cpus()),
        env_seed=seeds,
        max_episode_steps=config.max_episode_steps or MAX_EPISODE_STEPS,
        repeat_action_probability=config.sticky_actions,
        img_height=config.frame_size,
        img_width=config.frame_size,
        noop_max=config.noop_max,
        use_fire_reset=config.fire_on_reset,
        **options,
    )


class Emulators:
    """One emulator for each of `seeds`, for training, evaluation and films alike.

    `send` returns at once, so that learning can overlap the emulation. Call `receive` first: the first step is the
    reset that starts the games. Observations are the newest `Frames`, or if `stacked` (emulators, 4, height, width).

    The no-ops and FIRE that open a new life are sent as ordinary steps. EnvPool's `episodic_life` would play them
    faster, but it drops the points that they win.
    """

    def __init__(self, config: Config, seeds: list[int], *, stacked: bool = False) -> None:
        self._config, self._stacked = config, stacked
        self._pool = make_pool(config, seeds, stack_num=STACK if stacked else 1, render_mode="rgb_array")
        self._num_actions = self._pool.action_space.n
        can_fire = names.atari_game(config.env) not in names.WITHOUT_FIRE
        self._last_opening_action = _FIRE if config.fire_on_reset and can_fire else _NOOP
        self._randoms = [np.random.default_rng(seed) for seed in seeds]
        self._lives = np.zeros(len(seeds), np.int32)
        self._opening = np.zeros(len(seeds), np.int32)  # Steps still to go before the agent plays its next life.
        self._all = np.arange(len(seeds), dtype=np.int32)
        self._pool.async_reset()
        self._in_flight = True

    def send(self, actions: np.ndarray, rows: np.ndarray | None = None) -> None:
        """Starts a step of the emulators numbered `rows`, by default all, with one action for each."""
        rows = self._all if rows is None else rows
        if actions.shape != rows.shape or actions.min() < 0 or actions.max() >= self._num_actions:
            raise ValueError(f"need {len(rows)} actions from 0 to {self._num_actions - 1}, got {actions}")
        opening = self._opening[rows]
        self._pool.send(np.where(opening > 1, _NOOP, np.where(opening, self._last_opening_action, actions)), rows)
        self._in_flight = True

    def receive(self) -> HostStep:
        """Waits for the step under way."""
        obs, score, game_ended, truncated, info = self._pool.recv()
        self._in_flight = False
        rows, lives, elapsed = info["env_id"], info["lives"], info["elapsed_step"]
        opening, lost = self._opening[rows], (lives < self._lives[rows]) & (elapsed > 0)
        terminated = game_ended | (info["terminated"] == 1)  # On the time limit's step, only `info` shows a game over.
        game_over = terminated | truncated
        self._lives[rows], self._opening[rows] = lives, np.where(game_over, 0, np.maximum(opening - 1, 0))
        if self._config.life_loss == "end":
            lost &= lives > 0  # Some games play on for a while at no lives, until they are over.
            for row in rows[lost & ~game_over]:
                self._opening[row] = self._draw_opening(row)
        return HostStep(
            obs=obs if self._stacked else Frames(obs[:, 0], np.minimum(elapsed, STACK - 1)),
            reward=np.clip(score, -1, 1) if self._config.clip_rewards else score,
            terminated=terminated if self._config.life_loss == "ignore" else terminated | lost,
            truncated=truncated,
            skip=(elapsed == 0) | (opening > 0),
            score=score,
            game_over=game_over,
        )

    def _draw_opening(self, row: int) -> int:
        """As at the start of a game, 1 to `noop_max` frames, but rounded up to whole steps."""
        return 1 + int(self._randoms[row].random() * self._config.noop_max) // FRAMES_PER_STEP

    def view(self) -> np.ndarray:
        """The first emulator's picture, uint8 (210, 160, 3)."""
        return self._pool.render()[0]

    def close(self) -> None:
        """Ends the emulators' threads, which only dropping the pool does."""
        if self._in_flight:
            self.receive()
        self._pool = None
