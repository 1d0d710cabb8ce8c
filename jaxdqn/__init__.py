"""Fast, trustworthy DQN in JAX. Names load on first use, so importing one part costs only that part."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from jaxdqn.agent.dqn import DQN as DQN
    from jaxdqn.agent.state import TrainState as TrainState
    from jaxdqn.config import Config as Config
    from jaxdqn.errors import Interrupted as Interrupted
    from jaxdqn.errors import UsageError as UsageError
    from jaxdqn.experiment.bench import bench as bench
    from jaxdqn.experiment.result import Result as Result
    from jaxdqn.experiment.result import load as load
    from jaxdqn.presets import preset as preset
    from jaxdqn.reports.films import watch as watch
    from jaxdqn.reports.plots import plot as plot
    from jaxdqn.sync import TargetUpdate as TargetUpdate
    from jaxdqn.workflows.ablation import ablate as ablate
    from jaxdqn.workflows.training import resume as resume
    from jaxdqn.workflows.training import train as train

__version__ = "0.2.0"

_HOMES = {
    "Config": "config",
    "DQN": "agent.dqn",
    "Interrupted": "errors",
    "Result": "experiment.result",
    "TargetUpdate": "sync",
    "TrainState": "agent.state",
    "UsageError": "errors",
    "ablate": "workflows.ablation",
    "bench": "experiment.bench",
    "load": "experiment.result",
    "plot": "reports.plots",
    "preset": "presets",
    "resume": "workflows.training",
    "train": "workflows.training",
    "watch": "reports.films",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'jaxdqn' has no attribute {name!r}")
    return getattr(importlib.import_module(f"jaxdqn.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
