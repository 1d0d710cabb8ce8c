"""Curves for TensorBoard, one of its runs for each of ours."""

import importlib.util
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from jaxdqn.errors import UsageError
from jaxdqn.experiment.plan import Run, label

MAX_OPEN_RUNS = 256  # Each holds a file and a thread.


def require_installed() -> None:
    if importlib.util.find_spec("tensorboardX") is None:
        raise UsageError("tensorboard needs tensorboardX; in the jaxdqn checkout, run: pip install '.[tensorboard]'")


class TensorBoard:
    def __init__(self, folder: Path, runs: Sequence[Run], env_steps: int) -> None:
        """Opens the logs of `runs`, hiding whatever they wrote after `env_steps` before they were stopped."""
        from tensorboardX import SummaryWriter

        names = [label(run.settings | {"seed": run.seed}).replace("/", "-") for run in runs]
        self._writers = [SummaryWriter(str(folder / "tensorboard" / name), purge_step=env_steps + 1) for name in names]

    def add(self, point: Mapping[str, Any]) -> None:
        """Writes a log point: an array over the runs for each metric."""
        for row, writer in enumerate(self._writers):
            for name, values in point.items():
                if name != "env_steps" and math.isfinite(values[row]):
                    writer.add_scalar(name, float(values[row]), int(point["env_steps"][row]))
            writer.flush()

    def close(self) -> None:
        for writer in self._writers:
            writer.close()
