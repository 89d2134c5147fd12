import os

import pytest
from hypothesis import HealthCheck, settings

from specrouter.backends.opening import open_pool
from specrouter.models.pool_file import read_pool
from tests import tiny
from tests.gpu import device  # noqa: F401 (before any test's imports load Triton)

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def _own_settings(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        for name in [name for name in os.environ if name.startswith("SPECROUTER_")]:
            patch.delenv(name)
        yield


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    return tiny.write_pools(tmp_path_factory.mktemp("models"))


@pytest.fixture(scope="session")
def pool(folder):
    return open_pool(read_pool(folder / "tiny.toml"), threads=tiny.THREADS)


@pytest.fixture(scope="session")
def classical_pool(folder):
    return open_pool(read_pool(folder / "classical.toml"), threads=tiny.THREADS)
