"""The CPUs and memory that this process may use."""

import math
import os
from pathlib import Path

import psutil


def _container_limit(name: str) -> list[int]:
    """The numbers in a cgroup v2 limit file; empty if there is no such limit."""
    path = Path("/sys/fs/cgroup", name)
    words = path.read_text().split() if path.exists() else []
    return [] if "max" in words else [int(word) for word in words]


def usable_cpus() -> int:
    """CPUs allowed by the process's affinity and its container's quota."""
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quota = _container_limit("cpu.max")
    return min(cpus, math.ceil(quota[0] / quota[1])) if quota else cpus


def free_memory() -> int:
    """Bytes of main memory still available."""
    used = psutil.Process().memory_info().rss
    return min([psutil.virtual_memory().available, *(limit - used for limit in _container_limit("memory.max"))])
