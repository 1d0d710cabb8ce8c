"""Config files: TOML with a key for each setting, plus `preset`, `seeds`, `seed`, `format` and a table `sweep`."""

import dataclasses
import tomllib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import tomli_w

from jaxdqn.config import FIELDS, Config
from jaxdqn.errors import UsageError, unknown
from jaxdqn.values import read_count

FORMAT = 1
MAX_BYTES = 1_000_000
_OTHER_KEYS = ("preset", "seeds", "seed", "sweep", "format")


@dataclasses.dataclass(frozen=True)
class ConfigFile:
    """What a file gives; None or empty where it is silent."""

    settings: dict[str, Any] = dataclasses.field(default_factory=dict)
    sweep: dict[str, Any] = dataclasses.field(default_factory=dict)
    preset: str | None = None
    seeds: Any = None
    seed: Any = None


def read_config_file(path: str | Path) -> ConfigFile:
    path = Path(path)
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
        if len(content) > MAX_BYTES:
            raise UsageError(f"it is larger than the limit of {MAX_BYTES:,} bytes")
        return _from_table(tomllib.loads(content.decode("utf-8-sig")))
    except UnicodeDecodeError:
        raise UsageError(f"config file {path} is not UTF-8; save it as UTF-8, as TOML requires") from None
    except (OSError, ValueError, RecursionError) as error:
        raise UsageError(f"config file {path}: {getattr(error, 'strerror', None) or error}") from None


def _from_table(table: dict[str, Any]) -> ConfigFile:
    if read_count("format", table.get("format", FORMAT), low=1) > FORMAT:
        raise UsageError(f"its format {table['format']} is newer than this jaxdqn's {FORMAT}; upgrade jaxdqn")
    for key in table:
        if key not in FIELDS and key not in _OTHER_KEYS:
            raise unknown("key", key, [*FIELDS, *_OTHER_KEYS])
    if not isinstance(table.get("sweep", {}), dict):
        raise UsageError("sweep must be a table of lists, such as gamma = [0.9, 0.99] under [sweep]")
    if not isinstance(table.get("preset", ""), str):
        raise UsageError(f"preset must be a name, not {table['preset']!r}")
    settings = {key: value for key, value in table.items() if key in FIELDS}
    return ConfigFile(settings, table.get("sweep", {}), table.get("preset"), table.get("seeds"), table.get("seed"))


def config_text(config: Config, *, seeds: int, seed: int, sweep: Mapping[str, Sequence[Any]]) -> str:
    """A file that repeats an experiment. It has every setting, so it does not depend on today's presets."""

    def spelt(value: Any) -> Any:
        return "none" if value is None else value  # TOML has no null.

    table = {"format": FORMAT, "seeds": seeds, "seed": seed} | {name: spelt(getattr(config, name)) for name in FIELDS}
    return tomli_w.dumps(table | {"sweep": {name: list(map(spelt, values)) for name, values in sweep.items()}})
