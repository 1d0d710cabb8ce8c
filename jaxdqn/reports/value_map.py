"""A Gridworld agent's values and actions beside the optimal ones."""

from pathlib import Path

import jax.numpy as jnp
import numpy as np

from jaxdqn.envs import gridworld, gridworld_solver
from jaxdqn.experiment.result import Result
from jaxdqn.reports.plots import figure_file

_ARROWS = "↑↓←→"
_LARGEST_LABELLED = 12


def plot_values(result: Result, board: np.ndarray, out: str | Path, *, run: int = 0) -> Path:
    """Draws the best Q-value and action with the player on each cell of `board`'s layout. Returns `out`."""
    dqn = result.agent(run)
    size, gamma = dqn.config.size, result.plan.runs[run].config.gamma
    boards, winnable = gridworld.boards_of(np.asarray(board)[None, 1:], size)
    learned = np.asarray(dqn.q_values(result.params(run), gridworld.observe(jnp.asarray(boards[0]), size)))
    optimal = np.asarray(gridworld_solver.optimal_q(jnp.asarray(boards), size, gamma))[0]
    side = min(max(3.4, 0.6 * size), 7)
    with figure_file(out, 2 * side + 0.8, side + 0.2) as figure:
        panels = figure.subplots(1, 2)
        for axes, title, q in zip(panels, ("Learned", "Optimal"), (learned, optimal), strict=True):
            values = np.where(winnable[0], q.max(-1), np.nan).reshape(size, size)
            image = axes.imshow(values, cmap="summer", vmin=min(0, optimal.max(-1)[winnable[0]].min()), vmax=10)
            labels = dict(zip(np.asarray(board)[1:].tolist(), ("goal", "pit", "wall"), strict=True))
            for cell in np.flatnonzero(winnable[0] & (size <= _LARGEST_LABELLED)):
                best = "".join(_ARROWS[action] for action in np.flatnonzero(q[cell] >= q[cell].max() - 1e-5))
                labels[cell] = f"{best}\n{q[cell].max():.1f}"
            for cell, text in labels.items():
                axes.text(cell % size, cell // size, text, ha="center", va="center", fontsize=11 if size < 7 else 8)
            axes.set(title=title, xticks=[], yticks=[])
            axes.spines[:].set_visible(True)
        figure.colorbar(image, ax=panels, label="Value of the best action", shrink=0.8)
    return Path(out)
