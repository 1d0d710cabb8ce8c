"""Atari on the real emulator."""

import gc
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import psutil
import pytest
from helpers import all_params, assert_same, cli, cli_json
from PIL import Image

import jaxdqn
from jaxdqn.agent import emulator_loop, evaluation, metrics
from jaxdqn.envs import atari, names
from jaxdqn.experiment import runners
from jaxdqn.experiment.plan import Plan
from jaxdqn.experiment.timing import Stopwatch

SMALL = dict(
    steps=240,
    num_envs=4,
    learning_starts=200,
    replay_capacity=160,
    batch_size=4,
    target_period=40,
    network="atari2013",
    log_period=120,
    eval_period=0,
    eval_episodes=2,
    eval_max_steps=20,
)


def small(**changes):
    return jaxdqn.preset("atari", **SMALL | changes)


class Watched:
    """The product's act-and-store loop, beside a twin EnvPool that stacks its own frames."""

    def __init__(self, config):
        self.dqn, seeds = jaxdqn.DQN(config), list(range(config.num_envs))
        self.state = jax.jit(self.dqn.init)(jax.random.key(0))
        self.emulators = atari.Emulators(config, seeds)
        self.twin = atari.make_pool(config, seeds, stack_num=4)
        self.observe = jax.jit(lambda state, step: emulator_loop.observe(self.dqn, state, step), donate_argnums=0)
        self.stacks, self.actions, self.results = [self.twin.reset()[0]], [], []
        self.state, self.action = self.observe(self.state, self.emulators.receive())

    def step(self):
        self.actions.append(np.asarray(self.action))
        self.emulators.send(self.actions[-1])
        stack, *result = self.twin.step(self.actions[-1])
        self.stacks.append(stack)
        self.results.append(result)
        self.state, self.action = self.observe(self.state, self.emulators.receive())


@pytest.mark.parametrize("life_loss", ["end", "discount"])
def test_replay_holds_what_the_actor_saw_and_scores_are_whole_games(life_loss):
    config = small(env="Breakout", network="linear", epsilon=1, life_loss=life_loss, max_episode_steps=160)
    loop, totals, seen = Watched(config), np.zeros(4), {"life": 0, "game": 0, "limit": 0}
    gather = jax.jit(lambda replay: loop.dqn.buffer.gather(replay, jnp.arange(160), 0.5))
    current = jax.jit(lambda state: emulator_loop.current_stacks(loop.dqn, state))
    scores, ended, lives, expected = [], np.zeros(4, bool), np.full(4, 5), {}
    for tick in range(1, 500):
        loop.step()
        reward, terminated, truncated, info = loop.results[-1]
        np.testing.assert_array_equal(current(loop.state), loop.stacks[-1])
        over, lost = info["terminated"] == 1, info["lives"] < lives
        expected[tick] = (~ended, np.where(over | lost, 0, 0.5), np.sign(reward))
        seen = {
            "life": seen["life"] + (lost & ~over).sum(),
            "game": seen["game"] + over.sum(),
            "limit": seen["limit"] + truncated.sum(),
        }
        totals += info["reward"]
        scores += totals[over | truncated].tolist()
        totals[over | truncated] = 0
        ended, lives = terminated | truncated, info["lives"]
        if tick % 37 == 0:
            batch = jax.device_get(gather(loop.state.replay))
            for past in range(max(1, tick - 39), tick + 1):
                rows, (real, discount, clipped) = past % 40 * 4 + np.arange(4), expected[past]
                np.testing.assert_array_equal(batch.weight[rows], real)
                np.testing.assert_array_equal(batch.obs[rows], loop.stacks[past - 1])
                np.testing.assert_array_equal(batch.next_obs[rows], loop.stacks[past])
                assert_same((batch.action[rows], batch.reward[rows]), (loop.actions[past - 1], clipped))
                assert_same(
                    batch.discount[rows][real & ~loop.results[past - 1][2]], discount[real & ~loop.results[past - 1][2]]
                )
    assert min(seen.values()) > 0
    logged = metrics.log_point(loop.dqn, loop.state)[1]
    assert (logged["episodes"], logged["return"]) == (len(scores), pytest.approx(np.mean(scores)))


def test_reset_steps_are_neither_trained_on_nor_counted_in_an_episode():
    loop = Watched(small(env="Pong", network="linear", num_envs=1, max_episode_steps=3))
    for _ in range(8):
        loop.step()
    assert loop.dqn.buffer.gather(loop.state.replay, jnp.arange(9), 0.5).weight.tolist() == [0, 1, 1, 1, 0, 1, 1, 1, 0]
    assert metrics.log_point(loop.dqn, loop.state)[1]["length"] == 3


def test_scores_are_unclipped_span_lives_and_are_not_carried_over():
    class Scripted:
        # Points, life lost, time limit, game over, lives, steps into the game.
        script = iter(
            [
                (0, 0, 0, 0, 2, 0),
                (4, 1, 0, 0, 1, 1),
                (0, 0, 0, 0, 1, 1),
                (7, 0, 1, 0, 1, 2),
                (0, 0, 0, 0, 2, 0),
                (5, 1, 0, 0, 1, 1),
                (0, 0, 0, 0, 2, 1),
            ]
        )

        def recv(self):
            points, lost, limit, over, lives, elapsed = np.array(next(self.script))[:, None]
            info = {"terminated": over, "lives": lives, "elapsed_step": elapsed}
            return np.zeros((1, 1, 84, 84), np.uint8), points.astype(np.float32), lost > 0, limit > 0, info

    config = small(network="linear", num_envs=1)
    emulators, episodes, scores = atari.Emulators(config, [0]), jaxdqn.DQN(config).init(jax.random.key(0)).episodes, []
    emulators.close()
    emulators._pool = Scripted()
    for _ in range(7):  # The second game ends unannounced, within the no-ops after its lost life.
        step = emulators.receive()
        assert step.reward <= 1
        episodes = episodes.add(step.score, step.game_over, step.skip)
        scores += [float(episodes.finished[0, 0]) - sum(scores)] if step.game_over else []
    assert scores == [11, 5]


def test_evaluation_sums_whole_games_and_marks_those_cut_off():
    config = small(env="SpaceInvaders")
    fire = np.ones(1, np.int32)
    twin, total, ended = atari.make_pool(config, [3]), 0, False
    twin.reset()
    while not ended:
        _, reward, _, _, info = twin.step(fire)
        total, ended = total + reward[0], info["terminated"][0]
    whole, cut = (evaluation.play_games(atari.make_pool(config, [3]), lambda *_: fire, cap) for cap in (27_000, 100))
    assert (whole.score[0], whole.cut_off[0], cut.cut_off[0]) == (total, False, True)
    assert total > cut.score[0] >= 5


def test_seeds_are_disjoint_between_runs_and_from_evaluation():
    seeds = [
        seed
        for evaluating in (False, True)
        for seed in atari.emulator_seeds([0, 1, 2**31 - 2], 256, evaluation=evaluating, tick=9)
    ]
    assert len(set(seeds)) == 6 * 256
    assert 0 <= min(seeds) <= max(seeds) < 2**31


@pytest.mark.parametrize("actions", [[0], [0, 4], [-1, 0]])
def test_bad_actions_never_reach_envpool(actions):
    emulators = atari.Emulators(small(), [0, 1])
    with pytest.raises(ValueError, match="2 actions from 0 to 3"):
        emulators.send(np.array(actions))
    emulators.close()


def test_a_million_steps_take_7_gb():
    replay = jaxdqn.DQN(jaxdqn.preset("atari")).state_shapes.replay
    assert 7.0e9 < sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(replay)) < 7.1e9


def test_the_game_list_is_envpools():
    assert {f"{game}-v5" for game in names.ATARI_GAMES} == set(atari.import_envpool().list_all_envs())
    assert atari.human_normalized("breakout", 30.5) == 1


def test_without_envpool_the_error_gives_the_install_command():
    code = "import sys, importlib.util as u; f = u.find_spec\n"
    code += "u.find_spec = lambda n, *a: None if n == 'envpool' else f(n, *a)\n"
    code += "from jaxdqn.cli.main import main; sys.exit(main(['bench', 'atari']))"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode == 2
    assert "pip install '.[atari]'" in done.stderr


def test_training_repeats_exactly_resumes_and_leaves_no_threads(tmp_path, capsys):
    config = small(env="space_invaders", double=True, dueling=True, n_step=3, prioritized=True, munchausen=True)
    first = jaxdqn.train(config, seeds=2, out=tmp_path)
    gc.collect()
    threads = psutil.Process().num_threads()
    assert_same(
        all_params(first), all_params(jaxdqn.train(config.replace(log_period=44, emulator_threads=64), seeds=2))
    )
    assert psutil.Process().num_threads() < threads + 8
    status, _, err = cli(capsys, "resume", tmp_path, "--steps", 280)
    assert status == 0
    assert "sticky_actions 0, life_loss end, noop_max 30, fire_on_reset true" in err
    report = cli_json(capsys, "eval", tmp_path)
    assert (report["env_steps"], report["frames"], report["updates"], report["runs"][0]["cut_off"]) == (
        280,
        1120,
        20,
        2,
    )
    q = jaxdqn.load(tmp_path).q_values(np.zeros((3, 4, 84, 84), np.uint8))
    assert q.shape == (2, 3, 6)
    assert np.isfinite(q).all()
    assert Image.open(jaxdqn.watch(tmp_path, tmp_path / "film.gif", max_frames=5)).n_frames == 5


def test_bench_shows_both_halves():
    report = jaxdqn.bench(small(network="linear"), seconds=0.1)
    assert min(report["emulator_steps_per_second"], report["learner_steps_per_second"]) > 0


@pytest.mark.parametrize("seeds", [1, 2])
def test_a_tick_never_copies_the_frames(seeds):
    config = small(network="linear", replay_capacity=10_000)
    runner = runners.make_runner(jaxdqn.DQN(config), seeds, Stopwatch(), only_run=seeds == 1)
    runner.start(Plan(config, seeds).runs)
    runner.advance(1)
    runner.close()
    for program in (runner._observe, runner._learn):
        assert program._compiled.memory_analysis().temp_size_in_bytes < 0.25 * seeds * 10_000 * 84 * 84
