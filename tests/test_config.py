import json

import pytest
from helpers import cli, tiny

import jaxdqn
from jaxdqn.cli.parser import parse
from jaxdqn.cli.requests import read_request
from jaxdqn.experiment.plan import Plan
from jaxdqn.settings import names
from jaxdqn.settings.config_file import config_text
from jaxdqn.settings.presets import PRESETS


def request(*words):
    return read_request(parse(["train", *map(str, words)]))[:2]


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("train gridwold", "did you mean 'gridworld'"),
        ("trian gridworld", "did you mean 'train'"),
        ("train gridworld --gama 1", "did you mean '--gamma'"),
        ("train cartpole --env CartPol-v1", "did you mean 'CartPole-v1'"),
        ("train atari --env Brekout", "did you mean 'Breakout'"),
        ("train cartpole --env Pendulum-v1", "continuous actions"),
        ("train gridworld --gamma 1.5", "gamma must be at most 1"),
        ("train gridworld --gamma nan", "gamma must be finite"),
        ("train gridworld --tau 0.1 --target-period 500", "tau and target_period"),
        ("train gridworld --tau 0.1 --sweep target_period=500,600", "tau and target_period"),
        ("train gridworld --steps 10000 --learning-starts 50000", "steps is 10,000, but learning_starts is 50,000"),
        ("train gridworld --steps 3e9", "steps must be at most 2,000,000,000"),
        ("train gridworld --steps 100.000", "ambiguous"),
        ("train gridworld --sweep learning_starts=1,000", "ambiguous"),
        ("train gridworld --steps 1.2345k", "whole number"),
        ("train minatar --env Pong", "MinAtar has no Pong"),
        ("train minatar --sweep env=breakout,pong", "give env Pong-v5"),
        ("train gridworld --target-period 16", "shorter than a tick"),
        ("train gridworld --replay-capacity 100", "below batch_size"),
        ("train gridworld --size 64 --noise 0.1 --replay-capacity 5e7", "would fit"),
        ("train gridworld --hidden 65536 65536 65536", "lower hidden"),
        ("train gridworld --double --no-target-network", "double needs target_network"),
        ("train gridworld --prioritized --no-replay", "prioritized needs replay"),
        ("train cartpole --size 5", "size applies to gridworld only"),
        ("train cartpole --network conv", "needs images"),
        ("train cartpole --scale-observations", "finite bounds"),
        ("train gridworld --seeds 0", "seeds must be at least 1"),
        ("train gridworld --sweep gama=0.9", "did you mean 'gamma'"),
        ("train gridworld --sweep gamma=0.9,2", "gamma must be at most 1"),
        ("train gridworld --sweep gamma=0.9,0.90", "each once"),
        ("train gridworld --loss nowhere:loss", "cannot be imported"),
        ("train gridworld --learner fused --dueling", "dueling"),
        ("train atari --noop-max 0", "noop_max must be at least 1"),
        ("train atari --replay-capacity 5e7", "would fit"),
        ("train atari --num-envs 60000 --target-period 1e5", "num_envs"),
        ("train --config missing.toml", "missing.toml"),
        ("ablate gridworld --double", "the replay-only cell: double needs"),
        ("ablate cartpole --env helpers:Counter CartPole-v1", "cannot share an ablation"),
        ("train gridworld --sweep priority_exponent=0.4,0.6", "changes nothing without prioritized"),
        ("train gridworld --n-step 3 --sweep n_step_steps=10,20", "changes nothing without n_step_end"),
        ("train gridworld --extra score=1 --sweep score=1,2", "two columns"),
        ("train --config /dev/null", "a preset or an env"),
        ("resume missing", "no such folder"),
    ],
)
def test_mistakes_exit_with_2_name_the_cause_and_leave_nothing(command, message, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    status, out, err = cli(capsys, *command.split())
    assert (status, out) == (2, "")
    assert message in err
    assert not list(tmp_path.glob("*/*"))


@pytest.mark.parametrize("name", PRESETS)
def test_saved_configs_read_back_unchanged(name, tmp_path):
    config = first = jaxdqn.preset(name, target_period=10_000, num_envs=4, steps=1_000_001, extra={"kappa": 2})
    for _ in range(5):
        (tmp_path / "c.toml").write_text(config_text(config, seeds=3, seed=5, sweep={"hidden": [(8, 8), (4,)]}))
        config, runs = request("cartpole", "--config", tmp_path / "c.toml")
    assert config == first
    assert runs == {"seeds": 3, "seed": 5, "sweep": {"hidden": [[8, 8], [4]]}}


def test_flags_beat_the_file_which_beats_the_preset(tmp_path):
    path = tmp_path / "c.toml"
    path.write_bytes(
        b'\xef\xbb\xbfpreset = "gridworld"\r\nsteps = 1e6\r\ntau = 0.1\r\n[sweep]\r\ngamma = [0.5, 0.6]\r\n'
    )
    config, runs = request("--config", path)
    assert (config.steps, config.tau, config.target_period, config.hidden) == (10**6, 0.1, None, (150, 100))
    assert Plan(config, **runs).sweep == {"gamma": (0.5, 0.6)}
    config, runs = request("--config", path, "--target_period", 64, "--gamma", 0.7)
    assert (config.tau, config.target_period, config.gamma, runs["sweep"]) == (None, 64, 0.7, {})


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"learning_rat = 1", "did you mean 'learning_rate'"),
        (b"format = 3", "newer"),
        (b"gamma = 0,9", "line 1.*gamma = 0,9"),
        (b"replay_capacity = 200.000", "replay_capacity '200.000' is ambiguous"),
        (b"[sweep]\nhidden = [150, 100]", r"ambiguous.*move the line above.*\[\[150\], \[100\]\]"),
        (b"[sweep]\nseeds = 4", "move it above"),
        (b"batch_size = 8\nBatch-Size = 16", "batch_size is given twice"),
        (b"[sweep]\ngamma = [0.5]\n[[points]]\ndouble = true", "keep one"),
        (b"[points]\ngamma = 0.5", r"\[\[points\]\]"),
        ("gamma = 0.9".encode("utf-16"), "UTF-8"),
        (b"#" * 2_000_000, "limit"),
    ],
    ids=range(11),
)
def test_bad_files(content, message, tmp_path):
    (tmp_path / "c.toml").write_bytes(content)
    with pytest.raises(jaxdqn.UsageError, match=message):
        request("gridworld", "--config", tmp_path / "c.toml")


def plan_of(text, tmp_path, *words):
    (tmp_path / "c.toml").write_text(text)
    config, runs = request("--config", tmp_path / "c.toml", *words)
    return Plan(config, **runs)


def test_keys_and_counts_are_read_however_they_are_spelt(tmp_path):
    text = (
        'Preset = "cartpole"\nbatch-size = 8\nSteps = "5M"\n[extra]\nKappa = 1\n[Sweep]\nN_Step = [1, 2]\nKappa = [3]'
    )
    plan = plan_of(text, tmp_path, "--replay-capacity", "1.1k", "--sweep", "Target-Period=100k,2e5")
    assert (plan.config.batch_size, plan.config.steps, plan.config.replay_capacity) == (8, 5_000_000, 1100)
    assert plan.sweep == {"n_step": (1, 2), "Kappa": (3,), "target_period": (100_000, 200_000)}
    assert jaxdqn.preset("cartpole", **{"Batch_Size": "1K"}).batch_size == 1000
    assert jaxdqn.preset("Gridworld_Book", loss="Huber") == jaxdqn.preset("gridworld-book", loss="huber")
    assert Plan(tiny(), sweep={"batch-size": [8]}).swept == ("batch_size",)


def test_numbers_and_widths_that_are_not_ambiguous_are_read(tmp_path):
    plan = plan_of('env = "gridworld"\ngamma = 0.995\nsteps = 2000.0\n[sweep]\nhidden = [[150], "8x8", 4]', tmp_path)
    assert (plan.config.gamma, plan.config.steps, plan.sweep) == (0.995, 2000, {"hidden": ((150,), (8, 8), (4,))})


POINTS = [{}, {"tau": 0.1, "hidden": [8, 8]}, {"gamma": 0.5}]


def test_chosen_points_are_a_sweep_that_is_stored_and_read_back(tmp_path):
    plan = Plan(tiny(), 2, 0, POINTS)
    assert [run.settings for run in plan.runs[::2]] == [
        {"tau": None, "hidden": (16,), "gamma": 0.99},
        {"tau": 0.1, "hidden": (8, 8), "gamma": 0.99},
        {"tau": None, "hidden": (16,), "gamma": 0.5},
    ]
    assert [[run.number for run in group] for group in plan.groups] == [[0, 1, 4, 5], [2, 3]]
    assert Plan(tiny(), 2, 0, json.loads(json.dumps(plan.sweep))) == plan
    text = config_text(tiny(), seeds=2, seed=0, sweep=plan.sweep)
    assert plan_of(text, tmp_path) == plan
    assert plan_of('env = "gridworld"\n[[points]]\ngamma = 0.5\nn_step = 2', tmp_path, "--gamma", 1).swept == (
        "n_step",
    )


def test_chosen_points_train(tmp_path):
    jaxdqn.train(tiny(), sweep=[{"gamma": 0.5}, {"target_period": 100}], out=tmp_path)
    result = jaxdqn.load(tmp_path)
    assert result.runs[1]["settings"] == {"gamma": 0.99, "target_period": 100}
    assert result.curve("target_syncs")[1][:, -1].tolist() == [16, 6]


@pytest.mark.parametrize(
    ("sweep", "message"),
    [
        ([{"gamma": 0.99}, {}], "same settings"),
        ([{"gamma": [0.9, 0.99]}], "gamma must be a number"),
        ([{"gama": 0.9}], "did you mean 'gamma'"),
        (["gamma"], "a list of dicts"),
    ],
)
def test_bad_points(sweep, message):
    with pytest.raises(jaxdqn.UsageError, match=message):
        Plan(tiny(), sweep=sweep)


def test_a_config_stored_in_format_1_keeps_its_meaning(tmp_path):
    stored = plan_of('format = 1\nenv = "Breakout-MinAtar"\n[sweep]\nenv = ["Pong", "SpaceInvaders"]', tmp_path)
    assert [(run.config.kind, run.config.random_opening) for run in stored.runs] == [("atari", 0), ("gymnax", 0)]
    stored, new = (plan_of(f'{line}\nenv = "mine:Env"', tmp_path).config for line in ("format = 1", ""))
    assert (stored.one_hot, new.one_hot) == ("outer", "all")
    assert new.continuing(stored) == stored
    assert stored.continuing(new) == stored


def test_a_file_never_imports(capsys, tmp_path):
    (tmp_path / "c.toml").write_text('env = "gridworld"\nloss = "nowhere:loss"')
    status, _, err = cli(capsys, "train", "--config", tmp_path / "c.toml", "--out", tmp_path / "out")
    assert status == 2
    assert "--loss MODULE:NAME" in err


def test_another_kind_of_environment_drops_the_presets_own_settings():
    assert jaxdqn.preset("gridworld-book", env="CartPole-v1").noise == 0
    assert jaxdqn.preset("atari-nature", env="CartPole-v1").network == "mlp"
    assert jaxdqn.preset("minatar", env="space invaders").env == "SpaceInvaders-MinAtar"


def test_lengths_round_up_to_ticks_only():
    config = tiny(steps=641)
    assert (config.steps, config.ticks, config.updates) == (641, 161, 153)


@pytest.mark.parametrize(
    ("typed", "game"),
    [
        ("breakout", "Breakout"),
        ("River Raid", "Riverraid"),
        ("space_invaders", "SpaceInvaders"),
        ("ALE/Pong-v5", "Pong"),
        ("PongNoFrameskip-v4", "Pong"),
        ("Pong-misc", None),
    ],
)
def test_game_names(typed, game):
    assert names.atari_game(typed) == game


def test_a_value_that_the_sweep_replaces_is_no_obstacle():
    assert request("cartpole", "--num-envs", 256, "--sweep", "target_period=512,1024")[0].num_envs == 256
