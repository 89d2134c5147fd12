"""How the tests import one another."""

import re
from pathlib import Path


def test_nothing_imports_a_test_module():
    """What tests share belongs in a plain module, such as `tiny.py`."""
    root = Path(__file__).parent.parent
    imports = re.compile(r"^\s*(from|import) tests\b.*\b(test_\w+|conftest)\b", re.M)
    files = [*root.glob("tests/**/*.py"), *root.glob("benchmarks/*.py")]
    assert [str(path) for path in files if imports.search(path.read_text("utf-8"))] == []
