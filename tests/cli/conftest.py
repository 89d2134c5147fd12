import io
import logging
import sys

import pytest

from specrouter.cli.app import main


@pytest.fixture
def run(monkeypatch, capsys):
    def run(*arguments, stdin=b""):
        monkeypatch.setattr(sys, "argv", ["specrouter", *map(str, arguments)])
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin)))
        monkeypatch.setattr(logging.getLogger("specrouter"), "handlers", [])
        with pytest.raises(SystemExit) as exit:
            main()
        return exit.value.code, capsys.readouterr()

    yield run
    logging.getLogger("specrouter").setLevel(logging.INFO)
