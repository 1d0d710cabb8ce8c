"""Reads a setting's value, typed on a command line, in a file or in Python, as its declared type."""

import dataclasses
import math
import numbers
import re
import types
import typing
from collections.abc import Collection, Mapping
from typing import Any, Literal

from jaxdqn.errors import UsageError, unknown
from jaxdqn.settings.names import is_piece

_EXPONENTS = {"k": "e3", "m": "e6", "b": "e9", "g": "e9"}


def setting(default: Any, doc: str, **rules: Any) -> Any:
    """A dataclass field with its documentation and rules.

    Rules: `low`, `above` and `high` bound a number; `choices` lists the names of a setting that also takes a user's
    piece; `only` names the environments it applies to, joined by `or`; `traced` marks a number that sweeps vmap over.
    """
    metadata = {"doc": doc, **rules}
    if isinstance(default, dict):
        return dataclasses.field(default_factory=dict, hash=False, metadata=metadata)
    return dataclasses.field(default=default, metadata=metadata)


def clean_name(name: Any) -> str:
    """A setting's name however it was typed: `batch-size`, `Batch Size` and `BATCH_SIZE` are `batch_size`."""
    return re.sub(r"[\s-]+", "_", str(name).strip()).lower()


def clean_keys(table: Mapping[Any, Any], keep: Collection[str] = ()) -> dict[str, Any]:
    """`table` with clean names for keys. Those in `keep`, the user's own names, hold on to their case."""
    cleaned: dict[str, Any] = {}
    for key, value in table.items():
        name = key if key in keep else clean_name(key)
        if name in cleaned:
            raise UsageError(f"{name} is given twice, the second time as {key!r}")
        cleaned[name] = value
    return cleaned


def read_number(name: str, value: Any, **bounds: Any) -> float:
    """A finite number within `bounds`, from a number or its text."""
    try:
        if isinstance(value, bool):
            raise TypeError
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        raise UsageError(f"{name} must be a number, such as 0.5, 1000 or 1e6, not {value!r}") from None
    if not math.isfinite(number):
        raise UsageError(f"{name} must be finite, not {value}")
    if number < bounds.get("low", -math.inf):
        raise UsageError(f"{name} must be at least {bounds['low']:,}, not {value}")
    if number <= bounds.get("above", -math.inf):
        raise UsageError(f"{name} must be above {bounds['above']:,}, not {value}")
    if number > bounds.get("high", math.inf):
        raise UsageError(f"{name} must be at most {bounds['high']:,}, not {value}")
    return number


def read_count(name: str, value: Any, **bounds: Any) -> int:
    """A whole number within `bounds`; `1e6`, `100k` and `2.5M` count as such."""
    if isinstance(value, str) and re.fullmatch(r"\d{1,3}[.,]\d{3}", value.strip()):
        raise UsageError(
            f"{name} {value!r} is ambiguous: the mark may set off thousands or decimals; write the count without it"
        )
    if isinstance(value, str) and (short := re.fullmatch(r"([\d.]+) ?([kmbg])", value.strip().lower())):
        value = short[1] + _EXPONENTS[short[2]]
    number = read_number(name, value, **bounds)
    if not number.is_integer():
        raise UsageError(f"{name} must be a whole number, not {value}")
    return int(number)


def read_setting(field: dataclasses.Field, value: Any) -> Any:
    """`value` as the type that `field` declares, checked against the field's rules."""
    name, rules = field.name, field.metadata
    kind: Any = field.type
    if isinstance(kind, types.UnionType):
        if value is None or (isinstance(value, str) and value.lower() == "none"):
            return None
        kind = typing.get_args(kind)[0]
    if kind is bool:
        if str(value).lower() not in ("true", "false"):
            raise UsageError(f"{name} must be true or false, not {value!r}")
        return str(value).lower() == "true"
    if kind is int:
        return read_count(name, value, **rules)
    if kind is float:
        return read_number(name, value, **rules)
    if typing.get_origin(kind) is tuple:
        return _read_widths(name, value, rules)
    if typing.get_origin(kind) is Mapping:
        return _read_named_numbers(name, value)
    if not isinstance(value, str):
        raise UsageError(f"{name} must be a name, not {value!r}; pass your own piece to train, DQN or load")
    choices = typing.get_args(kind) if typing.get_origin(kind) is Literal else rules.get("choices")
    if choices is None or ("choices" in rules and is_piece(value)):
        return value
    if clean_name(value) not in choices:
        raise unknown(name, value, choices)
    return clean_name(value)


def _read_widths(name: str, value: Any, rules: Mapping[str, Any]) -> tuple[int, ...]:
    if isinstance(value, str):
        value = value.replace("x", " ").split()
    widths = value if hasattr(value, "__iter__") and not isinstance(value, numbers.Number) else [value]
    return tuple(read_count(name, width, **rules) for width in widths)


def _read_named_numbers(name: str, value: Any) -> dict[str, float]:
    if not isinstance(value, Mapping) or not all(isinstance(key, str) and key.isidentifier() for key in value):
        raise UsageError(f"{name} must map names of letters, digits and underscores to numbers, not {value!r}")
    return {key: read_number(f"{name}.{key}", number) for key, number in value.items()}
