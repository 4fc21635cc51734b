"""Serves the chat page."""

from pathlib import Path

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import BaseRoute, Route

from .guards import PAGE_FILES

# By suffix, since Windows' own table can call a script plain text.
_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_POLICY = (
    "default-src 'self'",
    "img-src 'self' data:",  # the user's own images
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
    "require-trusted-types-for 'script'",  # with the next, the browser refuses to parse any string as HTML
    "trusted-types 'none'",
)
_HEADERS = {
    "cache-control": "no-cache",
    "content-security-policy": "; ".join(_POLICY),
    "referrer-policy": "same-origin",  # under no-referrer, some browsers give a POST the origin "null"
    "x-content-type-options": "nosniff",
}


def page_routes() -> list[BaseRoute]:
    folder = Path(__file__).with_name("page")
    files = {path.name: (path.read_bytes(), _TYPES[path.suffix]) for path in folder.iterdir() if path.suffix in _TYPES}

    async def serve(request: Request) -> Response:
        if (found := files.get(request.path_params.get("name", "index.html"))) is None:
            raise HTTPException(404)
        return Response(found[0], headers=_HEADERS, media_type=found[1])

    return [Route("/", serve), Route(PAGE_FILES + "/{name}", serve)]
