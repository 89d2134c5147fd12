"""Where the native executor keeps its weights."""

from pathlib import Path

import pytest

from specrouter.backends.native import _core
from specrouter.backends.native.executor import open_cpu
from specrouter.models import machine
from tests import ggufs


def mappings(kind="maps"):
    if not (path := Path("/proc/self") / kind).exists():
        pytest.skip(f"needs {path}")
    return path.read_text().splitlines()


def test_thousands_of_matrices_share_a_few_mappings_and_outlive_their_arena():
    cpu, arena, rows = open_cpu(1)[0], _core.Arena([]), ggufs.random_rows("Q4_K", 32, 256)
    before = len(mappings())
    matrices = [_core.Matrix(cpu, [rows], "Q4_K", [], arena=arena) for _ in range(3000)]
    assert len(mappings()) - before < 100
    del arena
    alone = _core.Matrix(cpu, [rows], "Q4_K", []).row(31)
    assert all(matrix.row(31) == alone for matrix in matrices)


def test_weights_are_interleaved_over_the_nodes_that_are_given():
    def interleaved():
        return sum(" interleave:" in line for line in mappings("numa_maps"))

    if any(" default" not in line for line in mappings("numa_maps")):
        pytest.skip("this process has a NUMA policy of its own")
    rows, arena = ggufs.random_rows("Q4_K", 32, 256), _core.Arena(machine.numa_nodes())
    matrix = _core.Matrix(open_cpu(1)[0], [rows], "Q4_K", [], arena=arena)
    assert interleaved() == 1
    del matrix, arena
    assert interleaved() == 0
