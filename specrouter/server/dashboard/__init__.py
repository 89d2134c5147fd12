"""The live page and the API's page. Their files hold no data: they ask the server for all of it."""

from functools import partial
from importlib.resources import files
from importlib.resources.abc import Traversable

from fastapi import APIRouter, Response
from fastapi.responses import RedirectResponse

_KINDS = {"html": "text/html", "css": "text/css", "js": "text/javascript"}
_OURS, _SWAGGER = files(__name__), files("fastapi_offline") / "static"

FILES = {
    "/dashboard": _OURS / "page.html",
    **{f"/dashboard/{f.name}": f for f in _OURS.iterdir() if f.name.endswith((".css", ".js"))},
    "/docs": _OURS / "docs.html",
    **{f"/docs/{name}": _SWAGGER / name for name in ("swagger-ui-bundle.js", "swagger-ui.css")},
}
_HEADERS = {
    "content-security-policy": "default-src 'self'; img-src data:; frame-ancestors 'none'",
    "x-content-type-options": "nosniff",
    "cache-control": "no-cache",
}


def dashboard_routes(root: str) -> APIRouter:
    def send(file: Traversable, _: object) -> Response:
        return Response(file.read_bytes(), 200, _HEADERS, _KINDS[file.name.rpartition(".")[2]])

    async def lead_to_the_page(_: object) -> Response:
        # A browser at /llm would take a relative address to be outside the root.
        return RedirectResponse(f"{root}/dashboard" if root else "dashboard")

    routes = APIRouter()
    routes.add_route("/", lead_to_the_page, ["GET"], include_in_schema=False)
    for path, file in FILES.items():
        routes.add_route(path, partial(send, file), ["GET"], path, include_in_schema=False)
    return routes
