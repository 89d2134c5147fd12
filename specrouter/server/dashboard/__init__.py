"""The live page. Its files hold no data: it asks the admin routes for everything."""

from functools import partial
from pathlib import Path

from fastapi import APIRouter, Response

FILES = {
    "/dashboard": ("page.html", "text/html"),
    "/dashboard/page.css": ("page.css", "text/css"),
    "/dashboard/page.js": ("page.js", "text/javascript"),
    "/dashboard/charts.js": ("charts.js", "text/javascript"),
}
_HEADERS = {
    "content-security-policy": "default-src 'self'; img-src data:; frame-ancestors 'none'",
    "x-content-type-options": "nosniff",
    "cache-control": "no-cache",
}


def dashboard_routes() -> APIRouter:
    async def send(name: str, kind: str, _: object) -> Response:
        return Response(Path(__file__).with_name(name).read_bytes(), 200, _HEADERS, kind)

    routes = APIRouter()
    for path, file in FILES.items():
        routes.add_route(path, partial(send, *file), ["GET"], path, include_in_schema=False)
    return routes
