"""Atari on the real emulator."""

import collections
import gc
import subprocess
import sys
import types

import jax
import jax.numpy as jnp
import numpy as np
import psutil
import pytest
from helpers import all_params, assert_same, cli, cli_json
from PIL import Image

import jaxdqn
from jaxdqn.envs import atari
from jaxdqn.experiment import runners
from jaxdqn.experiment.timing import Stopwatch
from jaxdqn.loops import episodes, host
from jaxdqn.reports import films
from jaxdqn.settings import names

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


def test_a_wave_whose_first_update_runs_out_of_memory_is_split(tmp_path, monkeypatch):
    learn = runners.HostRunner.learn

    def within_memory(self):
        if self.spread.runs > 1 and self.dqn.updates_by(self.tick):
            raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory")
        learn(self)

    monkeypatch.setattr(runners.HostRunner, "learn", within_memory)
    result = jaxdqn.train(small(network="linear", num_envs=1, steps=16, learning_starts=8), seeds=2, out=tmp_path)
    assert [wave.runs for wave in result.manifest.waves] == [[0], [1]]


class Spy:
    """Stands between `Emulators` and its pool, and keeps what goes in and what comes out."""

    def __init__(self, emulators):
        self.pool, self.sent, self.infos = emulators._pool, [], []
        emulators._pool = self

    def send(self, actions, *rows):
        self.sent.append(actions)
        self.pool.send(actions, *rows)

    def recv(self):
        result = self.pool.recv()
        self.infos.append(result[-1])
        return result


class Watched:
    """The product's act-and-store loop, beside a twin EnvPool that gets the same keys and stacks its own frames."""

    def __init__(self, config):
        self.dqn, seeds = jaxdqn.DQN(config), list(range(config.num_envs))
        self.state = jax.jit(self.dqn.init)(jax.random.key(0))
        self.emulators = atari.Emulators(config, seeds)
        self.spy, self.twin = Spy(self.emulators), atari.make_pool(config, seeds, stack_num=4)
        self.observe = jax.jit(lambda state, step: host.observe(self.dqn, state, step), donate_argnums=0)
        self.stacks, self.actions, self.results = [self.twin.reset()[0]], [], []
        self.state, self.action = self.observe(self.state, self.emulators.receive())

    def step(self):
        self.actions.append(np.asarray(self.action))
        self.emulators.send(self.actions[-1])
        stack, *result = self.twin.step(self.spy.sent[-1])
        self.stacks.append(stack)
        self.results.append(result)
        step = self.emulators.receive()
        self.state, self.action = self.observe(self.state, step)
        return step


@pytest.mark.parametrize("life_loss", ["end", "discount"])
def test_replay_holds_what_the_actor_saw_and_scores_are_whole_games(life_loss):
    config = small(env="Breakout", network="linear", epsilon=1, life_loss=life_loss, max_episode_steps=160)
    loop, totals, seen = Watched(config), np.zeros(4), collections.Counter()
    gather = jax.jit(lambda replay: loop.dqn.buffer.gather(replay, jnp.arange(160), 0.5))
    current = jax.jit(lambda state: host.current_obs(loop.dqn, state))
    scores, ended, lives, expected = [], np.zeros(4, bool), np.full(4, 5), {}
    for tick in range(1, 500):
        real = ~loop.step().skip
        reward, over, truncated, info = loop.results[-1]
        np.testing.assert_array_equal(current(loop.state), loop.stacks[-1])
        np.testing.assert_array_equal(loop.spy.sent[-1][real], loop.actions[-1][real])
        assert not (real & ended).any()
        assert life_loss == "end" or (real | ended).all()
        lost = info["lives"] < lives
        expected[tick] = (real, np.where(over | lost, 0, 0.5), np.sign(reward))
        seen.update(life=(lost & ~over).sum(), game=over.sum(), limit=truncated.sum())
        totals += info["reward"]
        scores += totals[over | truncated].tolist()
        totals[over | truncated] = 0
        ended, lives = over | truncated | (lost & (life_loss == "end")), info["lives"]
        if tick % 37 == 0:
            batch = jax.device_get(gather(loop.state.replay))
            for past in range(max(1, tick - 39), tick + 1):
                rows, (real, discount, clipped) = past % 40 * 4 + np.arange(4), expected[past]
                np.testing.assert_array_equal(batch.weight[rows], real)
                np.testing.assert_array_equal(batch.obs[rows], loop.stacks[past - 1])
                np.testing.assert_array_equal(batch.next_obs[rows], loop.stacks[past])
                assert_same(
                    (batch.action[rows], batch.reward[rows], batch.discount[rows][real]),
                    (loop.actions[past - 1], clipped, discount[real]),
                )
    assert min(seen.values()) > 0
    logged = loop.dqn.metrics(loop.state)
    assert (logged["episodes"], logged["return"]) == (len(scores), pytest.approx(np.mean(scores)))


def atlantis_counter(ram):
    """The score on Atlantis's screen: hundreds, as six decimal digits in the console's memory."""
    return 100 * int("".join(f"{ram[address]:02x}" for address in (0x21, 0x23, 0x22)))


@pytest.mark.parametrize("life_loss", ["end", "discount", "ignore"])
def test_scores_equal_the_games_own_counter(life_loss):
    emulators = atari.Emulators(small(env="Atlantis", life_loss=life_loss), [1, 2])
    spy, random, score = Spy(emulators), np.random.default_rng(0), emulators.receive().score
    while spy.infos[-1]["lives"].min() > 1:
        emulators.send(random.integers(4, size=2))
        score += emulators.receive().score
    assert score.min() > 0
    assert score.tolist() == [atlantis_counter(ram) for ram in spy.infos[-1]["ram"]]


def test_evaluations_and_films_equal_the_games_own_counter(monkeypatch):
    made, make_pool = [], atari.make_pool

    def recording_pool(*arguments, **options):
        pool, rams = make_pool(*arguments, **options), []
        made.append(rams)
        receive = pool.recv
        pool.recv = lambda **keywords: (result := receive(**keywords), rams.append(result[-1]["ram"][0]))[0]
        return pool

    config = small(env="Atlantis", network="linear", eval_epsilon=1, eval_episodes=1, eval_max_steps=1000)
    monkeypatch.setattr(atari, "make_pool", recording_pool)
    result = jaxdqn.train(config)
    assert result.runs[0]["score"] == atlantis_counter(made[-1][-1]) > 0
    *_, last = films.play(result, max_frames=1000)
    assert last.score == atlantis_counter(made[-1][-1]) > 0


def play_until_a_life_is_lost(config, action=1):
    emulators = atari.Emulators(config, [0])
    spy, steps = Spy(emulators), [emulators.receive()]
    while spy.infos[-1]["lives"] == spy.infos[0]["lives"]:
        emulators.send(np.array([action]))
        steps.append(emulators.receive())
    return emulators, spy, steps


@pytest.mark.parametrize(("life_loss", "terminated"), [("end", True), ("discount", True), ("ignore", False)])
def test_a_life_lost_on_the_time_limits_own_step_is_terminated(life_loss, terminated):
    limit = len(play_until_a_life_is_lost(small())[2]) - 1
    last = play_until_a_life_is_lost(small(life_loss=life_loss, max_episode_steps=limit))[2][-1]
    assert (last.terminated[0], last.truncated[0], last.game_over[0]) == (terminated, True, True)


@pytest.mark.parametrize(
    ("changes", "last_key"), [({}, 1), ({"fire_on_reset": False}, 0), ({"env": "MsPacman"}, 0), ({"noop_max": 1}, 1)]
)
def test_a_new_life_opens_with_no_ops_and_fire(changes, last_key):
    config = small(**changes)
    emulators, spy, steps = play_until_a_life_is_lost(config)
    while len(spy.sent) < len(steps) or spy.sent[-1] != 2:
        emulators.send(np.array([2]))
        skipped = emulators.receive().skip[0]
        assert skipped == (spy.sent[-1] != 2)
    *no_ops, last, _ = np.concatenate(spy.sent[len(steps) - 1 :])
    assert (no_ops, last) == ([0] * len(no_ops), last_key)
    assert 4 * len(no_ops) < config.noop_max
    assert no_ops or config.noop_max == 1


def test_reset_steps_are_neither_trained_on_nor_counted_in_an_episode():
    loop = Watched(small(env="Pong", network="linear", num_envs=1, max_episode_steps=3))
    for _ in range(8):
        loop.step()
    assert loop.dqn.buffer.gather(loop.state.replay, jnp.arange(9), 0.5).weight.tolist() == [0, 1, 1, 1, 0, 1, 1, 1, 0]
    assert loop.dqn.metrics(loop.state)["length"] == 3


def test_scores_are_unclipped_span_lives_and_are_not_carried_over():
    class Scripted:
        # Points, time limit, game over, lives, steps into the game. The second game ends while a life opens.
        script = iter(
            [(0, 0, 0, 2, 0), (4, 0, 0, 1, 1), (7, 1, 0, 1, 2), (0, 0, 0, 2, 0), (2, 0, 0, 1, 1), (3, 0, 1, 0, 2)]
        )

        def recv(self):
            points, limit, over, lives, elapsed = np.array(next(self.script))[:, None]
            info = {"terminated": over, "lives": lives, "elapsed_step": elapsed, "env_id": np.array([0])}
            return np.zeros((1, 1, 84, 84), np.uint8), points.astype(np.float32), over > 0, limit > 0, info

    config = small(network="linear", num_envs=1)
    emulators, counted, scores = atari.Emulators(config, [0]), jaxdqn.DQN(config).init(jax.random.key(0)).episodes, []
    emulators.close()
    emulators._pool = Scripted()
    for _ in range(6):
        step = emulators.receive()
        assert step.reward == min(step.score, 1)
        counted = counted.add(step.score, step.game_over, step.skip)
        scores += [float(counted.finished[0, 0]) - sum(scores)] if step.game_over else []
    assert scores == [11, 5]


def test_evaluation_sums_whole_games_and_marks_those_cut_off():
    config = small(env="SpaceInvaders", life_loss="discount")
    fire = np.ones(1, np.int32)
    twin, total, ended = atari.make_pool(config, [3]), 0, False
    twin.reset()
    while not ended:
        _, reward, _, _, info = twin.step(fire)
        total, ended = total + reward[0], info["terminated"][0]
    arenas = [episodes.HostArena(atari.Emulators(config, [3], stacked=True)) for _ in range(2)]
    whole, cut = (
        episodes.play(x, lambda *_: fire, x.start(), cap) for x, cap in zip(arenas, (27_000, 100), strict=True)
    )
    assert (whole.score[0], whole.going[0], cut.going[0]) == (total, False, True)
    assert total > cut.score[0] >= 5


def test_seeds_are_disjoint_between_runs_and_from_evaluation():
    seeds = [
        seed
        for evaluating in (False, True)
        for seed in atari.emulator_seeds([0, 1, 2**31 - 2], 256, evaluation=evaluating, tick=9)
    ]
    assert len(set(seeds)) == 6 * 256
    assert 0 <= min(seeds) <= max(seeds) < 2**31


@pytest.mark.parametrize("game", ["Asterix", "KungFuMaster", "Breakout", "Seaquest"])
def test_action_1_is_fire_except_in_the_listed_games(game):
    def memory_after_pressing_1(full_action_space):  # Among all 18 actions, 1 is always FIRE.
        pool = atari.make_pool(small(env=game), [0], full_action_space=full_action_space)
        pool.reset()
        return [pool.step(np.ones(1, np.int32))[-1]["ram"].tolist() for _ in range(150)]

    assert (memory_after_pressing_1(False) != memory_after_pressing_1(True)) == (game in names.WITHOUT_FIRE)


@pytest.mark.parametrize("actions", [[0], [0, 4], [-1, 0]])
def test_bad_actions_never_reach_envpool(actions):
    emulators = atari.Emulators(small(), [0, 1])
    with pytest.raises(ValueError, match="2 actions from 0 to 3"):
        emulators.send(np.array(actions))
    emulators.close()


@pytest.mark.parametrize(("chosen", "threads"), [(None, 2), (3, 3)])
def test_emulators_leave_half_of_a_cpus_cores_to_the_learner_unless_told(chosen, threads, monkeypatch):
    monkeypatch.setattr(atari.machine, "usable_cpus", lambda: 4)
    runner = runners.make_runner(jaxdqn.DQN(small(emulator_threads=chosen)), 1, Stopwatch(), only_run=True)
    runner._open_envs([types.SimpleNamespace(seed=0)], 0)
    assert runner.pool._pool.config["num_threads"] == threads
    runner.close()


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
    switches = dict(double=True, dueling=True, n_step=3, prioritized=True, munchausen=True)
    config = small(env="space_invaders", network="atari_light", hidden=8, frame_size=42, **switches)
    first = jaxdqn.train(config, seeds=2, out=tmp_path)
    gc.collect()
    threads = psutil.Process().num_threads()
    assert_same(
        all_params(first), all_params(jaxdqn.train(config.replace(log_period=44, emulator_threads=64), seeds=2))
    )
    assert psutil.Process().num_threads() < threads + 4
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
    q = jaxdqn.load(tmp_path).q_values(np.zeros((3, 4, 42, 42), np.uint8))
    assert q.shape == (2, 3, 6)
    assert np.isfinite(q).all()
    assert Image.open(jaxdqn.watch(tmp_path, tmp_path / "film.gif", max_frames=5)).n_frames == 5


def test_each_run_of_a_sweep_syncs_at_its_own_period():
    result = jaxdqn.train(small(network="linear"), sweep={"target_period": [28, 100]})
    assert result.curve("target_syncs")[1].tolist() == [[120 // 28, 240 // 28], [1, 2]]


def test_bench_shows_both_halves():
    report = jaxdqn.bench(small(network="linear"), seconds=0.1)
    assert min(report["emulator_steps_per_second"], report["learner_steps_per_second"]) > 0


@pytest.mark.parametrize("seeds", [1, 2])
def test_a_tick_never_copies_the_frames(seeds):
    config = small(network="linear", replay_capacity=10_000)
    runner = runners.make_runner(jaxdqn.DQN(config), seeds, Stopwatch(), only_run=seeds == 1)
    states = runner.spread.shapes(runner.dqn.state_shapes)
    sync = runner._sync.compile(runners._with_observations(states, None), states.replay.observations, None)
    for program in (sync, *(coming.result() for coming in runner._prepare_training(states).values())):
        assert program.memory_analysis().temp_size_in_bytes < 0.25 * seeds * 10_000 * 84 * 84


def test_the_fast_preset_sweeps_on_small_frames_and_its_agents_open(tmp_path):
    tiny = {name: value for name, value in SMALL.items() if name != "network"} | {"hidden": 8}
    jaxdqn.train(jaxdqn.preset("atari-fast", **tiny), sweep={"hidden": [[8]]}, out=tmp_path)
    result, frames = jaxdqn.load(tmp_path), np.random.default_rng(0).integers(200, size=(3, 4, 42, 42), dtype=np.uint8)
    q = result.policy().q_values(frames)
    assert (q.shape, np.ptp(q) > 0) == ((3, 6), True)
    assert_same(result.policy().q_values(frames + np.uint8(50)), q, 1e-6)  # Differences do not see the brightness.
    assert Image.open(films.watch(result, tmp_path / "film.gif", max_frames=3)).width == 2 * 160


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"frame_size": 64}, "21 divides"),
        ({"network": "linear", "torso_width": 2}, "needs convolutions"),
        ({"network": "mine:Net", "frame_differences": True}, "built-in networks only"),
    ],
)
def test_a_setting_that_the_network_cannot_follow_is_refused(changes, cause):
    with pytest.raises(jaxdqn.UsageError, match=cause):
        small(**changes)
