"""The manual's examples run, and its links lead somewhere."""

import json
import re
import shlex
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest
import typer

from specrouter import SpecRouter
from specrouter.cli.app import app
from specrouter.engine.policy import parse_speculation
from specrouter.models.pool_file import choose_pool, read_pool
from specrouter.server.app import create_app
from tests.live import program, serve_app

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(language, pages=PAGES):
    found = [
        b for page in pages for b in re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.S)
    ]
    assert found
    return found


def commands(start):
    lines = [line for block in blocks("sh") for line in block.replace("\\\n", " ").split("\n")]
    found = [shlex.split(line, comments=True) for line in lines if line.startswith(start)]
    assert found
    return found


@pytest.fixture(scope="module")
def address(folder):
    with (
        SpecRouter(folder / "tiny.toml") as router,
        serve_app(create_app(router, ["smollm2"])) as http,
    ):
        yield http.base_url.netloc.decode()


@pytest.mark.parametrize("code", blocks("python"), ids=lambda code: code.split()[1])
def test_python(code, address, capsys):
    exec(code.replace("127.0.0.1:8000", address), {})
    assert capsys.readouterr().out


def test_curl(address):
    for _, *words in commands("curl "):
        words = [word.replace("localhost:8000", address) for word in words]
        subprocess.run([program("curl"), "--fail", "--noproxy", "*", *words], check=True)


@pytest.mark.parametrize("words", commands("specrouter "), ids=" ".join)
def test_a_commands_options_exist(words):
    typer.main.get_command(app).commands[words[1]].make_context(words[1], words[2:])


def test_pool_files_and_speculation_fields(tmp_path):
    pages = [page for page in PAGES if page.name != "agents.md"]  # Its files are the clients'.
    for text in blocks("toml", pages):
        (tmp_path / "pool.toml").write_text(text)
        assert read_pool(tmp_path / "pool.toml").drafters
    spec = choose_pool(None, None, ())
    named = SimpleNamespace(
        target=spec.target.name, models=[m.name for m in (*spec.drafters, spec.target)], heads={}
    )
    for line in "".join(blocks("json", pages)).splitlines():
        field = json.loads(line)["speculation"]
        assert parse_speculation(field, named).spelt() == field


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [heading.lower().replace(" ", "-") for heading in headings]
