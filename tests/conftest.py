import os

import pytest
from hypothesis import HealthCheck, settings

from specrouter.models.pool import Pool
from specrouter.models.pool_file import read_pool
from tests import tiny

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

POOL = """
[target]
name = "big"
model = "big"

[[drafters]]
name = "far"
model = "far"
quantization = "int8"

[[drafters]]
name = "near"
model = "near"

[[drafters]]
name = "twin"
model = "big"

[[drafters]]
from_target = true
quantization = "int4"

[[drafters]]
from_target = true
layers = 2
"""


@pytest.fixture(scope="session", autouse=True)
def _own_settings(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        for name in [name for name in os.environ if name.startswith("SPECROUTER_")]:
            patch.delenv(name)
        yield


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    """Holds `big`, the drafters `near` and `far`, and `tiny.toml`, with every kind of model."""
    folder, big = tmp_path_factory.mktemp("models"), tiny.model()
    tiny.save(big, folder / "big")
    tiny.save(tiny.blurred(big, 0.03, 1), folder / "near")
    tiny.save(tiny.blurred(big, 0.08, 2), folder / "far")
    (folder / "tiny.toml").write_text(POOL)
    (folder / "classical.toml").write_text('rule = "classical"\n' + POOL)
    return folder


@pytest.fixture(scope="session")
def pool(folder):
    return Pool(read_pool(folder / "tiny.toml"))


@pytest.fixture(scope="session")
def classical_pool(folder):
    return Pool(read_pool(folder / "classical.toml"))
