import os
import tempfile

import jax
import pytest
from hypothesis import HealthCheck, settings

jax.config.update("jax_enable_x64", True)
jax.config.update("jax_numpy_rank_promotion", "raise")

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=20,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_configure(config):
    """Compiling takes most of the time, so the workers of one run share what they compile."""
    # This emitter, which later versions lack, compiles a quarter faster. `make test-all` keeps
    # the default one.
    if config.option.markexpr == "not slow" and jax.__version__.startswith("0.10."):
        flags = os.environ.get("XLA_FLAGS", "")
        os.environ["XLA_FLAGS"] = f"{flags} --xla_cpu_use_fusion_emitters=false"
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        cache = tempfile.TemporaryDirectory()
        config.add_cleanup(cache.cleanup)
        os.environ["JAX_COMPILATION_CACHE_DIR"] = cache.name
    jax.config.update("jax_compilation_cache_dir", os.environ["JAX_COMPILATION_CACHE_DIR"])


@pytest.fixture
def float32():
    """JAX's default precision."""
    with jax.enable_x64(False):
        yield


@pytest.fixture(autouse=True, scope="module")
def _release_compiled_code():
    """A process that keeps every executable runs into the system's limit on memory mappings."""
    yield
    jax.clear_caches()
