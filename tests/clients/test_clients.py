"""The real Codex, opencode and Claude Code, set up as docs/agents.md says, against a tiny model."""

import json
import re
import sys
from itertools import pairwise
from types import SimpleNamespace

import pytest
from transformers import AutoTokenizer

from tests import tiny
from tests.chat.published import template
from tests.clients.isolation import (
    HOME,
    NO_TELEMETRY_OR_UPDATES,
    ROOT,
    binary,
    isolated_server,
    new_home,
    run_beside,
)

pytestmark = pytest.mark.clients

PAGE = (ROOT / "docs/agents.md").read_text()
SECRET = "The heron stands in the reeds."
PICTURE = ROOT / "docs/images/dashboard.png"
QUIET_CODEX = (
    "-c analytics.enabled=false -c feedback.enabled=false -c check_for_update_on_startup=false"
)


def recipe(heading, language, index=0):
    section = PAGE.partition(f"\n## {heading}\n")[2].partition("\n## ")[0]
    return re.findall(rf"```{language}\n(.*?)```", section, re.S)[index]


def exports(heading):
    return "".join(re.findall(r"^export .*\n", recipe(heading, "sh"), re.M))


def calling(name, **arguments):
    listed = "".join(
        f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in arguments.items()
    )
    call = f"<tool_call>\n<function={name}>\n{listed}</function>\n</tool_call>"
    return f"I need {name}.\n</think>\n\n{call}"


def answering(words):
    return f"I know.\n</think>\n\n{words}"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """Its template is Qwen 3.5's, which has no place for a later system message, and keeps only the
    thinking since the user last spoke. A real vocabulary keeps the prompts short."""
    binary("codex")
    folder = tmp_path_factory.mktemp("server")
    words = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    words.chat_template = template("qwen3_5_think")
    words.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>"])
    sizes = {"vocab_size": len(words), "num_hidden_layers": 1, "max_position_embeddings": 32768}
    tiny.save(tiny.model(**sizes, eos_token_id=words.eos_token_id), folder / "model", words)
    options = re.search(r"specrouter serve MODEL (.*)", PAGE)[1].split()
    options += ["--served-model-name=gpt-*", "--served-model-name=claude-*", "--threads=1"]
    command = [sys.executable, "-m", "tests.clients.scripted_server", folder, *options]
    with isolated_server(command, folder / "log") as pid:
        yield SimpleNamespace(pid=pid, folder=folder)


@pytest.fixture
def home(tmp_path):
    home = new_home(tmp_path)
    (home / "project/note.txt").write_text(SECRET)
    (home / "project/picture.png").write_bytes(PICTURE.read_bytes())
    return home


def script_answers(server, answers):
    (server.folder / "answers.json").write_text(json.dumps(answers))
    (server.folder / "prompts.jsonl").write_text("")


def prompts_of(server):
    return list(map(json.loads, (server.folder / "prompts.jsonl").read_text().splitlines()))


def converse(server, home, first, second, calls):
    """Runs two turns, each a script. The model makes the calls in the first. Returns the prompt
    that follows their results."""
    answers = [*calls, answering("It is a bird."), answering("It is grey.")]
    script_answers(server, answers)
    logged = len((server.folder / "log").read_text())
    assert "It is a bird." in run_beside(server.pid, f"{first} 'What is in the note?'", home)
    assert "It is grey." in run_beside(server.pid, f"{second} 'And its colour?'", home)

    log = (server.folder / "log").read_text()[logged:]
    assert not re.search(r"refused.*/v1/", log), log
    prompts = prompts_of(server)
    print("cached:", [f"{prompt['cached']}/{prompt['tokens']}" for prompt in prompts])
    assert len(prompts) == len(answers)
    for earlier, later in pairwise(prompts):
        assert later["cached"] > 0.9 * earlier["tokens"]
    assert SECRET in prompts[-1]["text"] and "It is a bird." in prompts[-1]["text"]
    for call in calls:  # Each comes back as the model wrote it, with its thinking.
        assert call in prompts[-2]["text"]
    return prompts[-2]["text"]


def overflow(server, home, script, tool, argument, count):
    """The model makes that many calls, whose results, of 4,500 tokens each, outgrow the context."""
    calls = [calling(tool, **{argument: f"seq {n}000 {n}899"}) for n in range(1, count + 1)]
    # Claude Code takes its summary from these answers too, and wants it in tags.
    script_answers(server, [*calls, answering("Counted. <summary>Some numbers.</summary>")])
    assert "Counted." in run_beside(server.pid, f"{script} 'Count.'", home)
    sizes = [prompt["tokens"] for prompt in prompts_of(server)]
    assert len(sizes) > count and sizes[-1] < max(sizes) - 4500


def test_a_client_has_only_loopback_and_none_of_our_variables_or_files(server, home):
    assert re.findall(r"(\w+):", run_beside(server.pid, "cat /proc/net/dev", home)) == ["lo"]
    variables = set(re.findall(r"^(\w+)=", run_beside(server.pid, "env", home), re.M))
    assert variables - {"PWD", "SHLVL", "_"} == {"HOME", "PATH", *NO_TELEMETRY_OR_UPDATES}
    run_beside(server.pid, f"test ! -e '{ROOT}/README.md'; test ! -e '{server.folder}'", home)


def set_up_codex(home, options="", settings=""):
    (home / ".codex").mkdir()
    (home / ".codex/config.toml").write_text(settings + recipe("Codex", "toml"))
    codex = f"{exports('Codex')}codex {QUIET_CODEX} {options} exec --skip-git-repo-check"
    return codex, f"{codex} resume --last"


def test_codex(server, home):
    calls = [
        calling("exec_command", cmd="cat note.txt"),
        calling("goals__get_goal"),
        calling("view_image", path="picture.png"),
    ]
    prompt = converse(server, home, *set_up_codex(home), calls)
    assert '"goal":null' in prompt and "[image left out" in prompt


def test_codex_with_the_custom_tool_and_the_search_that_it_keeps_for_names_it_knows(server, home):
    patch = "*** Begin Patch\n*** Add File: new.txt\n+Patched.\n*** End Patch"
    calls = [
        calling("exec_command", cmd="cat note.txt"),
        calling("apply_patch", input=patch),
        calling("tool_search", query="get_goal"),
        calling("goals__get_goal"),
    ]
    scripts = set_up_codex(home, "--model gpt-5.5 --sandbox workspace-write")
    assert '"goal":null' in converse(server, home, *scripts, calls)
    assert (home / "project/new.txt").read_text() == "Patched.\n"


def test_codex_compacts_if_it_is_told_the_context(server, home):
    codex, _ = set_up_codex(home, settings=recipe("Codex", "toml", 1))
    overflow(server, home, codex, "exec_command", "cmd", 6)


def test_opencode(server, home):
    (home / "project/opencode.json").write_text(recipe("opencode", "json"))
    calls = [calling("bash", command="cat note.txt"), calling("read", filePath="picture.png")]
    converse(server, home, "opencode run", "opencode run --continue", calls)


def test_opencode_compacts_if_it_is_told_the_limits(server, home):
    settings = recipe("opencode", "json").replace("{}", recipe("opencode", "json", 1))
    (home / "project/opencode.json").write_text(settings)
    overflow(server, home, "opencode run", "bash", "command", 6)


@pytest.mark.parametrize("model", ["", "env -u ANTHROPIC_MODEL"], ids=["named", "its default"])
def test_claude_code(server, home, model):
    calls = [
        calling("Bash", command="cat note.txt"),
        calling("Read", file_path=f"{HOME}/project/picture.png"),
        calling("ToolSearch", query="select:CronList"),
        calling("CronList"),
    ]
    claude = f"{exports('Claude Code')}{model} claude --print"
    prompt = converse(server, home, claude, f"{claude} --continue", calls)
    assert "[image left out" in prompt and "No scheduled jobs" in prompt


def test_claude_code_compacts_when_a_prompt_is_too_long(server, home):
    claude = f"{exports('Claude Code')}claude --allowedTools=Bash --print"
    overflow(server, home, claude, "Bash", "command", 5)
