"""The Atari peers written in PyTorch, on a jaxdqn config's network and schedule. They need the extra torch-peers."""

import copy
from typing import Any

import torch
from peers import Trainer
from torch import nn

from jaxdqn import DQN, Config, networks
from jaxdqn.settings.names import atari_game


def torso(config: Config) -> nn.Sequential:
    """Frames from 0 to 1 -> the activations of the last hidden layer."""
    shape = networks.make_network(config.network, 1)
    parts, channels, side = [], 4, config.frame_size
    for filters, size, stride in shape.convolutions:
        parts += [nn.Conv2d(channels, filters, size, stride), nn.ReLU(inplace=True)]
        channels, side = filters, (side - size) // stride + 1
    return nn.Sequential(*parts, nn.Flatten(), nn.Linear(channels * side**2, shape.hidden[0]), nn.ReLU(inplace=True))


def sb3(config: Config, seeds: int) -> Trainer:
    """Stable-Baselines3's DQN with its own wrappers of the same game. Its seeds would run one after another."""
    import ale_py  # noqa: F401 (It registers the games.)
    import stable_baselines3
    from stable_baselines3.common.env_util import make_atari_env
    from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
    from stable_baselines3.common.vec_env import VecFrameStack

    class Features(BaseFeaturesExtractor):
        def __init__(self, space: Any) -> None:
            layers = torso(config)
            super().__init__(space, layers[-2].out_features)
            self.layers = layers

        def forward(self, frames: torch.Tensor) -> torch.Tensor:
            return self.layers(frames)

    game = f"{atari_game(config.env)}NoFrameskip-v4"
    envs = make_atari_env(game, config.num_envs, seed=0)
    model = stable_baselines3.DQN(
        "CnnPolicy",
        VecFrameStack(envs, 4),
        policy_kwargs={"features_extractor_class": Features, "net_arch": []},
        learning_rate=config.learning_rate,
        buffer_size=config.replay_capacity,
        learning_starts=config.learning_starts,
        batch_size=config.batch_size,
        train_freq=max(1, config.steps_per_update // config.num_envs),
        gradient_steps=max(1, config.num_envs // config.steps_per_update),
        target_update_interval=config.hard_period,
        exploration_initial_eps=config.epsilon,
        exploration_final_eps=config.epsilon,
    )

    def advance(_: None, ticks: int) -> None:
        model.learn(ticks * config.num_envs * seeds, reset_num_timesteps=False)

    return None, advance


def tuned_updates(config: Config, seeds: int) -> Trainer:
    """Updates alone, on a fixed batch, with channels last and fused Adam."""
    torch.set_flush_denormal(True)  # As XLA does.
    actions = DQN(config).env.num_actions
    online = nn.Sequential(layers := torso(config), nn.Linear(layers[-2].out_features, actions))
    target = copy.deepcopy(online.to(memory_format=torch.channels_last))
    optimizer = torch.optim.Adam(online.parameters(), config.learning_rate, fused=True)
    obs, next_obs = torch.randint(256, (2, config.batch_size, 4, *[config.frame_size] * 2), dtype=torch.uint8)
    action, reward = torch.randint(actions, (config.batch_size, 1)), torch.rand(config.batch_size)

    def scaled(frames: torch.Tensor) -> torch.Tensor:
        return frames.contiguous(memory_format=torch.channels_last).float().div_(255)

    def advance(_: None, ticks: int) -> None:
        for _update in range(ticks * config.num_envs * seeds // config.steps_per_update):
            with torch.no_grad():
                targets = reward + config.gamma * target(scaled(next_obs)).amax(1)
            optimizer.zero_grad()
            nn.functional.mse_loss(online(scaled(obs)).gather(1, action)[:, 0], targets).backward()
            optimizer.step()

    return None, advance
