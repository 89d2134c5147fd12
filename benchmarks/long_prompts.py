"""Long prompts of four kinds, made from Spec-Bench's articles and Python's standard library."""

import ast
import random
import sysconfig
from collections.abc import Iterator
from pathlib import Path

from specrouter.models.tokenizer import Tokenizer
from specrouter.profiling.prompts import read_prompts

KINDS = ("essay", "summary", "code", "agent")

Messages = list[dict[str, str]]

_ABOUT_ARTICLES = {
    "essay": "Write a long essay on what these articles say about the way that people live today.",
    "summary": "Summarise each of the articles above in a paragraph, with its names and figures.",
}
_ABOUT_CODE = "Explain in detail what the code above does, and what could go wrong with it."
_AGENT = (
    "You are a coding agent in a Python repository. You read a function with `show NAME`, and the "
    "user's next message holds its source. Before each edit, say in a few sentences what you will "
    "change and why. Then give the whole new function in a code block."
)


class LongPrompts:
    def __init__(self, spec_bench: Path, tokenizer: Tokenizer) -> None:
        samples = (each for each in read_prompts(spec_bench) if each.category == "summarization")
        self._articles = [each.messages[0]["content"].partition(": ")[2] for each in samples]
        self._tokenizer = tokenizer

    def make(self, kind: str, size: int, seed: int) -> Messages:
        """A conversation of about `size` tokens. Another seed or size gives another text."""
        rng = random.Random(f"{kind} {size} {seed}")
        if kind == "agent":
            return self._agent(size, rng)
        if kind == "code":
            pieces, question = (source for _, source in functions(rng)), _ABOUT_CODE
        else:
            pieces = iter(rng.sample(self._articles, len(self._articles)))
            question = _ABOUT_ARTICLES[kind]
        tokens: list[int] = []
        while len(tokens) < size:
            tokens += self._tokenizer.encode(next(pieces) + "\n\n")
        text = self._tokenizer.decode(tokens[: size - 60])
        return [{"role": "user", "content": f"{text}\n\n{question}"}]

    def _agent(self, size: int, rng: random.Random) -> Messages:
        """It has read some functions, a turn for each, and is to edit one of them."""
        task = "Review the functions that I name, and then wait for my instructions."
        messages, names = _turns(system=_AGENT, user=task), []
        left = size - self._length(messages) - 40
        for name, source in functions(rng):
            turns = _turns(assistant=f"show {name}", user=source)
            if (taken := self._length(turns)) <= left:
                messages, left = messages + turns, left - taken
                names.append(name)
            if left < 150:
                break
        edit = f"Add type annotations and a check of its arguments to `{rng.choice(names)}`."
        return messages + _turns(assistant="I have read them all.", user=edit)

    def _length(self, messages: Messages) -> int:
        return sum(len(self._tokenizer.encode(turn["content"])) + 5 for turn in messages)


def _turns(**contents: str) -> Messages:
    return [{"role": role, "content": content} for role, content in contents.items()]


def functions(rng: random.Random) -> Iterator[tuple[str, str]]:
    """The name and source of functions of a middling length, module by module."""
    modules = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"))
    for module in rng.sample(modules, len(modules)):
        source = module.read_text(encoding="utf-8")
        lines = source.splitlines()
        for node in ast.parse(source).body:
            if isinstance(node, ast.FunctionDef):
                body = lines[node.lineno - 1 : node.end_lineno]
                if 10 <= len(body) <= 40:
                    yield node.name, "\n".join(body)
