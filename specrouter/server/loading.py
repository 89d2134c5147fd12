"""How a server of several models loads each."""

from collections.abc import Mapping, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from typing import Any

from specrouter.backends.embedder import Embedder, check_installed
from specrouter.backends.sharing import MakeRoom, Shared
from specrouter.catalogue.catalogue import Catalogue, Limits
from specrouter.catalogue.entry import Entry
from specrouter.engine.options import Options
from specrouter.errors import EngineError
from specrouter.library import SpecRouter
from specrouter.monitoring.settings import save_changes, starting_settings
from specrouter.server.apis.embeddings.token_ids import fetch_openai_vocabulary
from specrouter.server.engines import OneEngine


def on_demand(
    entries: Sequence[Entry],
    options: Options,
    limits: Limits,
    failure: Future[EngineError] | None = None,
) -> Catalogue[Any]:
    """`failure` is set if any engine stops by itself."""
    shared = Shared()
    changes: dict[Entry, dict[str, Any]] = {entry: {} for entry in entries}  # Those not saved.
    for entry in (entry for entry in entries if entry.task != "generate"):
        check_installed(entry.name)
    if any(entry.task == "embed" for entry in entries):
        fetch_openai_vocabulary()

    def failed(reason: Future[EngineError]) -> None:
        if failure:
            with suppress(InvalidStateError):
                failure.set_result(reason.result())

    def load(entry: Entry, make_room: MakeRoom) -> OneEngine | Embedder:
        if entry.task != "generate":
            return Embedder(entry.path, entry.task, options.threads, shared, make_room)
        state_file = options.stored("admin", entry.spec.name)

        def save(changed: Mapping[str, Any]) -> str | None:
            changes[entry] |= changed
            if not (problem := save_changes(state_file, changes[entry])):
                changes[entry].clear()
            return problem

        settings = starting_settings(state_file).changed(**changes[entry])
        router = SpecRouter(entry.spec, shared=shared, make_room=make_room, **vars(options))
        router.engine.failure.add_done_callback(failed)
        return OneEngine(router, settings, save)

    return Catalogue(entries, load, limits)
