"""XLA's real GPU compiler on a machine without a card, and reading what it makes. It needs `jax[cuda13]`.

Import this before JAX starts. It relies on private parts of jax 0.11.
"""

import math
import os
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["XLA_FLAGS"] = "--xla_gpu_autotune_level=0"  # Tuning would run kernels.

import jax

H100_BYTES = 84_942_979_072
_H100 = f"""
platform_name: "CUDA"  device_description_str: "NVIDIA H100 80GB HBM3"  dnn_version_info {{ major: 9 minor: 10 }}
gpu_device_info {{
  cuda_compute_capability {{ major: 9 feature_extension: ACCELERATED_FEATURES }}
  device_memory_size: {H100_BYTES}  memory_bandwidth: 3352320000000  l2_cache_size: 52428800
  clock_rate_ghz: 1.98  core_count: 132  fpus_per_core: 128
  registers_per_core_limit: 65536  registers_per_block_limit: 65536
  shared_memory_per_core: 233472  shared_memory_per_block: 49152  shared_memory_per_block_optin: 232448
  threads_per_core_limit: 2048  threads_per_block_limit: 1024  threads_per_warp: 32
  block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
}}
"""


def pretend_h100() -> Any:
    """A device that can be compiled for. From here on, jaxdqn chooses the forms that it would on an H100."""
    from jax._src import xla_bridge
    from jax.experimental import topologies

    from jaxdqn.backend import machine

    jax.devices()  # Registers the CUDA plug-in, which finds no card but still compiles.
    canonical = xla_bridge.canonicalize_platform
    xla_bridge._alias_to_platforms.setdefault("cuda", ["cuda"])
    xla_bridge.canonicalize_platform = lambda name: name if name == "cuda" else canonical(name)
    device = topologies.get_topology_desc("h100", "cuda", target_config=_H100, topology="1x1x1").devices[0]
    jax.default_backend, machine.has_hopper_gpu = lambda: "gpu", lambda: True
    return device


class Cost(NamedTuple):
    kernels: float
    waits: float  # Times that the host must hear from the device before it can go on.


class Program:
    """An optimised program's text."""

    def __init__(self, text: str) -> None:
        pattern = re.compile(r"^(ENTRY )?(%\S+) \(.*?\{\n(.*?)^\}", re.DOTALL | re.MULTILINE)
        self._lines = {"entry" if entry else name: body.splitlines() for entry, name, body in pattern.findall(text)}

    def _loops(self, computation: str) -> Iterator[tuple[str, int | None]]:
        """The body of each of its own loops, and the length if XLA knows it."""
        for line in self._lines[computation]:
            if " while(" in line:
                length = re.search(r'known_trip_count":\{"n":"(\d+)', line)
                yield re.search(r"body=(%[\w.\-]+)", line)[1], length and int(length[1])

    def cost(self, computation: str = "entry") -> Cost:
        """Of one pass, in which loops of unknown length turn no time and branches do nothing."""
        lines = self._lines[computation]
        launches = [line for line in lines if re.search(r" (fusion|custom-call|copy|sort)\(", line)]
        kernels = sum("AllocateBuffer" not in line for line in launches)
        waits = sum(" conditional(" in line for line in lines)
        for body, length in self._loops(computation):
            inner = self.cost(body)
            kernels, waits = kernels + (length or 0) * inner.kernels, waits + (length or 0) * inner.waits + (not length)
        return Cost(kernels, waits)

    def steady_tick(self, ticks: int) -> Cost | None:
        """Of one turn of the costliest loop of `ticks` turns, with the waits around that loop shared out."""
        found = [self._tick_in(path) for path in self._paths_to("entry", ticks)]
        return max((Cost(kernels, waits / ticks) for kernels, waits in found), default=None)

    def _paths_to(self, computation: str, length: int) -> Iterator[list[str]]:
        for body, own in self._loops(computation):
            yield from [[body]] if own == length else ([body, *path] for path in self._paths_to(body, length))

    def _tick_in(self, path: list[str]) -> Cost:
        # Each loop on the way turns once, which costs one wait more than not turning.
        return Cost(self.cost(path[-1]).kernels, sum(self.cost(body).waits + 1 for body in path[:-1]))

    def copies(self, elements: int) -> int:
        """How many copies it makes of arrays with that many elements or more."""
        shapes = re.findall(r"= \w+\[([\d,]+)\]\S* copy\(", "\n".join(map("\n".join, self._lines.values())))
        return sum(math.prod(map(int, shape.split(","))) >= elements for shape in shapes)
