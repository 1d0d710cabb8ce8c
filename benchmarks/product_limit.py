"""A contender that only multiplies large matrices, for as much arithmetic as jaxdqn's own products hold."""

import math

import jax
from peers import Trainer

from jaxdqn import DQN, Config

_SIDE = 1024


def multiplications_a_tick(config: Config) -> float:
    """In one run's products, for plain DQN with the network `mlp` or `conv`."""
    dqn = DQN(config)
    sizes = {name: layer["kernel"].size for name, layer in dqn.state_shapes.params.items()}
    if config.network == "conv":
        sizes["conv_0"] *= math.prod(side - 2 for side in dqn.env.example.shape[:2])
    forward, trained = sum(sizes.values()), config.batch_size * config.num_envs / config.steps_per_update
    backward = 2 * forward - sizes.get("conv_0", sizes["hidden_0"])  # The observations need no gradient.
    targets = config.num_envs * (1 + dqn.buffer.rows / config.hard_period) if dqn.tricks.target_cache else trained
    return (config.num_envs + targets + trained) * forward + trained * backward


def limit(config: Config, seeds: int) -> Trainer:
    matrix, square = jax.random.normal(jax.random.key(0), (_SIDE, _SIDE)), jax.jit(lambda x: x @ x)
    products_a_tick = seeds * multiplications_a_tick(config) / _SIDE**3

    def advance(owed: float, ticks: int) -> float:
        owed += ticks * products_a_tick
        for _ in range(round(owed)):
            square(matrix).block_until_ready()
        return owed - round(owed)

    return 0.0, advance
