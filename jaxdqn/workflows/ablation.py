"""DQN with and without replay and the target network, and with a linear network: one experiment for each cell."""

import contextlib
import functools
import re
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from jaxdqn.errors import UsageError
from jaxdqn.experiment import devices, setup
from jaxdqn.experiment.folder import Folder
from jaxdqn.experiment.observers import Progress
from jaxdqn.experiment.plan import Plan
from jaxdqn.experiment.progress_bar import progress_bar
from jaxdqn.experiment.result import Result
from jaxdqn.reports.ablation_report import make_report, save_ablation
from jaxdqn.settings.config import Config
from jaxdqn.settings.names import is_piece
from jaxdqn.settings.pieces import name_pieces, require_config
from jaxdqn.settings.values import read_count
from jaxdqn.workflows.training import continuing_plan, train

EVALUATIONS = 20  # Unless eval_period is given; the best evaluation means little over only a few.
VARIANTS: dict[str, dict[str, Any]] = {
    "full": {},
    "replay-only": {"target_network": False},
    "target-only": {"replay": False},
    "neither": {"replay": False, "target_network": False},
    "linear": {"network": "linear", "layer_norm": False, "torso_width": 1},
}


def ablate(
    config: Config,
    *,
    out: str | Path,
    envs: Sequence[str] = (),
    seeds: int = 1,
    seed: int = 0,
    learning_rates: Sequence[float] = (),
    num_envs: int = 1,
    cell: int | None = None,
    collect: bool = False,
    progress: Callable[[str, Progress], None] | bool | None = None,
    **pieces: Any,
) -> dict[str, Any]:
    """Trains the five variants on each of `envs`, going on from whatever `out` holds, and saves the table there.

    Args:
        learning_rates: Each cell reports the best of these.
        num_envs: Replaces the config's, because parallel environments decorrelate data much as replay does.
        cell: Train only this cell, counted from 0 by environment and then by variant, and save no table.
        collect: Train nothing, and tabulate the cells that have finished.
        progress: True for a progress bar, or a function to call with the cell's name every few seconds.

    Returns what `--json` prints; its `cells` have `env`, `variant`, `score` and `best_evaluation`, and for each
    measure a `_difference` from the full agent and a `_verdict`: better, worse or cannot tell.
    """
    devices.use_all_cpus()
    config, pieces = name_pieces(require_config(config).replace(num_envs=num_envs), pieces)
    if config.eval_period is None:
        config = config.replace(eval_period=-(-config.steps // EVALUATIONS))
    cells = _plan_cells(config, Path(out), envs, seeds, seed, learning_rates, pieces)
    chosen = [] if collect else cells if cell is None else [cells[read_count("cell", cell, low=0, high=len(cells) - 1)]]
    if collect and not any(folder.has_experiment for _, folder, _ in cells):
        raise UsageError(f"out {out} holds no cell of this ablation to collect")
    with progress_bar() if progress is True else contextlib.nullcontext(progress) as show_named:
        for variant, folder, plan in chosen:
            show = functools.partial(show_named, f"{plan.config.env} {variant}") if callable(show_named) else show_named
            arguments: dict[str, Any] = {"seeds": seeds, "seed": seed, "sweep": plan.sweep, **_used(pieces, variant)}
            train(plan.config, out=folder.path, resume=True, progress=show, **arguments)
            if devices.is_leader():
                shutil.rmtree(folder.path / "checkpoints", ignore_errors=True)
    results = [
        Result(folder.path) if folder.has_experiment and folder.read_manifest().finished else None
        for _, folder, _ in cells
    ]
    report = {"path": str(out), **make_report([plan for _, _, plan in cells], results)}
    if (cell is None or collect) and devices.is_leader():
        save_ablation(Path(out), report, results)
    return report


def _used(pieces: dict[str, Any], variant: str) -> dict[str, Any]:
    return {name: piece for name, piece in pieces.items() if name not in VARIANTS[variant]}


def _plan_cells(
    config: Config,
    out: Path,
    envs: Sequence[str],
    seeds: int,
    seed: int,
    rates: Sequence[float],
    pieces: dict[str, Any],
) -> list[tuple[str, Folder, Plan]]:
    """Every cell's variant, folder and plan, all checked before the first one trains."""
    if not (config.replay and config.target_network):
        raise UsageError("ablate switches replay and target_network itself; leave them on")
    cells, envs = [], [envs] if isinstance(envs, str) else list(envs) or [config.env]
    if any(map(is_piece, [*envs, config.env])) and envs != [config.env]:
        raise UsageError("env of your own cannot share an ablation with others; give it one to itself")
    for env in envs:
        for variant, changes in VARIANTS.items():
            try:
                plan = Plan(
                    config.replace(env=env, **changes), seeds, seed, {"learning_rate": rates} if len(rates) else {}
                )
                setup.make_agents(plan, _used(pieces, variant))
            except UsageError as error:
                raise UsageError(f"the {variant} cell: {error}") from None
            folder = Folder(out / re.sub(r"[^\w-]+", "-", plan.config.env) / variant)
            if folder.has_experiment:
                continuing_plan(folder, folder.read_manifest().plan, plan)
            cells.append((variant, folder, plan))
    if len({folder.path for _, folder, _ in cells}) < len(cells):
        raise UsageError("env names one environment twice")
    return cells
