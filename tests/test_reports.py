import numpy as np
import pandas as pd
import pytest
import scipy.stats
from helpers import cli, cli_json, fingerprint, tiny, tiny_flags
from PIL import Image

import jaxdqn
from jaxdqn.reports import ablation_report, statistics, tables


def test_interquartile_mean_and_its_interval_match_scipy():
    values = np.random.default_rng(0).exponential(size=31)
    value, low, high = statistics.estimate(values)
    assert value == pytest.approx(scipy.stats.trim_mean(values, 0.25))
    expected = scipy.stats.bootstrap(
        (values,), lambda x, axis: scipy.stats.trim_mean(x, 0.25, axis), method="percentile", rng=0
    )
    assert (low, high) == pytest.approx(tuple(expected.confidence_interval), rel=0.05)


def test_diverged_seeds_rank_last_and_one_seed_has_no_interval():
    assert statistics.estimate([None, 1, 2, 9]).value == 1.5
    assert statistics.estimate([None, None, 2, 9]).value is None
    assert statistics.estimate([3]) == (3, None, None)


def test_plots_films_and_tables_of_gridworld(tmp_path, capsys):
    folder = tmp_path / "[bold]$x^$"
    jaxdqn.train(tiny(), seeds=3, out=folder)
    assert "[bold]$x^$" in cli(capsys, "resume", folder)[1]
    assert cli(capsys, "plot", folder, folder, "--out", tmp_path / "x.pdf", "--curves", "score", "q_error")[0] == 0
    assert (tmp_path / "x.pdf").read_bytes().startswith(b"%PDF")
    assert "did you mean 'loss'" in cli(capsys, "plot", folder, "--curves", "los")[2]
    assert cli(capsys, "watch", folder, "--run", 2, "--max-frames", 6)[0] == 0
    assert Image.open(folder / "film.gif").n_frames == 6
    assert Image.open(folder / "film-values.png").width > 500
    text = cli(capsys, "watch", folder, "--terminal", "--max-frames", 2)[1]
    assert text.count("P") == 2
    assert "episode 1   step 1" in text


@pytest.mark.parametrize(("env", "network"), [("CartPole-v1", "mlp"), ("Breakout-MinAtar", "conv")])
def test_films_of_gymnax(env, network, tmp_path):
    film = Image.open(jaxdqn.watch(jaxdqn.train(tiny(env=env, network=network)), tmp_path / "x.gif", max_frames=6))
    first = np.array(film.convert("RGB"))[22:]
    film.seek(5)
    assert (np.array(film.convert("RGB"))[22:] != first).any()


def test_ablation_runs_by_cell_picks_up_and_collects(tmp_path, capsys):
    flags = tiny_flags(steps=200, log_period=100, eval_period=100, mode="static")
    del flags[flags.index("--num_envs") : flags.index("--num_envs") + 2]
    command = ["ablate", "gridworld", *flags, "--learning-rates", "1e-3", "1e-2", "--out", tmp_path]
    cli_json(capsys, *command, "--cell", 3)
    assert cli(capsys, *command, "--collect")[1].count("unfinished") == 4 * 3
    done = fingerprint(tmp_path / "gridworld/neither")
    report = cli_json(capsys, *command)
    assert fingerprint(tmp_path / "gridworld/neither") == done
    assert [cell["variant"] for cell in report["cells"]] == ["full", "replay-only", "target-only", "neither", "linear"]
    assert report["num_envs"] == 1
    for cell in report["cells"]:
        result = jaxdqn.load(tmp_path / "gridworld" / cell["variant"])
        assert cell["score"] == max(run["score"] for run in result.runs)
        assert cell["best_evaluation"] == pytest.approx(result.curve("score")[1].max())
        assert result.summary()["target_syncs"] == (0 if cell["variant"] in ("replay-only", "neither") else 5)
    assert not list(tmp_path.rglob("checkpoints"))
    assert pd.read_csv(tmp_path / "ablation.csv").score.tolist() == [cell["score"] for cell in report["cells"]]
    assert "| gridworld | best evaluation |" in (tmp_path / "ablation.md").read_text()
    assert "gamma" in cli(capsys, *command, "--gamma", 0.5)[2]


def test_the_published_row_stands_beside_atari():
    cells = [ablation_report.summarize_cell("River Raid", variant, None) for variant in ablation_report.TITLES]
    table = ablation_report.ablation_table(dict(cells=cells, learning_rates=[1e-4], steps=10, num_envs=1, seeds=1))
    assert table.rows[-1][2:] == ["7,446.6", "4,102.8", "2,867.7", "1,453.0", "2,346.9"]


def test_one_lost_board_never_rounds_to_100_percent():
    assert [tables.number(wins / 43_472, "win_rate") for wins in (43_471, 43_472)] == ["99.99%", "100.00%"]
