"""The suites of environments. Their packages are imported only when used: they take seconds, or are optional."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from jaxdqn.envs import atari, gridworld_graded
from jaxdqn.envs.base import Env
from jaxdqn.settings import names
from jaxdqn.settings.config import Config


class Suite(NamedTuple):
    """How to make a suite's environments, and what can be said of them without doing so."""

    make: Callable[[Config, Any], Env]  # From the config and the user's piece, if any.
    ids: Callable[[], Sequence[str]] = lambda: ()
    grades: Callable[[Config], Sequence[str]] = lambda config: ()  # The names of what `Env.grade` returns.
    extra_scores: Callable[[Config, float], dict[str, float | None]] = lambda config, score: {}
    extra_counts: Callable[[int], dict[str, int]] = lambda steps: {}
    protocol: Callable[[Config], str] = lambda config: ""  # The rules of play, where papers differ on them.


def _gymnax(config: Config, piece: Any) -> Env:
    from jaxdqn.envs import gymnax_envs

    return gymnax_envs.from_id(config) if piece is None else gymnax_envs.from_piece(config, piece)


def _gymnax_ids() -> list[str]:
    from jaxdqn.envs import gymnax_envs

    return gymnax_envs.discrete_ids()


def _minatar_protocol(config: Config) -> str:
    if not names.is_minatar(config.env):
        return ""
    steps = config.max_episode_steps
    limit = "gymnax's time limit" if steps is None else "no time limit but the game's own"
    return f"{config.env}: sticky_actions {config.sticky_actions:g}, {f'at most {steps:,} steps' if steps else limit}"


SUITES: dict[names.Kind, Suite] = {
    "gridworld": Suite(gridworld_graded.make, ids=lambda: ["gridworld"], grades=gridworld_graded.grade_names),
    "gymnax": Suite(_gymnax, ids=_gymnax_ids, protocol=_minatar_protocol),
    "atari": Suite(
        lambda config, _: atari.Atari(config),
        ids=lambda: names.ATARI_GAMES,
        extra_scores=lambda config, score: {"human_normalized": atari.human_normalized(config.env, score)},
        extra_counts=lambda steps: {"frames": atari.FRAMES_PER_STEP * steps},
        protocol=atari.protocol,
    ),
    "custom": Suite(_gymnax),
}


def suite_of(config: Config) -> Suite:
    return SUITES[config.kind]


def make_env(config: Config, piece: Any = None) -> Env:
    return suite_of(config).make(config, piece)
