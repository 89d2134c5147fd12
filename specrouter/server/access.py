"""Who gets in. Plain ASGI, because Starlette's BaseHTTPMiddleware hides a client's disconnect."""

import hashlib
import ipaddress
import re
import secrets
from collections.abc import Sequence
from dataclasses import dataclass

from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from specrouter.errors import SetupError
from specrouter.server import dashboard
from specrouter.server.errors import error_response

# The pages hold no data, and ask for the key themselves. With a slash, each leads to its page.
OPEN_PATHS = ("/health", "/", "/dashboard/", "/docs/", *dashboard.FILES)
_PROXY_HEADERS = re.compile(r"forwarded|x-forwarded-.*|x-real-ip|via")


@dataclass(frozen=True)
class Access:
    address: str = "127.0.0.1"  # The one that the server is bound to.
    api_keys: tuple[str, ...] = ()
    admin_key: str | None = None
    origins: tuple[str, ...] = ()  # Web pages that may call the server.
    hosts: tuple[str, ...] = ()  # Names besides localhost that a loopback bind answers to.
    root_path: str = ""  # Under which a proxy offers the server.

    def __post_init__(self) -> None:
        if any(key is not None and not key.strip() for key in (*self.api_keys, self.admin_key)):
            raise SetupError("a key is empty; give it a value, or leave the option out")
        if not re.fullmatch(r"(/[\w.~-]+)*", self.root_path, re.ASCII):
            raise SetupError(f"--root-path is {self.root_path!r}; write it like /llm")
        for host in self.hosts:
            if not re.fullmatch(r"([\w.-]+|\[[0-9a-fA-F:]+\])(:\d+)?", host):
                raise SetupError(f"--allow-host is {host!r}; write it like llm.example.com")

    def refusal(self, scope: Scope, sent: Sequence[str]) -> Response | None:
        """`sent` are the keys in the request's headers."""
        path, headers = scope["path"], Headers(scope=scope)
        local = _is_loopback(self.address)
        # A web page can point its own name at this machine, but cannot forge the Host header.
        if local and not _is_loopback(name := _name_in(headers.get("host", ""))):
            if name not in map(_name_in, self.hosts):
                return error_response(403, "that Host is not answered here; see --allow-host")
            local = False  # It has come through a proxy.
        if path in OPEN_PATHS:
            return None
        keys = (*self.api_keys, self.admin_key) if self.api_keys else ()
        if path.startswith("/admin"):
            proxied = self.root_path or _is_marked_by_a_proxy(scope)
            if not self.admin_key and (self.api_keys or proxied or not local):
                return error_response(403, "/admin is closed; start the server with --admin-key")
            keys = (self.admin_key,) if self.admin_key else ()
        if keys and not _valid(sent, keys):
            message = "send a valid key as `Authorization: Bearer KEY` or `x-api-key: KEY`"
            if _valid(sent, self.api_keys):
                message = "that is an API key, and /admin takes only the one given as --admin-key"
            elif any(sent):
                message = "that key is not one of this server's"
            return error_response(
                401, message, None, "invalid_api_key", {"WWW-Authenticate": "Bearer"}
            )
        return None


class Gate:
    """Refuses what `Access` refuses, and gives each key its own scope in the prefix cache."""

    def __init__(self, app: ASGIApp, access: Access) -> None:
        self._app = app
        self._access = access

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        headers = Headers(scope=scope)
        scheme, _, key = headers.get("authorization", "").partition(" ")
        key = key.strip(" \t")  # Read as Latin-1, the last byte of a letter can be white space too.
        sent = [key if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")]
        key = _valid(sent, (*self._access.api_keys, self._access.admin_key))
        cache_scope = hashlib.sha256(key.encode()).hexdigest() if self._access.api_keys else ""
        scope.setdefault("state", {})["cache_scope"] = cache_scope
        refusal = self._access.refusal(scope, sent)
        return await (refusal or self._app)(scope, receive, send)


def _valid(sent: Sequence[str], keys: Sequence[str | None]) -> str:
    """The first key sent that is one of these, if any is. A client may fill in both headers."""
    pairs = ((given.encode("latin-1"), key) for given in sent for key in keys if key)
    return next((key for given, key in pairs if secrets.compare_digest(given, key.encode())), "")


def _is_marked_by_a_proxy(scope: Scope) -> bool:
    """A proxy may connect from this machine and rewrite Host. nginx adds no header unless it is
    told to, but its older versions speak HTTP/1.0, as today's clients never do."""
    has_mark = any(map(_PROXY_HEADERS.fullmatch, Headers(scope=scope)))
    return has_mark or scope["http_version"] == "1.0"


def _name_in(host: str) -> str:
    return (host if host.endswith("]") else host.rsplit(":", 1)[0]).lower()


def _is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return False
