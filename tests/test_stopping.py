"""Whatever ends a run saves it, and output never ends one."""

# ruff: noqa: F811

import contextlib
import os
import resource
import signal
import subprocess
import sys
import time

import numpy as np
import orbax.checkpoint as ocp
import pytest
from folders import RUNS, assert_same_experiment, assert_same_weights, stop_at, trained  # noqa: F401
from helpers import cli, fingerprint, tiny

import jaxdqn
from jaxdqn.experiment import checkpoints, runners, signals
from jaxdqn.experiment.devices import Spread
from jaxdqn.experiment.evaluator import Evaluator
from jaxdqn.workflows import training


def fail(*_, **__):
    raise RuntimeError("it broke")


@contextlib.contextmanager
def handling(number, handler):
    previous = signal.signal(number, handler)
    try:
        yield
    finally:
        signal.signal(number, previous)


def checkpoints_in(folder):
    return sorted(path.name for path in folder.glob("checkpoints/*/*"))


@pytest.mark.draws
def test_a_hangup_saves_under_any_path_and_nothing_is_written_beside_it(trained, tmp_path, monkeypatch):
    home = tmp_path / os.fsdecode(b"[2027] thesis\\*?{a}#%20 caf\xe9")
    home.mkdir()
    monkeypatch.chdir(home)
    with handling(signal.SIGHUP, signal.SIG_DFL), pytest.raises(jaxdqn.Interrupted) as stop:
        jaxdqn.train(tiny(), **RUNS, out="x", callback=stop_at(320, signal.SIGHUP))
    assert (stop.value.signal_number, checkpoints_in(home / "x")) == (signal.SIGHUP, ["tick-80"])
    jaxdqn.resume("x")
    assert_same_experiment(trained, home / "x")
    assert [*tmp_path.iterdir(), *home.iterdir()] == [home, home / "x"]
    assert jaxdqn.plot("x", out="n" * 251 + ".png").exists()


@pytest.mark.parametrize("name", ["[2027] thesis", "back\\slash"])
def test_a_checkpoint_opens_under_a_path_that_orbax_would_misread(name, tmp_path):
    spread = Spread(2)
    checkpoints.save(tmp_path / name, 1, {"cell": spread.put_each(np.int32([4, 5]))})
    assert checkpoints.restore(tmp_path / name, 1, {"cell": np.zeros((), np.int32)}, spread)["cell"].tolist() == [4, 5]
    assert [path.name for path in tmp_path.iterdir()] == [name]


def test_a_checkpoint_that_does_not_open_is_a_failure_and_spares_the_last(tmp_path, monkeypatch):
    states, save = {"cell": Spread(2).put_each(np.int32([4, 5]))}, ocp.Checkpointer.save
    checkpoints.save(tmp_path, 1, states)

    def save_badly(self, path, *arguments):
        save(self, path, *arguments)
        (path / "manifest.ocdbt").unlink()

    monkeypatch.setattr(ocp.Checkpointer, "save", save_badly)
    with pytest.raises(OSError, match=tmp_path.name):
        checkpoints.save(tmp_path, 2, states)
    assert [path.name for path in tmp_path.iterdir()] == ["tick-1"]


def test_checkpoints_avoid_pinned_host_memory(tmp_path, monkeypatch):
    options, init = [], ocp.PyTreeCheckpointHandler.__init__
    monkeypatch.setattr(
        ocp.PyTreeCheckpointHandler, "__init__", lambda self, **given: options.append(given) or init(self, **given)
    )
    checkpoints.save(tmp_path, 1, {"cell": Spread(2).put_each(np.int32([4, 5]))})
    assert [given["enable_pinned_host_transfer"] for given in options] == [False]


@pytest.mark.parametrize("name", ["SIGHUP", "SIGUSR1", "SIGUSR2", "SIGQUIT", "SIGXCPU", "SIGALRM", "SIGTERM"])
def test_a_signal_that_would_kill_asks_to_stop(name):
    number = getattr(signal, name)
    with handling(number, signal.SIG_DFL):
        with signals.stop_requests() as request:
            stop_at(0, number)({"env_steps": 0, "run": 0})
        assert (request.signal_number, signal.getsignal(number)) == (number, signal.SIG_DFL)


def test_signals_that_are_ignored_handled_or_harmless_stop_nothing():
    seen = []
    with (
        handling(signal.SIGHUP, signal.SIG_IGN),
        handling(signal.SIGTERM, lambda number, _: seen.append(number)),
        signals.stop_requests() as request,
    ):
        for number in (signal.SIGHUP, signal.SIGTERM, signal.SIGWINCH, signal.SIGCHLD):
            signal.raise_signal(number)
    assert (seen, request.signal_number) == ([signal.SIGTERM], 0)


def test_only_a_much_later_ctrl_c_gives_up(monkeypatch):
    with handling(signal.SIGINT, signal.default_int_handler), signals.stop_requests() as request:
        with contextlib.suppress(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)
            signal.raise_signal(signal.SIGINT)
            monkeypatch.setattr(time, "monotonic", lambda now=time.monotonic: now() + 6)
        with pytest.raises(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)
        assert time.monotonic() - request.signalled_at > 6


def test_a_handler_that_exits_in_the_middle_of_a_chunk_loses_nothing(tmp_path, monkeypatch):
    advance = runners.Runner.advance

    def signalled(self, ticks):
        if self.tick == 80:
            signal.raise_signal(signal.SIGUSR1)
        advance(self, ticks)

    monkeypatch.setattr(runners.Runner, "advance", signalled)
    with handling(signal.SIGUSR1, lambda *_: sys.exit(3)), pytest.raises(SystemExit, match="3"):
        jaxdqn.train(tiny(), **RUNS, out=tmp_path)
    steps = jaxdqn.load(tmp_path).summary()["env_steps"]
    assert steps > 320
    assert checkpoints_in(tmp_path) == [f"tick-{steps // 4}"]


def test_without_a_folder_the_exception_of_a_callback_carries_the_agents(trained):
    with pytest.raises(RuntimeError, match="it broke") as error:
        jaxdqn.train(tiny(), **RUNS, callback=lambda row: row["env_steps"] == 640 and fail())
    assert (error.value.result.path, error.value.result.runs) == (None, jaxdqn.load(trained).runs)
    assert_same_weights(error.value.result, trained)


def test_all_is_saved_before_the_last_evaluation_and_a_failed_plot_costs_only_the_picture(
    trained, tmp_path, monkeypatch
):
    def killed_here(*_, **__):
        assert_same_weights(tmp_path, trained)
        assert checkpoints_in(tmp_path) == ["tick-160"]
        fail()

    with monkeypatch.context() as patch:
        patch.setattr(Evaluator, "evaluate", killed_here)
        with pytest.raises(RuntimeError, match="it broke"):
            jaxdqn.train(tiny(), **RUNS, out=tmp_path)
    assert [run["score"] for run in jaxdqn.load(tmp_path).runs] == [None] * 3
    monkeypatch.setattr(training, "plot", fail)
    with pytest.warns(UserWarning, match=r"curves\.png: it broke"):
        assert jaxdqn.resume(tmp_path).summary()["finished"]
    assert_same_experiment(trained, tmp_path)
    assert (tmp_path / "summary.json").exists()


def train_in_little_room(capsys, trained, out, largest_file):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (largest_file, limits[1]))
    try:
        return cli(capsys, "train", "--config", trained / "config.toml", "--out", out)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_room_for_the_weights_alone_keeps_them_and_their_scores(tmp_path, capsys):
    # Orbax shares arrays out among files as it likes. Noise makes one array, even compressed, too large for any.
    whole, cramped = tmp_path / "whole", tmp_path / "cramped"
    jaxdqn.train(tiny(noise=0.1), **RUNS, out=whole)
    status, _, err = train_in_little_room(capsys, whole, cramped, 24_000)
    assert (status, checkpoints_in(cramped)) == (1, []), err
    assert "File too large" in err
    assert_same_experiment(whole, cramped)


def test_room_for_the_weights_is_held_while_a_run_trains(tmp_path):
    held = []

    def look(_):
        held.append(sum(path.stat().st_size for path in tmp_path.glob("weights/.*")))

    jaxdqn.train(tiny(checkpoint_seconds=None), **RUNS, out=tmp_path, callback=look)
    (weights,) = (tmp_path / "weights").iterdir()
    assert min(held) >= weights.stat().st_size


def test_no_room_for_the_weights_is_found_before_training(trained, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(runners.Runner, "advance", fail)
    status, _, err = train_in_little_room(capsys, trained, tmp_path, 8000)
    assert status == 1
    assert "File too large" in err


def test_a_dead_pipe_stops_neither_training_nor_saving(trained, tmp_path):
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "jaxdqn", "train", "--config", trained / "config.toml", "--out", tmp_path]
    status = subprocess.run(command, stdout=writer, stderr=writer, env=os.environ | {"PYTHONUNBUFFERED": ""}).returncode
    os.close(writer)
    assert status == 0
    assert_same_experiment(trained, tmp_path)


def test_ctrl_c_that_also_ends_tee_still_saves(trained, tmp_path, capsys, monkeypatch):
    reader, writer = os.pipe()
    advance = runners.Runner.advance

    def interrupted(self, ticks):
        advance(self, ticks)
        if self.tick == 80:
            os.close(reader)
            monkeypatch.setattr(time, "monotonic", lambda now=time.monotonic: now() + 60)  # A line of progress is due.
            signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(runners.Runner, "advance", interrupted)
    with (
        handling(signal.SIGINT, signal.default_int_handler),
        open(writer, "w") as pipe,
        contextlib.redirect_stderr(pipe),
    ):
        status = cli(capsys, "train", "--config", trained / "config.toml", "--out", tmp_path)[0]
    assert (status, checkpoints_in(tmp_path)) == (130, ["tick-80"])


def test_a_callback_that_prints_into_a_dead_pipe_and_a_broken_tensorboard_stop_nothing(trained, tmp_path):
    def dead(_):
        raise BrokenPipeError

    with pytest.raises(jaxdqn.Interrupted):
        jaxdqn.train(tiny(), **RUNS, out=tmp_path, callback=stop_at(160))
    (tmp_path / "tensorboard").write_text("in the way")
    with pytest.warns(UserWarning, match="could not write .*tensorboard"):
        jaxdqn.train(tiny(tensorboard=True), **RUNS, out=tmp_path, resume=True, callback=dead, progress=dead)
    assert_same_experiment(trained, tmp_path)


def test_watch_and_plot_overwrite_no_file_that_nobody_named(trained, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("fig-values.png", "comparison.png"):
        (tmp_path / name).write_text("a figure of the thesis")
    before = fingerprint(tmp_path)
    assert "fig-values-2.png" in cli(capsys, "watch", trained, "--out", "fig.gif", "--max-frames", 1)[1]
    assert "comparison-2.png" in cli(capsys, "plot", trained, trained, "--curves", "loss")[1]
    after = fingerprint(tmp_path)
    assert before.items() < after.items()
    assert after.keys() - before.keys() == {"fig.gif", "fig-values-2.png", "comparison-2.png"}
