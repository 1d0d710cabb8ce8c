"""Training, saving, resuming and sweeping."""

# ruff: noqa: F811

import errno
import json
import shutil
import signal
import socket
import time

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from folders import assert_same_experiment, copy, stop_at, trained, truncate  # noqa: F401
from helpers import (
    Masked,
    all_params,
    assert_same,
    assert_same_curves,
    cli,
    cli_json,
    fingerprint,
    spawn,
    tiny,
    tiny_flags,
)

import jaxdqn
import jaxdqn.td
from jaxdqn.experiment import checkpoints, memory
from jaxdqn.experiment.folder import Folder

EVERYTHING = dict(learning_rate_decay="cosine", prioritized=True, n_step=2, double=True, eval_period=320)
LONG = dict(steps=16_000, log_period=800)


@pytest.mark.draws
def test_the_command_line_trains_and_python_opens_the_folder(capsys, tmp_path, trained):
    report = cli_json(capsys, "train", "gridworld", "--config", trained / "config.toml", "--out", tmp_path / "y")
    assert (report["env_steps"], report["updates"], report["target_syncs"]) == (640, 152, 16)
    assert report["env_steps_per_second"] == pytest.approx(3 * 640 / report["train_seconds"])
    assert [(run["seed"], run["diverged"]) for run in report["runs"]] == [(5, False), (6, False), (7, False)]
    assert_same_experiment(trained, tmp_path / "y")
    assert (
        pd.read_csv(trained / "curves.csv").groupby("seed").env_steps.apply(list).tolist() == [[160, 320, 480, 640]] * 3
    )
    assert jaxdqn.load(trained).q_values(np.zeros((7, 64))).shape == (3, 7, 4)
    assert (tmp_path / "y/curves.png").read_bytes().startswith(b"\x89PNG")


def test_a_run_depends_only_on_its_seed(trained):
    alone = jaxdqn.train(tiny(log_period=28, eval_period=100), seed=6)
    assert_same(alone.params(0), jaxdqn.load(trained).params(1), 1e-6)
    pure = jax.jit(alone.agent().run)(jax.random.key(6))
    assert_same(alone.params(0), pure[0].params, 1e-6)
    assert_same_curves(alone.curve("loss")[1][0], pure[1]["loss"], 1e-4)


def test_an_experiment_is_never_overwritten_and_has_one_writer(copy):
    before = fingerprint(copy)
    with pytest.raises(jaxdqn.UsageError, match="already holds"):
        jaxdqn.train(tiny(), out=copy)
    with pytest.raises(jaxdqn.UsageError, match="not an empty folder"):
        jaxdqn.train(tiny(), out=copy / "weights")
    with pytest.raises(jaxdqn.UsageError, match=r"gamma 0\.99, not 0\.5"):
        jaxdqn.train(tiny(gamma=0.5), seeds=3, seed=5, out=copy, resume=True)
    with Folder(copy).locked(), pytest.raises(jaxdqn.UsageError, match="another job"):
        jaxdqn.resume(copy)
    assert jaxdqn.resume(copy).manifest.finished
    assert fingerprint(copy) == before


def test_curves_are_readable_during_a_run(tmp_path):
    rows = []
    jaxdqn.train(
        tiny(), seeds=3, out=tmp_path, callback=lambda row: rows.append(len(pd.read_csv(tmp_path / "curves.csv")))
    )
    assert rows[::3] == [3, 6, 9, 12]


def test_a_stopped_run_resumes_to_the_same_bytes(tmp_path):
    config = tiny(**EVERYTHING, wave_size=2)
    jaxdqn.train(config, seeds=4, out=tmp_path / "straight")
    for stop in (160, 640, 320):
        with pytest.raises(jaxdqn.Interrupted):
            jaxdqn.train(config, seeds=4, out=tmp_path / "stopped", resume=True, callback=stop_at(stop))
    assert not jaxdqn.load(tmp_path / "stopped").summary()["finished"]
    jaxdqn.resume(tmp_path / "stopped")
    assert_same_experiment(tmp_path / "straight", tmp_path / "stopped")


def test_extending_matches_a_longer_run(copy, tmp_path):
    jaxdqn.resume(copy, steps=960)
    longer = jaxdqn.train(tiny(steps=960), seeds=3, seed=5)
    assert_same(all_params(jaxdqn.load(copy)), all_params(longer))
    assert_same(jaxdqn.load(copy).curve("loss"), longer.curve("loss"))
    with pytest.raises(jaxdqn.UsageError, match="below the present"):
        jaxdqn.resume(copy, steps=700)


def test_a_full_disk_keeps_the_last_checkpoint(trained, tmp_path, monkeypatch):
    save = checkpoints.save

    def fill_up(directory, tick, states, **options):
        if tick > 40:
            (directory / f"tick-{tick}.orbax-checkpoint-tmp").mkdir(exist_ok=True)
            with (tmp_path / "curves.csv").open("a") as file:
                file.write("0,5,48")
            raise OSError(errno.ENOSPC, "No space left on device")
        save(directory, tick, states, **options)

    with monkeypatch.context() as patch:
        patch.setattr(checkpoints, "save", fill_up)
        with pytest.raises(OSError, match="No space"):
            jaxdqn.train(tiny(checkpoint_seconds=0), seeds=3, seed=5, out=tmp_path)
    assert jaxdqn.load(tmp_path).q_values(np.zeros((1, 64))).shape == (3, 1, 4)
    jaxdqn.resume(tmp_path)
    assert_same_experiment(trained, tmp_path)
    assert [entry.name for entry in (tmp_path / "checkpoints/wave-0").iterdir()] == ["tick-160"]


def test_kill_and_ctrl_c_lose_nothing(tmp_path):
    command = [
        "train",
        "--config",
        tmp_path / "straight/config.toml",
        "--out",
        tmp_path / "hit",
        "--resume",
        "--checkpoint-seconds",
        0,
    ]
    jaxdqn.train(tiny(**LONG), seeds=2, out=tmp_path / "straight")
    curves = tmp_path / "hit/curves.csv"
    for lines, number, status in ((7, signal.SIGKILL, -9), (15, signal.SIGINT, 130)):
        job = spawn(*command)
        while job.poll() is None and not (curves.exists() and curves.read_text().count("\n") >= lines):
            time.sleep(0.01)
        job.send_signal(number)
        err = job.communicate(timeout=60)[1]
        assert job.returncode == status, err
    assert "continue with: jaxdqn resume" in err
    jaxdqn.resume(tmp_path / "hit")
    assert_same_experiment(tmp_path / "straight", tmp_path / "hit")


def test_two_processes_match_one_and_one_can_continue_their_work(tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    jaxdqn.train(tiny(), seeds=5, out=tmp_path / "one")
    command = ["train", "--config", tmp_path / "one/config.toml", "--out", tmp_path / "two", "--json"]
    jobs = [spawn(*command, "--coordinator", address, "--processes", 2, "--process-id", i) for i in range(2)]
    outputs = [job.communicate(timeout=200) for job in jobs]
    assert [job.returncode for job in jobs] == [0, 0], outputs
    assert (json.loads(outputs[0][0])["devices"], outputs[1][0]) == (4, "")
    one, two = (jaxdqn.resume(tmp_path / name, steps=800) for name in ("one", "two"))
    assert_same(all_params(one), all_params(two), 1e-5)
    assert_same_curves(one.curves, two.curves, 1e-3)


def test_a_sweep_compiles_once_for_each_shape_and_its_cells_match_runs_alone(monkeypatch):
    sweep = {"loss": ["huber", "squared"], "learning_rate": [1e-3, 1e-2], "target_period": [40, 100]}
    traced, advance = [], jaxdqn.DQN.advance
    monkeypatch.setattr(
        jaxdqn.DQN, "advance", lambda dqn, *rest: (traced.append(dqn.config.loss), advance(dqn, *rest))[1]
    )
    result = jaxdqn.train(tiny(), sweep=sweep)
    assert traced == ["huber", "squared"]
    assert [wave.runs for wave in result.manifest.waves] == [[0, 1, 2, 3], [4, 5, 6, 7]]
    assert result.runs[7]["settings"] == {"loss": "squared", "learning_rate": 1e-2, "target_period": 100}
    assert result.curve("target_syncs")[1][:, -1].tolist() == [16, 6] * 4
    assert set(result.curves["loss_function"]) == {"huber", "squared"}
    assert_same(result.params(7), jaxdqn.train(tiny(learning_rate=1e-2, target_period=100)).params(0), 1e-5)


def test_runs_that_do_not_fit_together_train_in_waves(trained, monkeypatch):
    monkeypatch.setattr(memory, "_free_bytes", lambda: 10**6)
    monkeypatch.setattr(memory, "compile_programs", lambda dqn, runs: {})
    monkeypatch.setattr(memory, "wave_bytes", lambda dqn, runs, programs: 600_000 * runs)
    result = jaxdqn.train(tiny(), seeds=3, seed=5)
    assert len(result.manifest.waves) == 3
    assert_same(all_params(result), all_params(jaxdqn.load(trained)), 1e-6)


def test_a_diverged_run_is_reported_and_disturbs_no_other(capsys, tmp_path):
    flags = tiny_flags(optimizer="sgd")
    report = cli_json(capsys, "train", "gridworld", *flags, "--sweep", "learning_rate=1e6,0.01,0.02", "--out", tmp_path)
    assert [(run["diverged"], run["score"] is None) for run in report["runs"]] == [
        (True, True),
        (False, False),
        (False, False),
    ]
    assert np.isnan(jaxdqn.load(tmp_path).curve("win_rate")[1][:, -1]).tolist() == [True, False, False]
    assert jaxdqn.load(tmp_path).agent(2).config.learning_rate == 0.02
    assert report["ranking"][-1]["settings"] == {"learning_rate": 1e6}
    alone = jaxdqn.train(jaxdqn.load(tmp_path).config.replace(learning_rate=0.01))
    assert_same(jaxdqn.load(tmp_path).params(1), alone.params(0), 1e-5)


class OwnNetwork(nn.Module):
    actions: int

    @nn.compact
    def __call__(self, obs):
        return nn.Dense(self.actions)(obs["time"])


def own_loss(q, target, hyper):
    return (q - target) ** 2 + hyper["kappa"] * q**2, {"kappa_seen": hyper["kappa"]}


def test_own_pieces_sweep_log_and_resume_and_are_never_guessed(tmp_path):
    counting = jaxdqn.TargetUpdate(
        update=lambda online, target, calls, hyper: (online, calls + 1),
        init=lambda params: jnp.zeros(()),
        due=lambda before, after, hyper: after % 80 == 0,
        metrics=lambda calls: {"calls": calls},
    )
    pieces = dict(
        env=Masked(),
        network=OwnNetwork,
        loss=own_loss,
        target_update=counting,
        optimizer=lambda hyper: optax.sgd(hyper["learning_rate"]),
    )
    job = dict(config=tiny(extra={"kappa": 0}), sweep={"kappa": [0, 2]}, **pieces)
    with pytest.raises(jaxdqn.Interrupted):
        jaxdqn.train(**job, out=tmp_path, callback=stop_at(320))
    with pytest.raises(jaxdqn.UsageError, match="helpers:Masked"):
        jaxdqn.load(tmp_path)
    with pytest.raises(jaxdqn.UsageError, match="trained with own_loss"):
        jaxdqn.resume(tmp_path, **pieces | {"loss": jaxdqn.td.huber_loss})
    with pytest.raises(jaxdqn.UsageError, match="optimizer is not the"):
        jaxdqn.resume(tmp_path, **pieces | {"optimizer": optax.adam(0.1)})
    result = jaxdqn.resume(tmp_path, **pieces)
    assert result.curve("kappa_seen")[1].tolist() == [[0] * 4, [2] * 4]
    assert result.curve("calls")[1].tolist() == [[2, 4, 6, 8]] * 2
    assert_same(all_params(result), all_params(jaxdqn.train(**job)))


@pytest.mark.parametrize(
    ("harm", "command", "message"),
    [
        (lambda x: truncate(x / "experiment.json"), "resume", "experiment.json is damaged"),
        (lambda x: (x / "experiment.json").write_text('{"format": 3}'), "resume", "newer"),
        (lambda x: (x / "experiment.json").unlink(), "plot", "not an experiment"),
        (lambda x: truncate(x / "weights/wave-0.npz"), "eval", "wave-0.npz is damaged"),
        (lambda x: np.savez(x / "weights/wave-0.npz", w=np.array([{}])), "eval", "wave-0.npz is damaged"),
        (lambda x: truncate(x / "curves/wave-0.bin"), "plot", "wave-0.bin lacks the rows after step 0, up to 640"),
        (lambda x: (x / "curves/wave-0.bin").write_text("not rows" * 99), "plot", "wave-0.bin is damaged"),
        (lambda x: [shutil.rmtree(x / name) for name in ("weights", "checkpoints")], "resume", "wave-0.npz is missing"),
        (lambda x: [truncate(f) for f in x.glob("checkpoints/**/d/*")], "resume --steps 960", "tick-160 is damaged"),
        (lambda x: shutil.rmtree(x / "checkpoints"), "resume --steps 960", "no checkpoint"),
    ],
)
def test_a_damaged_folder_is_named_and_left_as_it_was(harm, command, message, copy, capsys):
    harm(copy)
    before = fingerprint(copy)
    status, _, err = cli(capsys, *command.split(), copy)
    assert status == 2
    assert message in err
    assert fingerprint(copy) == before


def test_tensorboard_gets_the_curves(tmp_path):
    jaxdqn.train(tiny(tensorboard=True), seeds=3, out=tmp_path)
    (events,) = (tmp_path / "tensorboard/seed=2").iterdir()
    assert events.read_bytes().count(b"loss_std") == 4


def test_eval_plays_fresh_episodes(trained, capsys):
    first, again, other = (
        cli_json(capsys, "eval", trained, "--episodes", 200, "--seed", seed)["runs"] for seed in (0, 0, 1)
    )
    assert first == again != other
    assert [run["win_rate"] for run in first] == [run["win_rate"] for run in jaxdqn.load(trained).runs]


def test_bench_counts_the_timed_work(capsys):
    report = cli_json(capsys, "bench", "gridworld", *tiny_flags(), "--seeds", 3)
    assert (report["env_steps"], report["updates"]) == (608, 152)
    assert report["updates_per_second"] == pytest.approx(3 * 152 / report["train_seconds"])
