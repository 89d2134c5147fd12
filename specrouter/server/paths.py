"""The server's own paths: under a proxy's root, and as a guide for a client that misses them."""

import re
from collections.abc import Callable, Collection
from difflib import SequenceMatcher
from urllib.parse import quote

from starlette.responses import RedirectResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from specrouter.server.errors import error_response

Paths = Callable[[], Collection[str]]  # With replicas, some are added after the guards.

# Routes of llama.cpp, vLLM, LM Studio, TGI and OpenAI, and what to tell their clients.
_PEERS_ROUTES = {
    r"/api/v\d/chat(/completions)?": "use {root}/v1/chat/completions",
    r"/(api/v1/)?generate(_stream)?|/api/v0/completions": "use {root}/v1/completions",
    r"/api/v\d/models": "use {root}/v1/models",
    r"/info|/version": "use {root}/props",
    r"/models/(un)?load": "a request's `model` loads it, if `specrouter serve` was given it",
    r"/apply-template|(/v1)?/chat/completions/input_tokens": "send the chat to {root}/tokenize",
    r"/slots(/.*)?|/load": "use {root}/metrics",
    r"/ping": "use {root}/health",
    r"(/api/v\d|/v\d)?/(embed|embeddings?|pooling)": "use {root}/v1/embeddings",
    r"(/api)?(/v\d)?/(rerank|reranking|score)": "use {root}/v1/rerank",
    r"/classify": "this server has no classifiers",
    r"/(audio|images|moderations)(/.*)?": "this server reads and writes only text",
    r"/lora-adapters|/v1/(un)?load_lora_adapter": "merge the adapter into the model",
}


class UnderRoot:
    """Takes the root off a path, if the proxy has not. The guards then see what the routes see."""

    def __init__(self, app: ASGIApp, root: str, paths: Paths) -> None:
        self._app = app
        self._root = root
        self._paths = paths

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path = scope.get("path", "")
        if f"{path}/".startswith(f"{self._root}/") and path not in self._paths():
            path = path.removeprefix(self._root) or "/"
            scope = {**scope, "path": path, "raw_path": quote(path).encode()}
        await self._app(scope, receive, send)


def not_found(root: str, paths: Paths) -> ASGIApp:
    async def answer(scope: Scope, receive: Receive, send: Send) -> None:
        path, query = scope["path"], scope["query_string"].decode("latin-1")
        if scope["type"] != "http":
            await send({"type": "websocket.close"})
        elif path.removesuffix("/") in paths():
            # A relative address holds behind any proxy.
            address = f"../{path.split('/')[-2]}{query and '?'}{query}"
            await RedirectResponse(address)(scope, receive, send)
        else:
            message = f"there is no route {path[:100]}; {_advice(path[:100], root, paths())}"
            await error_response(404, message, code="unknown_route")(scope, receive, send)

    return answer


def _advice(path: str, root: str, paths: Collection[str]) -> str:
    for pattern, advice in _PEERS_ROUTES.items():
        # A client may have been given an address that ends in /v1.
        if re.fullmatch(f"(/v1)?({pattern})/?", path):
            return advice.format(root=root)
    known = [each for each in paths if "{" not in each]
    return f"the nearest is {root}{max(known, key=lambda each: _likeness(path, each))}"


def _likeness(asked: str, known: str) -> float:
    """Slashes, and a version that is missing or doubled, are the commonest slips."""
    one, other = (re.sub(r"/+(v\d+/+)*", "/", path.lower()) for path in (asked, known))
    return SequenceMatcher(None, one, other).ratio()
