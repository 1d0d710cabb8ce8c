"""Every setting of a run. Each is also a command-line flag and a key of a config file."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Literal, Self

from jaxdqn.errors import UsageError, unknown
from jaxdqn.settings import names
from jaxdqn.settings.values import clean_keys, read_setting, setting

MAX_STEPS = 2_000_000_000  # Counters are int32.
MAX_LISTED_SIZE = 6  # The largest Gridworld whose boards can all be listed.
DEFAULT_TARGET_PERIOD = 1000
RANDOM_OPENING = 8  # Too few steps to lose either game in.
ATARI_NETWORKS = ("atari2015", "atari2013", "atari_light")
WITH_HIDDEN = ("mlp", "conv", "atari_light")  # The networks that read that setting.
PIECES = ("env", "network", "optimizer", "loss", "target_update", "agent")
BOTH_SYNCS = "tau and target_period exclude each other: give one, for soft or for hard sync"

# Scores are on another scale when one of these differs, so they are neither ranked nor drawn together.
GAME_SETTINGS = ("env", "max_episode_steps", "size", "mode", "sticky_actions")
SCORING_SETTINGS = ("eval_epsilon", "eval_random_steps", "eval_max_steps")

_INHERITED = ("one_hot", "eval_random_steps")
_STEPS = {"low": 1, "high": MAX_STEPS}
_SHARE = {"low": 0, "high": 1}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config:
    """The settings of one run. Lengths and periods are in environment steps, summed over parallel environments."""

    # fmt: off
    env: str = setting("gridworld", "gridworld, a gymnax id, an Atari game, or your own as module:name")
    steps: int = setting(100_000, "length of a run; rounds up to a multiple of num_envs", **_STEPS)
    num_envs: int = setting(1, "environments stepped together in one run", low=1, high=65_536)
    max_episode_steps: int | None = setting(None, "time limit of an episode; none keeps the environment's, and 0 lifts "
                                            "the one that gymnax adds to MinAtar", low=0, high=MAX_STEPS)

    epsilon: float = setting(0.1, "chance of a random action, once annealed", **_SHARE, traced=True)
    epsilon_start: float = setting(1.0, "that chance until learning starts", **_SHARE, traced=True)
    epsilon_steps: int = setting(0, "steps from learning_starts over which it falls; 0 holds epsilon throughout",
                                 low=0, high=MAX_STEPS, traced=True)

    replay: bool = setting(True, "train on a replay buffer; without one, on the newest batch_size transitions")
    replay_capacity: int = setting(10_000, "transitions kept; rounds up to a multiple of num_envs",
                                   low=1, high=50_000_000)
    replay_share: float = setting(1.0, "draw only from this newest share of all the steps so far", above=0, high=1)
    replay_share_steps: int | None = setting(None, "replay_share: steps after which no more are left out", **_STEPS)
    batch_size: int = setting(64, "transitions in one update", low=1, high=65_536)
    learning_starts: int = setting(1000, "steps before the first update", low=0, high=MAX_STEPS)
    steps_per_update: int = setting(1, "steps between updates", **_STEPS)

    gamma: float = setting(0.99, "discount", **_SHARE, traced=True)
    loss: str = setting("squared", "squared, huber, or module:name", choices=("squared", "huber"))
    optimizer: str = setting("adam", "adam, rmsprop (centred), sgd, or module:name", choices=("adam", "rmsprop", "sgd"))
    learning_rate: float = setting(1e-3, "step size of the first update", above=0, high=1e30, traced=True)
    learning_rate_decay: Literal["constant", "linear", "cosine"] = setting("constant", "decay to 0 over the run")
    optimizer_epsilon: float | None = setting(None, "none: 1e-8 for adam, 0.01 / 32^2 for rmsprop", above=0)
    max_grad_norm: float | None = setting(None, "clip gradients to this global norm", above=0, traced=True)

    target_network: bool = setting(True, "bootstrap from a target network, not from the online one")
    target_period: int | None = setting(None, "steps between hard syncs; 1,000 if tau is none too",
                                        **_STEPS, traced=True)
    tau: float | None = setting(None, "soft sync: the online share mixed in after every update",
                                above=0, high=1, traced=True)
    target_update: str | None = setting(None, "your own sync rule, as module:name", choices=())

    network: str = setting("mlp", "mlp, linear, conv (for small grids), impala, atari2015, atari2013, atari_light, or "
                           "module:name",
                           choices=("mlp", "linear", "conv", "impala", *ATARI_NETWORKS))
    hidden: tuple[int, ...] = setting((64, 64), "widths of the dense layers of mlp, conv and atari_light",
                                      low=1, high=65_536)
    torso_width: int = setting(1, "multiplies the filters of every convolution", low=1, high=64)
    frame_differences: bool = setting(False, "the network sees what changed between frames, and the newest one",
                                      only="atari")
    layer_norm: bool = setting(False, "layer normalisation before each ReLU")
    scale_observations: bool = setting(False, "map observations from the bounds of their gymnax space to [-1, 1]")
    one_hot: Literal["all", "outer"] = setting(
        "all", "which Discrete observations become one-hot; outer leaves those in a Dict or Tuple as numbers")
    precision: Literal["float32", "bfloat16", "auto"] = setting(
        "float32", "operands of matrix products; auto is bfloat16 on accelerators and float32 on CPUs")
    learner: Literal["auto", "xla", "fused"] = setting("auto", "code that fits the network; fused is a GPU kernel")

    double: bool = setting(False, "the online network picks the next action, the target network values it")
    dueling: bool = setting(False, "split the output into a state value and advantages")
    n_step: int = setting(1, "rewards summed before bootstrapping", low=1, high=1000)
    n_step_end: int | None = setting(None, "a longer n_step falls to this, in a straight line", low=1, high=1000)
    n_step_steps: int = setting(400_000, "n_step_end: steps from the start over which it falls", **_STEPS)
    prioritized: bool = setting(False, "draw transitions in proportion to their TD error")
    priority_exponent: float = setting(0.6, "prioritized: power of the TD error", **_SHARE, traced=True)
    importance_start: float = setting(0.4, "prioritized: first exponent of the importance weights; it rises to 1",
                                      **_SHARE, traced=True)
    munchausen: bool = setting(False, "soft targets with a log-policy bonus")
    munchausen_temperature: float = setting(0.03, "munchausen: softmax temperature", above=0, traced=True)
    munchausen_scale: float = setting(0.9, "munchausen: weight of the bonus", **_SHARE, traced=True)
    agent: str | None = setting(None, "your own algorithm, a subclass of DQN, as module:Class", choices=())
    extra: Mapping[str, float] = setting({}, "sweepable numbers for your own pieces, as name=value")

    size: int = setting(4, "cells along a side of the board", low=4, high=64, only="gridworld")
    mode: Literal["static", "player", "random"] = setting("random", "which boards are dealt", only="gridworld")
    noise: float = setting(0.0, "uniform noise in [0, noise) on observations", low=0, only="gridworld")
    holdout: float = setting(0.0, "share of layouts kept out of training", low=0, high=0.99, only="gridworld")

    sticky_actions: float = setting(0.0, "chance that a frame repeats the last action", **_SHARE,
                                    only="atari or minatar")
    life_loss: Literal["end", "discount", "ignore"] = setting(
        "end", "a lost life ends the episode, only stops bootstrapping, or is ignored", only="atari")
    frame_size: int = setting(84, "pixels along a side of a frame", low=42, high=160, only="atari")
    noop_max: int = setting(30, "most no-op frames at the start of a game", low=1, high=1000, only="atari")
    fire_on_reset: bool = setting(True, "press FIRE at each reset", only="atari")
    clip_rewards: bool = setting(True, "learn from rewards clipped to [-1, 1]; scores are never clipped", only="atari")
    emulator_threads: int | None = setting(None, "none takes all usable CPUs, or half if they train too",
                                           low=1, high=1024, only="atari")

    log_period: int | None = setting(None, "steps between log points; none gives 100 points", **_STEPS)
    eval_period: int | None = setting(None, "steps between evaluations; none gives up to 4, as their cost allows; "
                                      "0 evaluates only at the end", low=0, high=MAX_STEPS)
    eval_episodes: int = setting(32, "episodes in one evaluation of one run", low=1, high=100_000)
    eval_epsilon: float = setting(0.0, "chance of a random action in evaluation", **_SHARE)
    eval_random_steps: int | None = setting(None, "random actions that open an evaluation episode; none gives 8 for "
                                            "greedy play of a game without chance, and else 0", low=0, high=MAX_STEPS)
    eval_max_steps: int = setting(27_000, "an evaluation episode is cut off after this many steps", **_STEPS)
    checkpoint_seconds: float | None = setting(600.0, "time between checkpoints; none saves only weights", low=0)
    tensorboard: bool = setting(False, "also write the curves for TensorBoard")
    wave_size: int | None = setting(None, "most runs trained at once; none fits them to memory", low=1, high=1_000_000)
    # fmt: on

    def __post_init__(self) -> None:
        for field in FIELDS.values():
            object.__setattr__(self, field.name, read_setting(field, getattr(self, field.name)))
        self._check_schedule()
        self._check_switches()
        self._check_environment()

    @classmethod
    def from_layers(cls, *layers: Mapping[str, Any]) -> Self:
        """The defaults with each layer of settings on top of the last. Only the outcome has to be consistent.

        Giving `tau` clears `target_period` from the layers below, and the reverse. Naming another kind of environment
        drops the settings that do not apply to it.
        """
        values: dict[str, Any] = {}
        for layer in map(clean_keys, layers):
            for name in layer.keys() - FIELDS.keys():
                raise unknown("setting", name, FIELDS)
            changes = {name: read_setting(FIELDS[name], value) for name, value in layer.items()}
            if changes.get("tau") and changes.get("target_period"):
                raise UsageError(BOTH_SYNCS)
            if changes.get("tau") or changes.get("target_period"):
                values |= {"tau": None, "target_period": None}
            if "env" in changes:
                values = _with_env(values, changes.pop("env"))
            values |= changes | {"extra": values.get("extra", {}) | changes.get("extra", {})}
        return cls(**values)

    def replace(self, **changes: Any) -> Self:
        """This config with one more layer on top."""
        return self.from_layers({name: getattr(self, name) for name in FIELDS}, changes)

    def continuing(self, saved: "Config") -> Self:
        """This config as a request to go on with `saved`, whose choices hold where this one leaves them open."""
        left_open = [name for name in _INHERITED if getattr(self, name) == FIELDS[name].default]
        return dataclasses.replace(self, **{name: getattr(saved, name) for name in left_open})

    @property
    def kind(self) -> names.Kind:
        return names.kind_of(self.env)

    @property
    def ticks(self) -> int:
        """Ticks in a run. A tick steps each of its environments once."""
        return self.ticks_in(self.steps)

    @property
    def updates(self) -> int:
        """Updates in a run."""
        return self.updates_after(self.ticks * self.num_envs)

    @property
    def hard_period(self) -> int | None:
        """Steps between hard syncs; None with soft sync or without a target network."""
        if not self.target_network or self.tau is not None:
            return None
        return self.target_period or DEFAULT_TARGET_PERIOD

    @property
    def shrinking(self) -> tuple[int, int] | None:
        """The length that n-step windows fall to and the steps that this takes; None if they keep their length."""
        return (self.n_step_end, self.n_step_steps) if self.n_step_end and self.n_step_end < self.n_step else None

    @property
    def log_ticks(self) -> int:
        """Ticks between log points."""
        if self.log_period:
            return self.ticks_in(self.log_period)
        return min(-(-self.ticks // 100), self.eval_ticks)

    @property
    def eval_ticks(self) -> int:
        """The fewest ticks between evaluations. Each falls on the next log point."""
        if self.eval_period is None:
            return -(-self.ticks // 4)
        return self.ticks_in(self.eval_period) or self.ticks

    @property
    def random_opening(self) -> int:
        """Random actions at the start of an evaluation episode. Without them, all episodes might be the same one."""
        if self.eval_random_steps is not None:
            return self.eval_random_steps
        return RANDOM_OPENING if self.eval_epsilon == self.sticky_actions == 0 and names.has_no_chance(self.env) else 0

    def ticks_in(self, steps: int) -> int:
        return -(-steps // self.num_envs)

    def updates_after(self, steps: Any) -> Any:
        """Updates made after `steps` steps, for an int or an integer array."""
        learning = steps - self.learning_starts
        return learning * (learning > 0) // self.steps_per_update

    def hyper(self) -> dict[str, float | int]:
        """The sweepable numbers in use, which the agent carries as arrays."""
        values = {name: getattr(self, name) for name in TRACED} | {"target_period": self.hard_period}
        return {name: value for name, value in values.items() if value is not None} | dict(self.extra)

    def _check_schedule(self) -> None:
        if self.tau is not None and self.target_period is not None:
            raise UsageError(BOTH_SYNCS)
        if self.hard_period is not None and self.hard_period < self.num_envs:
            raise UsageError(f"target_period {self.hard_period} is shorter than a tick of num_envs {self.num_envs}")
        if self.updates == 0:
            raise UsageError(
                f"the run ends before learning starts: steps is {self.steps:,}, but learning_starts is "
                f"{self.learning_starts:,} and steps_per_update is {self.steps_per_update:,}"
            )
        for name in ("num_envs", "batch_size"):
            if self.replay and self.replay_capacity < getattr(self, name):
                raise UsageError(f"replay_capacity {self.replay_capacity} is below {name} {getattr(self, name)}")
        if self.ticks // self.log_ticks > 1_000_000:
            raise UsageError("log_period and eval_period give more than the limit of 1,000,000 log points")

    def _check_switches(self) -> None:
        if self.double and not self.target_network:
            raise UsageError("double needs target_network: without one, the same network picks and values the action")
        if self.target_update and not self.target_network:
            raise UsageError("target_update needs target_network: there is nothing to sync")
        if self.prioritized and not self.replay:
            raise UsageError("prioritized needs replay: without a buffer there is nothing to choose from")
        if self.layer_norm and self.network == "linear":
            raise UsageError("layer_norm needs hidden layers, and network is linear")
        if self.network in ATARI_NETWORKS and self.frame_size % 21:
            raise UsageError(f"network {self.network} needs a frame_size that 21 divides, such as 42, 63 or 84")
        if self.torso_width > 1 and self.network in ("mlp", "linear"):
            raise UsageError(f"torso_width needs convolutions, and network is {self.network}; hidden sets its widths")
        for name in ("dueling", "layer_norm", "scale_observations", "torso_width", "frame_differences"):
            if getattr(self, name) != FIELDS[name].default and names.is_piece(self.network):
                raise UsageError(f"{name} changes the built-in networks only; build it into your own network")
        if len(self.hidden) > 64:
            raise UsageError(f"hidden has {len(self.hidden)} layers; the limit is 64")
        for name in self.extra.keys() & FIELDS.keys():
            raise UsageError(f"extra may not reuse the name of the setting {name}")

    def _check_environment(self) -> None:
        for name, field in FIELDS.items():
            if not _applies(name, self.env) and getattr(self, name) != field.default:
                raise UsageError(f"{name} applies to {field.metadata['only']} only, and env is {self.env!r}")
        if self.max_episode_steps == 0 and not names.is_minatar(self.env):
            raise UsageError(f"max_episode_steps 0 applies to minatar only, and env is {self.env!r}; give a number")
        if self.holdout and self.size > MAX_LISTED_SIZE:
            raise UsageError(f"holdout needs size {MAX_LISTED_SIZE} or less, where every board can be listed")


def _family(env: str) -> str:
    return "minatar" if names.is_minatar(env) else names.kind_of(env)


def _applies(name: str, env: str) -> bool:
    only = FIELDS[name].metadata.get("only")
    return only is None or _family(env) in only.split(" or ")


def _with_env(values: dict[str, Any], env: str) -> dict[str, Any]:
    old = values.get("env", "gridworld")
    if names.is_minatar(old):
        env = names.minatar_id(env) or env
        if names.is_bare_game(env):
            raise UsageError(
                f"MinAtar has no {env}: choose from {', '.join(names.MINATAR_GAMES)}. For the real game use the preset "
                f"atari, or give env {names.atari_game(env)}-v5 to keep these settings"
            )
    if _family(env) != _family(old):
        values = {name: value for name, value in values.items() if _applies(name, env)}
        if values.get("network") in ATARI_NETWORKS:
            del values["network"]
    return values | {"env": env}


FIELDS = {field.name: field for field in dataclasses.fields(Config)}
TRACED = tuple(name for name, field in FIELDS.items() if field.metadata.get("traced"))
