import os

# The kernel interpreter blocks one of XLA's CPU threads for each warpgroup, and deadlocks on a
# machine with fewer. Several test processes may share one GPU.
os.environ.setdefault("PJRT_NPROC", "8")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import hypothesis
import jax
import pytest
from support import ON_HOPPER

hypothesis.settings.register_profile(
    "quick", max_examples=25, deadline=None, derandomize=True, database=None
)
hypothesis.settings.load_profile("quick")


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and not ON_HOPPER:
            item.add_marker(pytest.mark.skip(reason="needs a Hopper GPU"))


@pytest.fixture(params=["xla", pytest.param("pallas", marks=pytest.mark.gpu)])
def backend(request):
    return request.param


@pytest.fixture
def dtype(backend):
    """The most exact type that the back end takes."""
    return "float32" if backend == "xla" else "float16"


@pytest.fixture
def compilations():
    """A list that gains an entry for each XLA compilation."""
    seen = []

    def listen(event, *_, **__):
        if "backend_compile" in event:
            seen.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield seen
    jax.monitoring.unregister_event_duration_listener(listen)
