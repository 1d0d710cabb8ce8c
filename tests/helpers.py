"""Small configs, probe environments and comparisons that several test files use."""

import functools
import hashlib
import json
import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from gymnax.environments import environment, spaces

import jaxdqn
from jaxdqn.cli.main import main
from jaxdqn.loops import episodes

TINY = dict(
    steps=640,
    num_envs=4,
    steps_per_update=4,
    learning_starts=32,
    batch_size=16,
    replay_capacity=512,
    hidden=(16,),
    target_period=40,
    log_period=160,
    eval_period=0,
    eval_episodes=4,
    epsilon_steps=300,
)


def tiny(**changes):
    return jaxdqn.Config.from_layers(TINY, changes)


def tiny_flags(**changes):
    settings = TINY | changes
    return [word for name, x in settings.items() for word in (f"--{name}", *map(str, x if type(x) is tuple else [x]))]


def cli(capsys, *words):
    """The exit status, stdout and stderr of a command run in this process."""
    status = main([str(word) for word in words])
    return (status, *capsys.readouterr())


def cli_json(capsys, *words):
    status, out, err = cli(capsys, *words, "--json")
    assert status == 0, err
    return json.loads(out)


def spawn(*words, **options):
    command = [sys.executable, "-m", "jaxdqn", *map(str, words)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options)


def stand_in(folder, name, script):
    (folder / name).write_text(f"#!/usr/bin/env bash\n{script}\n")
    (folder / name).chmod(0o755)
    return os.environ | {"PATH": f"{folder}:{os.environ['PATH']}", "JAXDQN_EXTRAS": ""}


def fingerprint(folder):
    files = sorted(path for path in folder.rglob("*") if path.is_file() and path.name != ".lock")
    return {str(path.relative_to(folder)): hashlib.sha256(path.read_bytes()).hexdigest() for path in files}


def assert_same(first, second, atol=0.0):
    """The same pytree of finite numbers. Two runs that both diverged are not the same run."""
    assert sum(map(np.size, jax.tree.leaves(first))), "there is nothing to compare"

    def compare(a, b):
        assert np.shape(a) == np.shape(b)
        assert np.isfinite(a).all(), "a number is not finite"
        np.testing.assert_allclose(a, b, rtol=0, atol=atol, equal_nan=False)

    jax.tree.map(compare, first, second)


def assert_same_curves(first, second, atol=0.0):
    """Like `assert_same`, but both may be NaN where nothing was measured, if every curve measured something."""
    if isinstance(first, dict):
        assert not np.any(first.get("diverged", False)), "a run diverged"

    def compare(a, b):
        a, b = np.asarray(a), np.asarray(b)
        if a.dtype.kind in "UO":  # A swept setting.
            return np.testing.assert_array_equal(a, b, strict=True)
        np.testing.assert_array_equal(np.isnan(a), np.isnan(b), strict=True)
        assert_same(a[~np.isnan(a)], b[~np.isnan(b)], atol)

    assert jax.tree.leaves(first), "there is nothing to compare"
    jax.tree.map(compare, first, second)


def all_params(result):
    return [result.params(run) for run in range(len(result.runs))]


def run(dqn, seed=0):
    return jax.jit(dqn.run)(jax.random.key(seed))


def arena(dqn, key):
    return episodes.JaxArena(dqn.env, key, dqn.config.eval_episodes)


def play(dqn, params, key, start=None, until=None):
    """An evaluation's episodes."""
    choose, start = functools.partial(episodes.choose_actions, dqn, params, key), start or arena(dqn, key).start()
    return episodes.play(arena(dqn, key), choose, start, dqn.config.eval_max_steps if until is None else until)


@struct.dataclass
class ProbeState(environment.EnvState):
    long: bool = False


class Counter(environment.Environment):
    """Observations count the steps, each pays 1, and actions do nothing."""

    def __init__(self, limit=3, terminate_at=None, count=True):
        self.limit, self.terminate_at, self.count = limit, terminate_at, count

    @property
    def default_params(self):
        return environment.EnvParams(max_steps_in_episode=self.limit)

    def action_space(self, params):
        return spaces.Discrete(2)

    def see(self, state):
        return jnp.array([state.time if self.count else 1], jnp.float32)

    def reset_env(self, key, params):
        state = ProbeState(time=0, long=jax.random.bernoulli(key))
        return self.see(state), state

    def step_env(self, key, state, action, params):
        state = state.replace(time=state.time + 1)
        return self.see(state), state, self.pay(action), self.ends(state), {}

    def pay(self, action):
        return 1.0

    def ends(self, state):
        return state.time == (self.terminate_at or -1)


class Masked(Counter):
    """A pytree observation. Action 2 is never legal and would pay 100; a final state has no legal action."""

    def __init__(self):
        super().__init__(limit=10, terminate_at=2)

    def action_space(self, params):
        return spaces.Discrete(3)

    def see(self, state):
        mask = jnp.array([True, state.time == 0, False]) & (state.time < 2)
        return {"time": jax.nn.one_hot(state.time, 3), "action_mask": mask}

    def pay(self, action):
        return jnp.array([-1.0, -2.0, 100.0])[action]
