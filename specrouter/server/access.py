"""Who gets in. Plain ASGI, because Starlette's BaseHTTPMiddleware hides a client's disconnect."""

import hashlib
import ipaddress
import secrets
from dataclasses import dataclass

from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from specrouter.errors import SetupError
from specrouter.server import dashboard
from specrouter.server.errors import error_response

OPEN_PATHS = ("/health", *dashboard.FILES)  # The page holds no data, and asks for the key itself.


@dataclass(frozen=True)
class Access:
    address: str = "127.0.0.1"  # The one that the server is bound to.
    api_keys: tuple[str, ...] = ()
    admin_key: str | None = None
    origins: tuple[str, ...] = ()  # Web pages that may call the server.

    def __post_init__(self) -> None:
        if any(key is not None and not key.strip() for key in (*self.api_keys, self.admin_key)):
            raise SetupError("a key is empty; give it a value, or leave the option out")

    def refusal(self, path: str, host: str, key: str) -> Response | None:
        local = _is_loopback(self.address)
        # A web page can point its own name at this machine, but cannot forge the Host header.
        if local and not _is_loopback(host if host.endswith("]") else host.rsplit(":", 1)[0]):
            return error_response(403, "this server answers only to localhost; see --host")
        if path in OPEN_PATHS:
            return None
        keys = (*self.api_keys, self.admin_key) if self.api_keys else ()
        if path.startswith("/admin"):
            if not self.admin_key and (self.api_keys or not local):
                return error_response(403, "/admin is closed; start the server with --admin-key")
            keys = (self.admin_key,) if self.admin_key else ()
        sent = key.encode("latin-1")
        if keys and not any(secrets.compare_digest(sent, k.encode()) for k in keys if k):
            message = "send a valid key as `Authorization: Bearer KEY`"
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
        key = key.strip() if scheme.lower() == "bearer" else ""
        cache_scope = hashlib.sha256(key.encode()).hexdigest() if self._access.api_keys else ""
        scope.setdefault("state", {})["cache_scope"] = cache_scope
        refusal = self._access.refusal(scope["path"], headers.get("host", ""), key)
        return await (refusal or self._app)(scope, receive, send)


def _is_loopback(host: str) -> bool:
    try:
        return host.lower() == "localhost" or ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return False
