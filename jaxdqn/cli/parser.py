"""The command line's grammar. Values stay text here; `Config` reads them as it reads a file's."""

import argparse
from typing import Any, NoReturn

from jaxdqn.errors import UsageError, unknown
from jaxdqn.settings.config import FIELDS, PIECES
from jaxdqn.version import __version__

COMMANDS = {
    "train": "train seeds and sweeps into a new folder",
    "resume": "continue or extend an experiment",
    "eval": "play fresh episodes with saved agents",
    "plot": "plot the curves of experiments",
    "watch": "film a saved agent",
    "ablate": "compare DQN with and without replay and the target network",
    "bench": "time the training loop",
    "list": "list the presets and environments",
}
_GROUPS = {
    "env": "environment",
    "epsilon": "exploration",
    "replay": "replay",
    "gamma": "learning",
    "target_network": "target network",
    "network": "network",
    "double": "variants",
    "size": "Gridworld",
    "sticky_actions": "Atari (MinAtar has sticky actions too)",
    "log_period": "logging, evaluating and saving",
}


class _Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, argument_default=argparse.SUPPRESS, **options)

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}; see `{self.prog} --help`")


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def parse(argv: list[str]) -> dict[str, Any]:
    """The command and only those arguments that were typed."""
    parser = _Parser(prog="jaxdqn", description="Fast, trustworthy DQN in JAX. Lengths are in environment steps.")
    parser.add_argument("--version", action="version", version=__version__)
    subparsers = parser.add_subparsers(dest="command", metavar="COMMAND", required=True, parser_class=_Parser)
    commands = {name: subparsers.add_parser(name, help=text, description=text) for name, text in COMMANDS.items()}
    _add_arguments(commands)
    if argv and not argv[0].startswith("-") and argv[0] not in commands:
        raise unknown("command", argv[0], commands)
    arguments, left = parser.parse_known_args([_hyphenated(word) for word in argv or ["--help"]])
    if left:
        raise unknown("argument", left[0].split("=")[0], commands[arguments.command]._option_string_actions)
    return vars(arguments)


def _hyphenated(word: str) -> str:
    """`--Batch_Size` is `--batch-size`."""
    name, equals, value = word.partition("=")
    return name.replace("_", "-").lower() + equals + value if word.startswith("--") else word


def _add_arguments(commands: dict[str, _Parser]) -> None:
    def add(names: str, *flags: str, **options: Any) -> None:
        for name in names.split():
            commands[name].add_argument(*flags, **options)

    switch: dict[str, Any] = {"action": "store_true"}
    add("train bench ablate", "preset", nargs="?", default=None, metavar="PRESET", help="see `jaxdqn list`")
    add("train bench ablate", "--config", metavar="FILE", help="TOML settings, above the preset and below the flags")
    add("train bench ablate", "--seeds", metavar="N", help="how many seeds (1)")
    add("train bench ablate", "--seed", metavar="FIRST", help="the first seed (0)")
    add("train bench", "--sweep", action="append", metavar="NAME=A,B", help="train every value; may be repeated")
    add("train", "--out", metavar="DIR", help="a new folder (runs/PRESET-DATE-TIME)")
    add("train", "--resume", **switch, help="continue the experiment in --out if there is one, as for a requeued job")
    add("bench", "--seconds", help="how long to time (10; with --steps, the whole run)")
    add("ablate", "--out", metavar="DIR", help="the folder to fill or go on with (runs/ablate-PRESET)")
    add("ablate", "--learning-rates", nargs="+", metavar="RATE", help="report the best of these in each cell")
    add("ablate", "--cell", metavar="N", help="train only cell N, from 0, as one job of a cluster array")
    add("ablate", "--collect", **switch, help="train nothing, and tabulate the finished cells")
    add("resume eval watch", "folder", metavar="DIR", help="the experiment")
    add("resume", "--steps", metavar="N", help="a new total; the last finished one takes an extension back")
    add("eval watch", "--episodes", metavar="N", help="how many episodes")
    add("eval watch", "--seed", metavar="N", help="picks the episodes (0)")
    add("eval", "--epsilon", help="chance of a random action (the experiment's eval_epsilon)")
    add("eval", "--max-steps", metavar="N", help="where to cut an episode off (the experiment's eval_max_steps)")
    add("watch", "--run", metavar="N", help="which run, counted from 0 (0)")
    add("watch", "--out", metavar="FILE", help="the GIF to write (DIR/film.gif)")
    add("watch", "--max-frames", metavar="N", help="the film's longest length (2000)")
    add("watch", "--terminal", **switch, help="play Gridworld in the terminal instead")
    add("plot", "folders", nargs="+", metavar="DIR", help="the experiments")
    add(
        "plot", "--out", metavar="FILE", help="a .png, .pdf or .svg (DIR/curves.png; for several, a new comparison.png)"
    )
    add("plot", "--curves", nargs="+", metavar="NAME", help="columns of curves.csv (return loss q)")
    for name in PIECES:
        add("resume eval watch", flag(name), metavar="MODULE:NAME", help=f"your own {name}, if it was trained with one")
    add("train resume eval watch", "--changed", nargs="+", metavar="PIECE", help="pieces that you changed on purpose")
    add("train resume eval bench ablate list", "--json", **switch, help="print one JSON object")
    add("train resume bench ablate", "--distributed", **switch, help="join the other processes of a SLURM or MPI job")
    add("train resume bench ablate", "--coordinator", metavar="HOST:PORT", help="join other processes by hand")
    add("train resume bench ablate", "--processes", type=int, metavar="N", help="with --coordinator: how many")
    add("train resume bench ablate", "--process-id", type=int, metavar="N", help="with --coordinator: which this is")
    for name in ("train", "bench", "ablate"):
        _add_settings(commands[name], several_envs=name == "ablate")


def _add_settings(parser: _Parser, *, several_envs: bool) -> None:
    for name, field in FIELDS.items():
        if name in _GROUPS:
            group = parser.add_argument_group(_GROUPS[name])
        choices = getattr(field.type, "__args__", ())
        options: dict[str, Any] = {"metavar": "|".join(choices) if choices and isinstance(choices[0], str) else "X"}
        if field.type is bool:
            options = {"action": argparse.BooleanOptionalAction}
        elif name == "hidden" or (name == "env" and several_envs):
            options["nargs"] = "+"
        elif name == "extra":
            options = {"nargs": "+", "action": "extend", "metavar": "NAME=X"}
        group.add_argument(flag(name), help=field.metadata["doc"], **options)
