import gc
import os

os.environ["JAX_PLATFORMS"] = os.environ.get("JAXDIST_TEST_PLATFORM", "cpu")
os.environ["TPU_SKIP_MDS_QUERY"] = "1"
# The tests spend their time compiling. This cuts the work after XLA's own passes, which all run.
os.environ["XLA_FLAGS"] = (
    "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true "
    "--xla_cpu_parallel_codegen_split_count=1 "
    "--xla_backend_extra_options=xla_cpu_disable_new_fusion_emitters=true"  # newer JAX ignores it
)

import jax
import pytest
from hypothesis import HealthCheck, settings

gc.set_threshold(50_000)  # tracing makes many objects, and few cycles
jax.config.update("jax_num_cpu_devices", 8)
jax.config.update("jax_numpy_rank_promotion", "raise")

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    max_examples=12,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture
def helpers_on_the_path(monkeypatch, pytestconfig):
    """For the processes that a test starts."""
    for folder in ("benchmarks", "tests"):
        monkeypatch.setenv("PYTHONPATH", str(pytestconfig.rootpath / folder), prepend=os.pathsep)
