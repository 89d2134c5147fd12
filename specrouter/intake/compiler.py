"""Compiles a request's grammar, within a bound on the work. The GIL is released meanwhile."""

import hashlib
import subprocess
import sys
import threading
from contextlib import suppress

from specrouter.errors import EngineError, RequestError, first_line
from specrouter.intake import grammar_trial
from specrouter.models.tokenizer import Tokenizer
from specrouter.sampling.grammar import MAX_FORCED_BYTES, Grammar, forces_too_much

_LIGHT_S = 0.02  # About as long as tokenising a long prompt.
_POLL_S = 0.05  # How soon a trial notices that its client has left.
_REMEMBERED = 4096  # Trials' times, at under 200 bytes each.

_seconds: dict[bytes, float] = {}  # What each grammar's trial took, by digest.


def is_light(grammar: Grammar) -> bool:
    """Whether it is known to compile at once."""
    return _seconds.get(_digest(grammar), float("inf")) < _LIGHT_S


def compile_grammar(
    grammar: Grammar, tokenizer: Tokenizer, abandoned: threading.Event | None = None
) -> None:
    """Gives the grammar its matchers.

    They are never cached. Copies of a matcher share its lexer, so one answer that exhausted it
    would break every later one.
    """
    from llguidance import LLMatcher

    def refusal(cause: str) -> RequestError:
        return RequestError(f"{grammar.param} cannot be enforced: {cause}", grammar.param)

    abandoned, digest = abandoned or threading.Event(), _digest(grammar)
    if (seconds := _seconds.get(digest)) is None:
        seconds = _trial(grammar.lark, abandoned)
        if len(_seconds) >= _REMEMBERED:
            _seconds.clear()
        _seconds[digest] = seconds
    if seconds > grammar_trial.SECONDS:
        raise refusal(f"it takes over {grammar_trial.SECONDS} s or 1 GiB to compile; simplify it")
    while len(grammar.matchers) < 2 and not abandoned.is_set():
        try:
            matcher = LLMatcher(tokenizer.for_grammars, grammar.lark, log_level=0)
        except ValueError as error:
            raise refusal(first_line(error)[:300]) from error
        matcher.compute_bitmask()  # Some faults show only now.
        if matcher.is_error():
            raise refusal(matcher.get_error().strip().partition("\n")[0][:300])
        if forces_too_much(matcher):
            raise refusal(f"it fixes over {MAX_FORCED_BYTES >> 10} KiB of the answer in a row")
        grammar.matchers.append(matcher)


def _trial(lark: str, abandoned: threading.Event) -> float:
    """The seconds that compiling takes, or infinity if it passes a bound."""
    command, pipe = [sys.executable, "-P", grammar_trial.__file__], subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe) as process:
        assert process.stdin
        with suppress(BrokenPipeError):
            process.stdin.write(lark.encode(errors="replace"))
        while not abandoned.is_set():
            with suppress(subprocess.TimeoutExpired):
                said, complaint = process.communicate(timeout=_POLL_S)
                if process.returncode > 0:
                    raise EngineError(f"cannot compile a grammar: {complaint.decode()[-200:]!r}")
                return float(said or "inf")
        process.kill()
    raise EngineError("the request was abandoned")


def _digest(grammar: Grammar) -> bytes:
    return hashlib.sha256(grammar.lark.encode(errors="surrogatepass")).digest()
