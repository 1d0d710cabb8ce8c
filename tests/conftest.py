import gc
import os
import signal
import tempfile

# Set before JAX starts. Subprocesses inherit them, and the cache spares repeated compilations.
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "2")
os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
os.environ.setdefault("JAX_TRACEBACK_IN_LOCATIONS_LIMIT", "0")
# Most of the suite's time is compiling, and these flags cut that to a quarter.
os.environ.setdefault(
    "XLA_FLAGS",
    "--xla_backend_optimization_level=0 --xla_cpu_parallel_codegen_split_count=1 "
    "--xla_cpu_opt_preset=CPU_OPT_PRESET_FAST_COMPILE --xla_backend_extra_options=xla_cpu_disable_new_fusion_emitters",
)
if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
    _cache = tempfile.TemporaryDirectory(prefix="jaxdqn-tests-")
    os.environ["JAX_COMPILATION_CACHE_DIR"] = _cache.name

import hypothesis
import jax
import pytest

gc.set_threshold(200_000, 50, 100)  # Tracing makes millions of small objects.

hypothesis.settings.register_profile("quick", derandomize=True, deadline=None, max_examples=25, database=None)
hypothesis.settings.load_profile("quick")

# A suite started in the background or under nohup ignores these, and its subprocesses would too.
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGHUP, signal.SIG_DFL)


@pytest.fixture(autouse=True)
def undrawn_curves(request, monkeypatch):
    """Drawing curves.png takes longer than a tiny experiment does, so only tests marked `draws` do it."""
    if not request.node.get_closest_marker("draws"):
        monkeypatch.setattr("jaxdqn.workflows.training.plot", lambda result, out: None)


@pytest.fixture
def strict():
    """No silent broadcasting between ranks."""
    with jax.numpy_rank_promotion("raise"):
        yield
