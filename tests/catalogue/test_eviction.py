import pytest

from specrouter.catalogue.eviction import Resident, next_to_go

OLD, NEW = Resident("old", True, 0, 1), Resident("new", True, 0, 2)
BUSY, EMBEDDER = Resident("busy", True, 3, 0), Resident("embedder", False, 0, 0.5)


@pytest.mark.parametrize(
    ("residents", "most", "short", "going"),
    [
        ([OLD, NEW, EMBEDDER], None, False, None),
        ([OLD, NEW, EMBEDDER], 2, False, None),
        ([NEW, OLD, EMBEDDER, BUSY], 2, False, OLD),
        ([NEW, OLD, EMBEDDER], 1, True, OLD),
        ([NEW, OLD, EMBEDDER, BUSY], None, True, EMBEDDER),
        ([BUSY, NEW], 0, False, NEW),
        ([BUSY, EMBEDDER], 0, False, BUSY),
        ([], 0, True, None),
    ],
)
def test_the_longest_idle_model_that_would_help_goes(residents, most, short, going):
    assert next_to_go(residents, most, short) == going
