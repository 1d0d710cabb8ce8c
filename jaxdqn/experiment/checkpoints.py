"""A wave's whole state, saved with Orbax. A checkpoint gets its name only once complete."""

import contextlib
import errno
import logging
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax

from jaxdqn.errors import UsageError
from jaxdqn.experiment import devices
from jaxdqn.experiment.devices import Spread
from jaxdqn.experiment.folder import damaged


def latest_tick(directory: Path) -> int | None:
    names = [re.fullmatch(r"tick-(\d+)", entry.name) for entry in directory.glob("*")]
    return max((int(name[1]) for name in names if name), default=None)


def _is_key(leaf: Any) -> bool:
    return jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _name(path: Any) -> str:
    return re.sub(
        r"[^\w-]", lambda match: f"%{ord(match[0]):x}", jax.tree_util.keystr(path, simple=True, separator="-")
    )


def _named_arrays(states: Any) -> dict[str, Any]:
    """The leaves by path, with keys as their bits. Orbax refuses empty arrays."""
    leaves = jax.tree.leaves_with_path(states)
    return {_name(path): jax.random.key_data(leaf) if _is_key(leaf) else leaf for path, leaf in leaves if leaf.size}


@contextlib.contextmanager
def _checkpointer() -> Iterator[Any]:
    import orbax.checkpoint as ocp  # Takes half a second, which the first training step need not wait for.

    logger = logging.getLogger("absl")
    level = logger.level
    logger.setLevel(logging.CRITICAL)  # Orbax would log each failure with a traceback, then raise it.
    try:
        with ocp.Checkpointer(ocp.PyTreeCheckpointHandler()) as checkpointer:
            yield ocp, checkpointer
    finally:
        logger.setLevel(level)


def save(directory: Path, tick: int, states: Any) -> None:
    """Saves `states`, then deletes older and unfinished checkpoints."""
    directory = directory.absolute()
    _remove_all_but_latest(directory)
    if latest_tick(directory) == tick:
        return
    try:
        with _checkpointer() as (_, checkpointer):
            checkpointer.save(directory / f"tick-{tick}", _named_arrays(states))
    except ValueError as error:  # How TensorStore reports a failed write.
        cause = re.search(r"No space left on device|File too large|Disk quota exceeded", str(error))
        raise OSError(errno.EIO, cause[0] if cause else str(error)[:300], str(directory)) from error
    _remove_all_but_latest(directory)


def _remove_all_but_latest(directory: Path) -> None:
    latest = f"tick-{latest_tick(directory)}"
    for entry in directory.glob("tick-*") if devices.is_leader() else ():
        if entry.name != latest:
            shutil.rmtree(entry)
    devices.wait_for_all_hosts()


def restore(directory: Path, tick: int, shapes: Any, spread: Spread) -> Any:
    """The states saved at `tick`, laid out by `spread` whatever devices saved them. `shapes` is one run's state."""
    path, wanted = directory.absolute() / f"tick-{tick}", jax.eval_shape(_named_arrays, shapes)
    try:
        with _checkpointer() as (ocp, checkpointer):
            saved = checkpointer.metadata(path).item_metadata.tree
            _require_same_shapes(path, saved, wanted)
            layouts = {
                # Not strict: the padding after the real runs grows or shrinks with the layout.
                name: ocp.ArrayRestoreArgs(
                    sharding=spread.sharding, global_shape=(spread.padded, *leaf.shape), strict=False
                )
                for name, leaf in wanted.items()
            }
            arrays = checkpointer.restore(path, args=ocp.args.PyTreeRestore(restore_args=layouts))
    except UsageError:
        raise
    except Exception as error:  # Orbax and TensorStore raise many kinds, plain Exception among them.
        raise damaged(path, str(error)[:300]) from error

    def rebuild(path: Any, leaf: Any) -> Any:
        if not leaf.size:
            return jax.numpy.zeros((spread.padded, *leaf.shape), leaf.dtype, device=spread.sharding)
        array = arrays.pop(_name(path))
        if saved[_name(path)].shape[0] < spread.padded:
            array = spread.repeat_last(array)  # Orbax pads with zeros, a state that an environment may never leave.
        return jax.random.wrap_key_data(array) if _is_key(leaf) else array

    return jax.tree.map_with_path(rebuild, shapes)


def _require_same_shapes(path: Path, saved: dict[str, Any], wanted: dict[str, Any]) -> None:
    for name in sorted(saved.keys() | wanted.keys()):
        found = (saved[name].shape[1:], saved[name].dtype) if name in saved else None
        if found != ((wanted[name].shape, wanted[name].dtype) if name in wanted else None):
            raise UsageError(f"{path} does not fit this agent at {name}; pass the pieces that it was trained with")
