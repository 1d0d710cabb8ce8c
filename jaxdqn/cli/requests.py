"""From typed arguments to a config, its seeds and sweep, and the user's own pieces."""

import importlib
import operator
import os
import sys
from typing import Any

from jaxdqn.config import BOTH_SYNCS, FIELDS, PIECES, Config
from jaxdqn.config_file import ConfigFile, read_config_file
from jaxdqn.envs.names import is_piece
from jaxdqn.errors import UsageError
from jaxdqn.presets import preset_settings


def read_request(arguments: dict[str, Any], **defaults: Any) -> tuple[Config, dict[str, Any], ConfigFile]:
    """The config from the preset, `defaults`, the file and the flags; `seeds`, `seed` and `sweep`; and the file."""
    file = read_config_file(arguments["config"]) if "config" in arguments else ConfigFile()
    name = arguments["preset"] or file.preset
    if name is None and "env" not in {*file.settings, *file.sweep, *arguments}:
        raise UsageError("give a PRESET, or a --config file with a preset or an env; `jaxdqn list` shows them")
    flags = {key: value for key, value in arguments.items() if key in FIELDS}
    if "extra" in flags:
        flags["extra"] = _assignments("extra", flags["extra"])
    sweep = {key: values.split(",") for key, values in _assignments("sweep", arguments.get("sweep", [])).items()}
    for key in sweep.keys() & flags.keys():
        raise UsageError(f"{key} is both given and swept; choose one")
    typed = {*flags, *flags.get("extra", ())}
    if {"tau", "target_period"} & {*typed, *sweep}:
        if {"tau", "target_period"} <= {*(key for key in typed if flags.get(key) != "none"), *sweep}:
            raise UsageError(BOTH_SYNCS)
        typed |= {"tau", "target_period"}
    sweep = {key: values for key, values in file.sweep.items() if key not in typed} | sweep
    layers = ({} if name is None else preset_settings(name), defaults, file.settings, flags)
    try:
        config = Config.from_layers(*layers)
    except UsageError:  # The fault may lie in a value that the sweep replaces in every run.
        firsts = {key: x[0] for key, x in sweep.items() if key in FIELDS and isinstance(x, list) and x}
        config = Config.from_layers(*layers, firsts)
    runs = {
        "seeds": arguments.get("seeds", 1 if file.seeds is None else file.seeds),
        "seed": arguments.get("seed", 0 if file.seed is None else file.seed),
        "sweep": sweep,
    }
    return config, runs, file


def _assignments(what: str, words: list[str]) -> dict[str, str]:
    found = {}
    for word in words:
        name, equals, value = word.partition("=")
        name = name.replace("-", "_")
        if not equals or not value:
            raise UsageError(f"--{what} takes NAME=VALUE, not {word!r}")
        if name in found:
            raise UsageError(f"--{what} names {name} twice")
        found[name] = value
    return found


def import_pieces(arguments: dict[str, Any]) -> dict[str, Any]:
    """The pieces typed as MODULE:NAME. Names that only a file gives are never imported."""
    return {name: _import(name, arguments[name]) for name in PIECES if is_piece(arguments.get(name))}


def _import(setting: str, path: str) -> Any:
    module, name = path.split(":")
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        return operator.attrgetter(name)(importlib.import_module(module))
    except (ImportError, AttributeError, TypeError) as error:
        raise UsageError(f"{setting} {path} cannot be imported: {error}") from None
