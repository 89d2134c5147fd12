"""What every API's reply is made from."""

import secrets
from collections.abc import Iterable
from typing import Any

from specrouter.chat.events import Event
from specrouter.chat.parser import Parser
from specrouter.engine.request import Output, Tally


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


def report(tally: Tally, warnings: Iterable[str]) -> dict[str, Any]:
    """Our own fields, for a whole reply or the end of a stream."""
    return {"metrics": {"speculative_decoding": tally.report()}} | warned(warnings)


def warned(warnings: Iterable[str]) -> dict[str, Any]:
    said = list(dict.fromkeys(warnings))
    return {"warnings": said} if said else {}


def events_by_token(parser: Parser, output: Output) -> list[list[Event]]:
    """So the parser sees the same pieces however many tokens a step has made."""
    *texts, last = [text for _, text in output.proposers] or [output.text]
    return [*map(parser.feed, texts), parser.feed(last, output.finish_reason)]
