import types

import matplotlib.figure
import numpy as np
import pandas as pd
import pytest
import scipy.stats
from helpers import cli, cli_json, fingerprint, tiny, tiny_flags
from interval_coverage import SCORES, coverage
from PIL import Image

import jaxdqn
from jaxdqn.experiment.plan import Plan
from jaxdqn.reports import ablation_report, plots, statistics, tables


def test_interquartile_mean_and_its_interval_match_scipy():
    values = np.random.default_rng(0).exponential(size=31)
    value, low, high = statistics.estimate(values)
    assert value == pytest.approx(scipy.stats.trim_mean(values, 0.25))
    widened = 1 - 2 * scipy.stats.norm.sf(np.sqrt(31 / 30) * scipy.stats.t.isf(0.025, 30))
    expected = scipy.stats.bootstrap(
        (values,),
        lambda x, axis: scipy.stats.trim_mean(x, 0.25, axis),
        confidence_level=widened,
        method="percentile",
        rng=np.random.default_rng(0),
    )
    assert (low, high) == pytest.approx(tuple(expected.confidence_interval), rel=0.03)


def runs_of(scores, **settings):
    return [
        {"seed": seed, "settings": settings, "score": score, "diverged": False, "cut_off": 0}
        for seed, score in enumerate(scores)
    ]


@pytest.mark.parametrize("seeds", [2, 3, 4, 5, 9])
def test_few_seeds_show_their_range_and_call_it_that(seeds):
    runs = runs_of(range(seeds))
    table, (cell,) = tables.results_table(runs, seeds), statistics.rank_settings(runs, seeds)
    assert table.note == f"IQM: interquartile mean of {seeds} seeds [range]."
    assert table.rows[-1][1].endswith(f"[0.00, {seeds - 1}.00]")
    assert (cell["interval"], cell["interval_kind"]) == ([0, seeds - 1], "range")


@pytest.mark.parametrize("seeds", [10, 30])
@pytest.mark.parametrize("name", ["normal", "lognormal", "humps 50/50", "humps 80/20", "humps 70/30, far"])
def test_a_95_percent_interval_covers(name, seeds):
    assert "[95% interval]" in tables.results_table(runs_of(range(seeds)), seeds).note
    assert (0.93 if name == "normal" else 0.9) <= coverage(SCORES[name], seeds, 1000) < 0.99


def test_a_difference_by_hand():
    assert statistics.difference([5, 6, 7, 21], [1, 2, 3, 4]) == ((4, 1, 20), "better")
    assert statistics.difference([1, 2, 3, 4], [5, 6, 7, 21]) == ((-4, -20, -1), "worse")
    assert statistics.difference([4, 6, 7, 21], [1, 2, 3, 4]) == ((4, 0, 20), "cannot tell")
    assert statistics.difference([500] * 12, [500] * 12) == ((0, 0, 0), "cannot tell")
    assert statistics.difference([101, 102, 103], [1, 2, 3]) == ((100, 98, 102), "cannot tell")


def test_seeds_at_the_ceiling_hide_no_difference():
    (value, _, _), verdict = statistics.difference([500] * 36 + [20] * 28, [500] * 64)
    assert (value, verdict) == (-480 * 12 / 32, "worse")


@pytest.mark.parametrize("seeds", [4, 12])
def test_diverged_seeds_are_worse_than_any_and_level_with_each_other(seeds):
    assert statistics.difference([None] * seeds, range(seeds)) == ((None, None, None), "worse")
    assert statistics.difference([None] * seeds, [None] * seeds) == ((0, 0, 0), "cannot tell")


@pytest.mark.parametrize("seeds", [4, 10, 30])
@pytest.mark.parametrize("failing", [0, 0.3])
def test_columns_that_are_alike_are_seldom_told_apart(seeds, failing):
    random = np.random.default_rng(0)
    pairs = random.normal(size=(500, 2, seeds)) - 20 * (random.random((500, 2, seeds)) < failing)
    assert 0 < np.mean([statistics.difference(*pair)[1] != "cannot tell" for pair in pairs]) <= 0.05


def ablation_table_of(envs, seeds, results):
    plans = [Plan(jaxdqn.Config(env=env), seeds) for env in envs for _ in ablation_report.TITLES]
    return ablation_report.ablation_table(ablation_report.make_report(plans, results))


def test_an_ablation_sets_each_column_against_its_own_environments_full_agent():
    def result(*scores):
        curve, plan = np.array(scores, float)[:, None], types.SimpleNamespace(seeds=4)
        return types.SimpleNamespace(runs=runs_of(scores), plan=plan, config=tiny(), curve=lambda _: (None, curve))

    first = [result(5, 6, 7, 8), result(1, 2, 3, 4), result(None, 6, 7, 9), result(*[None] * 4), None]
    second = [result(-4, -3, -2, -1), result(1, 2, 3, 4), None, None, None]
    table = ablation_table_of(["CartPole-v1", "Acrobot-v1"], 4, first + second)
    assert [row[2:] for row in table.rows if row[1] == "final score, less the full agent's"] == [
        ["", "-4.00 [-7.00, -1.00]: worse", "0.00 [-, 4.00]: cannot tell", "worse", ""],
        ["", "5.00 [2.00, 8.00]: better", "", "", ""],
    ]


def test_each_environment_is_ranked_apart():
    scores = {("CartPole-v1", 0.9): 20, ("Acrobot-v1", 0.9): -90, ("cartpole-v1", 1): 500, ("Acrobot-v1", 1): -400}
    runs = [run for (env, gamma), score in scores.items() for run in runs_of([score], env=env, gamma=gamma)]
    ranking = statistics.rank_settings(runs, 1)
    assert [(cell["score"], cell["rank"]) for cell in ranking] == [(500, 1), (20, 2), (-90, 1), (-400, 2)]
    assert [row[:2] for row in tables.results_table(runs, 1).rows[2:]] == [
        ["env=Acrobot-v1", "gamma=0.9"],
        ["", "gamma=1"],
    ]
    table = tables.results_table(runs_of([1], max_episode_steps=10) + runs_of([9], max_episode_steps=99), 1)
    assert (table.header[0], [row[1] for row in table.rows]) == ("task (IQM, not ranked)", ["1.00", "9.00"])


def test_each_task_is_drawn_apart_and_bands_are_named(tmp_path, monkeypatch):
    def drawn(*results, curves):
        """The number of lines under each title."""
        figures = []
        monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda figure, *_, **__: figures.append(figure))
        jaxdqn.plot(*results, out=tmp_path / "x.png", curves=curves)
        parts = figures[0].subfigs or figures
        return {part.get_suptitle().replace("\n", " "): len(part.axes[0].lines) for part in parts}

    boards = jaxdqn.train(tiny(), seeds=3)
    other = jaxdqn.train(tiny(eval_epsilon=0.5), seeds=3)
    pole = jaxdqn.train(tiny(env="CartPole-v1"))
    band = "interquartile mean across seeds; shaded: range"
    assert drawn(boards, pole, other, curves=["return"]) == {f"gridworld: {band}": 2, "CartPole-v1: one seed": 1}
    assert drawn(boards, other, curves=["score"]) == {f"gridworld eval_epsilon={x}: {band}": 1 for x in (0.0, 0.5)}


def test_a_plot_ranks_a_diverged_seed_last_as_the_table_does():
    columns = {"score": np.array([[np.nan], [1], [2], [9]]), "diverged": np.array([[1], [0], [0], [0]])}
    result = types.SimpleNamespace(curves=columns, curve=lambda name, runs: (np.array([100]), columns[name]))
    axes = matplotlib.figure.Figure().subplots()
    plots.draw_curve(axes, [plots.Line("", result, [0, 1, 2, 3])], "score")
    assert axes.lines[0].get_ydata().tolist() == [1.5]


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
    full, *others = report["cells"]
    assert "score_verdict" not in full
    for cell in others:
        assert (cell["score_difference"], cell["score_verdict"]) == (cell["score"] - full["score"], "cannot tell")
    assert "It takes 4 seeds to tell columns apart" in (tmp_path / "ablation.md").read_text()
    assert not list(tmp_path.rglob("checkpoints"))
    assert pd.read_csv(tmp_path / "ablation.csv").score.tolist() == [cell["score"] for cell in report["cells"]]
    assert "| gridworld | best evaluation |" in (tmp_path / "ablation.md").read_text()
    assert "gamma" in cli(capsys, *command, "--gamma", 0.5)[2]


def test_the_published_row_stands_beside_atari():
    table = ablation_table_of(["River Raid"], 1, [None] * 5)
    assert table.rows[-1][2:] == ["7,446.6", "4,102.8", "2,867.7", "1,453.0", "2,346.9"]


@pytest.mark.parametrize(("seeds", "kind"), [(4, "range"), (10, "95% interval")])
def test_an_ablation_names_its_brackets(seeds, kind):
    assert ablation_table_of(["gridworld"], seeds, [None] * 5).note.endswith(f"{seeds} seeds [{kind}].")


def test_one_lost_board_never_rounds_to_100_percent():
    assert [tables.number(wins / 43_472, "win_rate") for wins in (43_471, 43_472)] == ["99.99%", "100.00%"]
