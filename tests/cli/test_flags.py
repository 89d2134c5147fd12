"""The help's layout, and the flags of other servers."""

import pytest
import typer

from specrouter.cli.app import app
from specrouter.errors import SetupError

COMMANDS = typer.main.get_command(app).commands


def params_of(command, line):
    return COMMANDS[command].make_context(command, line.split()).params


@pytest.mark.parametrize(
    ("command", "theirs", "ours"),
    [
        (
            "serve",
            "-m a.gguf -c 99 -t 3 -np 4",
            "--target a.gguf --max-model-len 99 --threads 3 --max-running 4",
        ),
        (
            "serve",
            "-hf o/r:Q4_K_M -md b.gguf --alias x",
            "--target o/r:Q4_K_M --draft b.gguf --served-model-name x",
        ),
        ("serve", "--model=o/r --max-num-seqs 2", "--target o/r --max-running 2"),
        ("serve", "a.gguf -c 0 -t -1", "a.gguf"),
        ("generate", "Hi -c 99", "Hi --max-model-len 99"),
        ("chat", "-m a.gguf --temp 0.5 -n 7", "--target a.gguf --temperature 0.5 --max-tokens 7"),
    ],
)
def test_a_flag_that_means_the_same_is_taken(command, theirs, ours):
    assert params_of(command, theirs) == params_of(command, ours)


@pytest.mark.parametrize("command", ["serve", "chat", "profile", "bench"])
def test_a_typed_model_comes_before_either_variable(command, monkeypatch):
    expected = [params_of(command, typed) for typed in ("a.gguf", "-m a.gguf")]
    monkeypatch.setenv("SPECROUTER_POOL", "smollm2")
    monkeypatch.setenv("SPECROUTER_TARGET", "b.gguf")
    for typed, alone in zip(("a.gguf", "-m a.gguf"), expected, strict=True):
        assert given(params_of(command, typed)) == given(alone)


def given(params):
    return {name: value for name, value in params.items() if value}


def test_a_value_or_a_prompt_that_looks_like_a_flag_stays_as_it_is():
    given = params_of("generate", "--system -m -- -ngl")
    assert (given["system"], given["prompt"], given["target"]) == ("-m", "-ngl", None)


def test_every_other_flag_gets_its_advice_at_once():
    with pytest.raises(
        SetupError, match=r"-ngl, leave it out.*-ctk, use --kv-dtype int8.*--temp, send"
    ):
        params_of("serve", "-m a.gguf -ngl 99 -ctk q8_0 --temp 0.7")


@pytest.mark.parametrize("name", COMMANDS)
def test_the_help_has_every_flag_whole(name, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    command = COMMANDS[name]
    text = command.get_help(typer.Context(command, info_name=name))
    flags = {flag for param in command.params for flag in param.opts if flag.startswith("-")}
    assert flags <= set(text.split())
    if name == "serve":
        assert text.index("Common options") < text.index("--port") < text.index("Several models")
        assert text.index("Memory and caches") < text.index("--kv-memory") < text.index("Logs")
