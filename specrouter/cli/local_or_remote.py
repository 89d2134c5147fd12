"""Where `generate` and `chat` get their answers: a pool loaded here, or a running server."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

import typer

from specrouter.cli.answers import Answerer
from specrouter.cli.flags import is_typed, optional_size
from specrouter.errors import SetupError

log = logging.getLogger(__name__)

_OF_THE_POOL = (
    "pool",
    "target",
    "draft",
    "quantization",
    "max_model_len",
    "kv_memory",
    "threads",
    "backend",
    "instruction_set",
    "kv_dtype",
    "hub_kernels",
    "state_dir",
)


@contextmanager
def answerer_for(command: typer.Context) -> Iterator[Answerer]:
    """By the options that both commands take."""
    given = command.params
    if given["quiet"]:
        logging.getLogger("specrouter").setLevel(logging.WARNING)
    settings = {name: given[name] for name in ("max_tokens", "temperature", "seed")}
    typed = [name for name in _OF_THE_POOL if is_typed(command, name)]
    if given.get("model"):  # The argument of `chat`.
        if "pool" in typed:
            raise SetupError("give either a model or --pool, not both")
        given, typed = given | {"pool": given["model"]}, ["the model", *typed]
    if typed and given["url"]:
        flag = "--" * (typed[0] in _OF_THE_POOL) + typed[0].replace("_", "-")
        if is_typed(command, "url"):
            raise SetupError(f"with --url, the server has its own pool; leave out {flag} or --url")
        log.info("SPECROUTER_URL is not used, because you gave %s", flag)
    if given["url"] and not typed:
        from specrouter.cli.remote import Remote

        yield Remote(given["url"], given["api_key"], settings)
    else:
        from specrouter.cli.local import Local
        from specrouter.library import SpecRouter

        options = {name: given[name] for name in _OF_THE_POOL}
        options["kv_memory"] = optional_size(options["kv_memory"])
        with SpecRouter(drafts=options.pop("draft") or (), **options) as router:
            yield Local(router, settings)
