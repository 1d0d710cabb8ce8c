"""The studies' script, their saved cells, and the docs that are written from those."""

import os
import re
import signal
import subprocess
from pathlib import Path

import numpy as np
import pytest
import study_cells
import study_report
from helpers import stand_in, tiny

import jaxdqn
from jaxdqn.cli.parser import parse
from jaxdqn.cli.requests import read_request
from jaxdqn.workflows.ablation import EVALUATIONS, VARIANTS

STUDY = Path(__file__).parents[1] / "scripts/study"


def stand_ins(folder, trainer=""):
    """The script's environment, in which the trainer is this script and saving a cell prints its arguments."""
    stand_in(folder, "saver", '[ $# = 1 ] || echo "save|$2|$3|$4"')
    names = {"JAXDQN": "trainer", "JAXDQN_PYTHON": "saver", "RESULTS": f"{folder}/results", "STUDIES": f"{folder}/runs"}
    return stand_in(folder, "trainer", trainer) | names


def saves(folder, *studies):
    """The command of each cell that the `studies` would save, by its name."""
    lines = subprocess.check_output([STUDY, *studies], env=stand_ins(folder), text=True).splitlines()
    calls = [line.split("|")[1:] for line in lines if line.startswith("save|")]
    return {source.removeprefix(f"{folder}/runs/"): command for source, _, command in calls}


def test_a_signal_to_the_study_script_reaches_the_trainer_which_may_finish_saving(tmp_path):
    trainer = "trap 'sleep 0.3; echo saved; exit 143' TERM; echo training; for _ in {1..100}; do sleep 0.05; done"
    environment = stand_ins(tmp_path, trainer)
    job = subprocess.Popen([STUDY, "presets"], env=environment, stdout=subprocess.PIPE, text=True)
    assert [job.stdout.readline().strip() for _ in range(2)] == ["== gridworld", "training"]
    job.send_signal(signal.SIGTERM)
    assert job.wait() == 143
    os.set_blocking(job.stdout.fileno(), False)
    assert job.stdout.read() == "saved\n"  # Before the script ended, and nothing was started after it.


def test_a_saved_cell_is_skipped_by_its_own_command_and_never_replaced(tmp_path):
    ((name, command),), result = saves(tmp_path, "precision").items(), jaxdqn.train(tiny())
    for saved, printed in ((command.replace("16", "1", 1), f"== {name}\n"), (command, "")):
        study_cells.save(result, tmp_path / f"results/{name}.json", saved, {})
        assert subprocess.check_output([STUDY, "precision"], env=stand_ins(tmp_path), text=True) == printed


def test_a_thinned_cell_is_what_longer_log_intervals_would_have_given(tmp_path):
    fine, coarse = (jaxdqn.train(tiny(log_period=period, learning_starts=64), seeds=2) for period in (8, 32))
    study_cells.save(fine, tmp_path / "cell.json", "", {})
    cell = study_cells.Cell(tmp_path / "cell.json")
    assert (cell.runs, cell.plan) == (fine.runs, fine.plan)
    for name in ("loss", "loss_std", "q", "score"):
        for ours, theirs in zip(cell.curve(name), coarse.curve(name), strict=True):
            np.testing.assert_allclose(ours, theirs, 2e-3)


def test_each_saved_cell_is_what_its_study_would_train_today(tmp_path):
    commands = saves(tmp_path, *re.search(r'studies=" (.*) "', STUDY.read_text())[1].split())
    paths = sorted(study_cells.RESULTS.rglob("*.json"))
    assert paths
    for path in paths:
        cell, name = study_cells.Cell(path), str(path.relative_to(study_cells.RESULTS).with_suffix(""))
        arguments, changes = parse(commands[name].split()[1:]), {}
        if arguments["command"] == "ablate":
            assert list(VARIANTS)[int(arguments["cell"])] == path.stem
            arguments = {"num_envs": 1} | arguments | {"env": arguments["env"][0]}
            changes = VARIANTS[path.stem] | {"eval_period": cell.config.steps // EVALUATIONS}
        today = commands[name], read_request(arguments)[0].replace(**changes)
        assert (cell.record["command"], cell.config) == today, f"delete {path} and its experiment; run its study again"


def test_the_docs_show_the_saved_cells():
    places = list(study_report.asked_for())
    assert places
    for page, name in places:
        written = study_report.with_table(page, name, study_report.REPORTS[name]())
        assert page.read_text() == written, "run benchmarks/study_report.py"


def test_seeds_that_fail_count_as_the_worst():
    runs = [{"q_error": x, "win_rate": x} for x in (None, 0.1, 0.3, 0.5)]
    assert study_report.final(runs, "q_error") == "0.40 [0.10, -]"
    assert study_report.final(runs, "win_rate") == "20.00% [-, 50.00%]"


def test_oscillation_counts_only_rises():
    assert study_report.oscillation(np.array([[4, 3, 2, 1], [3, 1, 4, 2]])).tolist() == pytest.approx([0, 0.4])
