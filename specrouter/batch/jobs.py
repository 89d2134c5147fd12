"""Reads a batch's input file into jobs. Each job becomes one line of the output."""

import json
import logging
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from hashlib import sha256
from pathlib import Path
from typing import Any

from specrouter.errors import SetupError
from specrouter.profiling.prompts import prompt_in, read_entries
from specrouter.profiling.samples import Entries, key_of

log = logging.getLogger(__name__)

CHAT, COMPLETIONS, RESPONSES = "/v1/chat/completions", "/v1/completions", "/v1/responses"

_ID_KEYS = ("custom_id", "id", "question_id", "prompt_id", "task_id")
_URL_BY_FIELD = {"messages": CHAT, "prompt": COMPLETIONS, "input": RESPONSES}


@dataclass(frozen=True)
class Job:
    place: str  # In the input, for messages.
    index: int | None = None  # Of a prompt, in its file. OpenAI's requests have only their ids.
    custom_id: str | int | None = None
    url: str = CHAT
    body: dict[str, Any] = field(default_factory=dict)
    problem: str | None = None  # Why its entry cannot be read.

    @property
    def digest(self) -> str:
        """Of all that it asks. No two jobs of a file have the same."""
        asked = [self.index, self.custom_id, self.url, self.body, self.problem and self.place]
        return sha256(json.dumps(asked).encode()).hexdigest()[:24]


def read_jobs(path: Path) -> list[Job]:
    entries, doubts = read_entries(path), set[str]()
    is_openai = any(_is_request(entry) for _, entry in entries)
    jobs = list(_requests(entries) if is_openai else _prompts(entries, doubts))
    for doubt in sorted(doubts):
        log.warning("%s: %s", path, doubt)
    if not jobs:
        raise SetupError(f"{path} holds no prompts")
    if bad := [job for job in jobs if job.problem]:
        first = f"{path}, {bad[0].place}: {bad[0].problem}"
        if len(bad) == len(jobs):
            raise SetupError(first)
        log.warning("%d of %d entries cannot be read. The first is %s", len(bad), len(jobs), first)
    return jobs


def _prompts(entries: Entries, doubts: set[str]) -> Iterator[Job]:
    for index, (place, entry) in enumerate(entries):
        job = Job(place, index, _id_of(entry))
        try:
            messages = prompt_in(entry, doubts).messages
        except ValueError as error:
            yield replace(job, problem=str(error))
        else:
            problem = None if messages else "the user says nothing here"
            yield replace(job, body={"messages": messages}, problem=problem)


def _is_request(entry: Any) -> bool:
    match entry:
        case {"body": dict(), **rest}:
            return "custom_id" in rest or "url" in rest
    return False


def _requests(entries: Entries) -> Iterator[Job]:
    first_places: dict[str | int, str] = {}  # By id.
    for place, entry in entries:
        job = Job(place, custom_id=_id_of(entry))
        if isinstance(entry, ValueError):
            yield replace(job, problem=str(entry))
        elif job.custom_id is None or not isinstance(entry.get("body"), dict):
            yield replace(job, problem="a request needs a custom_id, and a body that is an object")
        elif (first := first_places.setdefault(job.custom_id, place)) != place:
            yield replace(job, problem=f"{first} has the same custom_id; give each its own")
        elif str(entry.get("method") or "POST").upper() != "POST":
            yield replace(job, problem="method must be POST")
        else:
            yield replace(job, url=_url_of(entry), body=entry["body"])


def _url_of(request: dict[str, Any]) -> str:
    implied = (url for name, url in _URL_BY_FIELD.items() if name in request["body"])
    url = str(request.get("url") or next(implied, CHAT))
    return "/v1/" + url.strip("/ ").removeprefix("v1/")  # Azure's files leave out the version.


def _id_of(entry: Any) -> str | int | None:
    fields = {key_of(key): value for key, value in entry.items()} if isinstance(entry, dict) else {}
    for value in map(fields.get, _ID_KEYS):
        if isinstance(value, str | int):
            return value
        if isinstance(value, float) and value.is_integer():  # As pandas may write it.
            return int(value)
    return None
