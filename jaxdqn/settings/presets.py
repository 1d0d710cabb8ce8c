"""Tuned starting points."""

from typing import Any

from jaxdqn.errors import unknown
from jaxdqn.settings.config import Config
from jaxdqn.settings.values import clean_name

# fmt: off
_CLASSIC: dict[str, Any] = dict(
    steps=200_000, num_envs=8, steps_per_update=8, replay_capacity=100_000, epsilon=0.05, epsilon_steps=20_000,
    learning_rate_decay="linear",
)
_MINATAR: dict[str, Any] = dict(
    env="Breakout-MinAtar", steps=5_000_000, num_envs=32, steps_per_update=16, batch_size=64, replay_capacity=100_000,
    learning_starts=5000, network="conv", hidden=(128,), learning_rate=1e-3, loss="huber", target_period=4000,
    epsilon=0.05, epsilon_steps=100_000,
    learning_rate_decay="linear",  # At a constant rate, the final weights may score a sixth of the training return.
    eval_epsilon=0.05,  # These games have little chance in them, so greedy play would see few different ones.
)

PRESETS: dict[str, tuple[str, dict[str, Any]]] = {
    "gridworld": ("Gridworld with random boards, tuned to win nearly all of them", dict(
        steps=800_000, num_envs=32, steps_per_update=32, batch_size=128, replay_capacity=65_536, learning_starts=1024,
        hidden=(150, 100), gamma=0.9, epsilon=0.5, learning_rate=5e-3, learning_rate_decay="cosine",
        target_period=3200, eval_episodes=256,
    )),
    "gridworld-book": ("the recipe of Deep Reinforcement Learning in Action, chapter 3", dict(
        steps=40_000, noise=0.01, batch_size=200, replay_capacity=1000, learning_starts=200, hidden=(150, 100),
        gamma=0.9, epsilon=0.3, learning_rate=1e-3, target_period=500, eval_episodes=256,
    )),
    "cartpole": ("CartPole-v1", _CLASSIC | dict(env="CartPole-v1", learning_rate=6e-3, target_period=200)),
    "acrobot": ("Acrobot-v1", _CLASSIC | dict(env="Acrobot-v1", learning_rate=3e-3, target_period=800)),
    "mountaincar": ("MountainCar-v0, with 5-step returns", _CLASSIC | dict(
        env="MountainCar-v0", steps=300_000, learning_rate=4e-3, target_period=2400, epsilon=0.1, epsilon_steps=0,
        n_step=5, scale_observations=True,
    )),
    "minatar": ("plain DQN on the MinAtar games", _MINATAR),
    "minatar-best": ("MinAtar, with the best combination of switches found", _MINATAR | dict(
        double=True, dueling=True, n_step=3, prioritized=True, layer_norm=True, epsilon=0.01, learning_rate=2e-3,
    )),
    "atari": ("Atari, with many emulators and 8 samples trained per step", dict(
        env="Breakout", steps=10_000_000, num_envs=256, steps_per_update=4, batch_size=32, replay_capacity=1_000_000,
        learning_starts=80_000, network="atari2015", learning_rate=1e-4, target_period=1000, epsilon=0.01,
        epsilon_steps=1_000_000, eval_episodes=30, eval_epsilon=0.05, eval_max_steps=4500,
    )),
    "atari-fast": ("Atari on a laptop's CPU, from small frames", dict(
        env="Pong", steps=207_000, num_envs=36, steps_per_update=12, batch_size=32, replay_capacity=300_000,
        replay_share=0.2, replay_share_steps=200_000, learning_starts=4000, network="atari_light", hidden=(128, 128),
        frame_size=42, frame_differences=True, dueling=True, prioritized=True, priority_exponent=0.7, n_step=48,
        n_step_end=3, n_step_steps=300_000, gamma=0.97, learning_rate=1e-3, learning_rate_decay="linear",
        optimizer_epsilon=1e-5, target_period=720, epsilon=0.01, epsilon_steps=20_000, eval_episodes=16,
        eval_epsilon=0.001, eval_max_steps=4500,
    )),
    "atari-nature": ("Atari, with the settings of Mnih et al. 2015", dict(
        env="Breakout", steps=50_000_000, steps_per_update=4, batch_size=32, replay_capacity=1_000_000,
        learning_starts=50_000, network="atari2015", optimizer="rmsprop", learning_rate=2.5e-4, loss="huber",
        target_period=10_000, epsilon=0.1, epsilon_steps=1_000_000, life_loss="discount", fire_on_reset=False,
        log_period=250_000, eval_period=250_000, eval_episodes=30, eval_epsilon=0.05, eval_max_steps=4500,
    )),
}
# fmt: on


def preset_settings(name: str) -> dict[str, Any]:
    spelt = clean_name(name).replace("_", "-")
    if spelt not in PRESETS:
        raise unknown("preset", name, PRESETS)
    return PRESETS[spelt][1]


def preset(name: str, **changes: Any) -> Config:
    """The named preset, with `changes` to any of its settings."""
    return Config.from_layers(preset_settings(name), changes)
