"""What a saved result says of where it came from. Run as a script, it prints that as JSON."""

import contextlib
import json
import platform
import re
import subprocess
from pathlib import Path

import jaxdqn
from jaxdqn.backend import machine


def origin() -> dict[str, str]:
    """To be taken before the work starts, since a commit may be made while it runs."""
    return {"commit": commit(), "processor": processor()}


def commit() -> str:
    """Of the jaxdqn that is imported, marked if the package has changed since; empty outside a checkout."""

    def git(*words: str) -> str:
        return subprocess.run(["git", *words], cwd=Path(jaxdqn.__file__).parent, capture_output=True, text=True).stdout

    return git("rev-parse", "--short", "HEAD").strip() + ("-dirty" if git("status", "--porcelain", ".") else "")


def processor() -> str:
    """Virtual machines give one name to several generations, so the vector instructions are named too."""
    name = platform.machine()
    with contextlib.suppress(OSError, TypeError):  # Only Linux on x86 tells.
        info = Path("/proc/cpuinfo").read_text()
        name = re.search(r"model name\s*: (.*)", info)[1] + (" with AVX-512" if "avx512f" in info else "")
    return f"{machine.usable_cpus()} cores of {name}"


if __name__ == "__main__":
    print(json.dumps(origin()))
