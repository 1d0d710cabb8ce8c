"""What a saved result says of where it came from."""

import contextlib
import platform
import re
import subprocess
from pathlib import Path

import jaxdqn
from jaxdqn.backend import machine


def commit() -> str:
    """Of the jaxdqn that is imported; empty outside a checkout."""
    git = ["git", "-C", Path(jaxdqn.__file__).parent, "describe", "--always", "--dirty"]
    return subprocess.run(git, capture_output=True, text=True).stdout.strip()


def processor() -> str:
    """Virtual machines give one name to several generations, so the vector instructions are named too."""
    name = platform.machine()
    with contextlib.suppress(OSError, TypeError):  # Only Linux on x86 tells.
        info = Path("/proc/cpuinfo").read_text()
        name = re.search(r"model name\s*: (.*)", info)[1] + (" with AVX-512" if "avx512f" in info else "")
    return f"{machine.usable_cpus()} cores of {name}"
