"""A wave's whole state, saved with Orbax. A checkpoint gets its name only once complete."""

import contextlib
import errno
import logging
import re
import shutil
import tempfile
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxdqn.backend.control import is_key
from jaxdqn.errors import UsageError
from jaxdqn.experiment import devices, format_1
from jaxdqn.experiment.devices import Spread
from jaxdqn.experiment.files import damaged

# Paths that Orbax takes as they are. It globs others, turns their backslashes into slashes, or sees a bucket in them.
_PLAIN_PATH = re.compile(r"(?!/(gs|s3|az|hf)/)[\w/.:= -]+")


def _by_tick(directory: Path) -> dict[int, Path]:
    """The complete checkpoints."""
    names = [re.fullmatch(r"tick-(\d+)", entry.name) for entry in directory.glob("*")]
    return {int(name[1]): directory / name[0] for name in names if name}


def latest_tick(directory: Path) -> int | None:
    return max(_by_tick(directory), default=None)


def move_later(directory: Path, tick: int, target: Path) -> None:
    """Moves the checkpoints from after `tick` into the directory `target`."""
    for later, path in _by_tick(directory).items():
        if later > tick:
            target.mkdir(parents=True, exist_ok=True)
            path.rename(target / path.name)


def _name(path: Any) -> str:
    return re.sub(
        r"[^\w-]", lambda match: f"%{ord(match[0]):x}", jax.tree_util.keystr(path, simple=True, separator="-")
    )


def _named_arrays(states: Any) -> dict[str, Any]:
    """The leaves by path, with keys as their bits. Orbax refuses empty arrays."""
    leaves = jax.tree.leaves_with_path(states)
    return {_name(path): jax.random.key_data(leaf) if is_key(leaf) else leaf for path, leaf in leaves if leaf.size}


@contextlib.contextmanager
def _plain_path_to(directory: Path) -> Iterator[Path]:
    """A name for `directory` that Orbax cannot misread: its own, or else a link that lasts as long as the block."""
    if _PLAIN_PATH.fullmatch(directory.resolve().as_posix()):
        yield directory.resolve()
        return
    with tempfile.TemporaryDirectory(dir="/tmp") as scratch:  # A scheduler's TMPDIR may hold brackets too.
        link = Path(scratch, "checkpoints")
        link.symlink_to(directory.resolve())
        yield link


@contextlib.contextmanager
def _checkpointer() -> Iterator[Any]:
    import orbax.checkpoint as ocp  # Takes half a second, which the first training step need not wait for.

    logger = logging.getLogger("absl")
    level = logger.level
    logger.setLevel(logging.CRITICAL)  # Orbax would log each failure with a traceback, then raise it.
    try:
        # On a GPU, Orbax would move the whole state through pinned host memory, of which XLA allows 64 GiB.
        # It would also refuse an array that is larger than its limit on the bytes in flight, 96 GB.
        limits = {"save_concurrent_gb": 10**6, "restore_concurrent_gb": 10**6}
        with ocp.Checkpointer(ocp.PyTreeCheckpointHandler(enable_pinned_host_transfer=False, **limits)) as checkpointer:
            yield ocp, checkpointer
    finally:
        logger.setLevel(level)


def save(directory: Path, tick: int, states: Any, *, also_keep: int = 0) -> None:
    """Saves `states` and sees that they open. Then deletes all other checkpoints but that of the tick `also_keep`."""
    prune(directory, also_keep)
    devices.wait_for_all_hosts()
    if latest_tick(directory) == tick:
        return
    directory.mkdir(parents=True, exist_ok=True)
    arrays, name = _named_arrays(states), f"tick-{tick}"
    try:
        with _plain_path_to(directory) as plain, _checkpointer() as (_, checkpointer):
            checkpointer.save(plain / name, arrays)
            saved = checkpointer.metadata(plain / name).item_metadata  # None if Orbax cannot read it.
            if saved is None or saved.tree.keys() != arrays.keys():
                raise ValueError("the checkpoint that was written does not open")
    except (ValueError, OSError) as error:  # TensorStore reports a failed write as a ValueError.
        for entry in [*directory.glob(name), *directory.glob(f"{name}.*")]:
            shutil.rmtree(entry, ignore_errors=True)  # The manifest needs the room.
        cause = re.search(r"No space left on device|File too large|Disk quota exceeded", str(error))
        raise OSError(errno.EIO, cause[0] if cause else str(error)[:300], str(directory)) from error
    devices.wait_for_all_hosts()
    prune(directory, also_keep)


def prune(directory: Path, also_keep: int = 0) -> None:
    """Deletes unfinished checkpoints, and all but the latest and that of the tick `also_keep`."""
    kept = (f"tick-{latest_tick(directory)}", f"tick-{also_keep}")
    for entry in list(directory.glob("tick-*")) if devices.is_leader() else ():
        if entry.name not in kept:
            shutil.rmtree(entry)


def restore(directory: Path, tick: int, shapes: Any, spread: Spread, optional: Collection[str] = ()) -> Any:
    """The states saved at `tick`, laid out by `spread` whatever devices saved them. `shapes` is one run's state.

    Those of its fields named in `optional` are None if what was saved does not fit them.
    """
    path = directory / f"tick-{tick}"
    try:
        with _plain_path_to(directory) as plain, _checkpointer() as (ocp, checkpointer):
            saved = checkpointer.metadata(plain / path.name).item_metadata.tree
            for name in _misfits(format_1.join_rings(saved, _joined_shape), jax.eval_shape(_named_arrays, shapes)):
                if (field := name.split("-")[0]) not in optional:
                    raise UsageError(
                        f"{path} does not fit this agent at {name}; pass the pieces that it was trained with"
                    )
                shapes = shapes._replace(**{field: None})
            layouts = {
                # Not strict: the padding after the real runs grows or shrinks with the layout.
                name: ocp.ArrayRestoreArgs(
                    sharding=spread.sharding, global_shape=(spread.padded, *leaf.shape[1:]), strict=False
                )
                for name, leaf in saved.items()
            }
            arrays = checkpointer.restore(plain / path.name, args=ocp.args.PyTreeRestore(restore_args=layouts))
    except UsageError:
        raise
    except Exception as error:  # Orbax and TensorStore raise many kinds, plain Exception among them.
        raise damaged(path, str(error)[:300]) from error

    def join(rings: list[jax.Array]) -> jax.Array:
        """On the host, since the device may have no room for a second replay."""
        copies = [spread.get_local(ring) for ring in rings]
        for ring in rings:
            ring.delete()
        return spread.put(np.stack(copies, 2, dtype=rings[1].dtype, casting="unsafe"))

    arrays, saved_runs = format_1.join_rings(arrays, join), next(iter(saved.values())).shape[0]

    def rebuild(path: Any, leaf: Any) -> Any:
        if not leaf.size:
            return jax.numpy.zeros((spread.padded, *leaf.shape), leaf.dtype, device=spread.sharding)
        array = arrays.pop(_name(path))
        if saved_runs < spread.padded:
            array = spread.repeat_last(array)  # Orbax pads with zeros, a state that an environment may never leave.
        return jax.random.wrap_key_data(array) if is_key(leaf) else array

    return jax.tree.map_with_path(rebuild, shapes)


def _joined_shape(rings: list[Any]) -> jax.ShapeDtypeStruct:
    runs, rows, *rest = rings[1].shape
    return jax.ShapeDtypeStruct((runs, rows, len(rings), *rest), rings[1].dtype)


def _misfits(saved: dict[str, Any], wanted: dict[str, Any]) -> list[str]:
    found = {(name, tuple(leaf.shape[1:]), np.dtype(leaf.dtype)) for name, leaf in saved.items()}
    return sorted(name for name, *_ in found ^ {(name, leaf.shape, leaf.dtype) for name, leaf in wanted.items()})
