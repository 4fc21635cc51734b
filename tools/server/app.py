"""The routes and the chat page, behind the guards."""

from pathlib import Path

from starlette import routing
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp

from .endpoint import Endpoint, ServerState, refusal
from .errors import HttpError
from .guards import PAGE_FILES, KeyGuard, OriginGuard
from .logs import RequestLog
from .routes import ROUTES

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


def page_routes() -> list[routing.BaseRoute]:
    folder = Path(__file__).with_name("page")
    files = {path.name: (path.read_bytes(), _TYPES[path.suffix]) for path in folder.iterdir() if path.suffix in _TYPES}

    async def serve(request: Request) -> Response:
        if (found := files.get(request.path_params.get("name", "index.html"))) is None:
            raise HTTPException(404)
        return Response(found[0], headers=_HEADERS, media_type=found[1])

    return [routing.Route("/", serve), routing.Route(PAGE_FILES + "/{name}", serve)]


async def _no_route(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    path = request.scope["path"]
    response = refusal(HttpError(error.status_code, f"{error.detail}: {request.method} {path[:200]}"), request.scope)
    response.headers.update(error.headers or {})
    return response


def make_app(state: ServerState) -> ASGIApp:
    routes: list[routing.BaseRoute] = page_routes() if state.access.has_page else []
    for paths, handlers in ROUTES.items():
        routes += [routing.Route(path, Endpoint(state, handlers), methods=list(handlers)) for path in paths.split()]
    app: ASGIApp = KeyGuard(Starlette(routes=routes, exception_handlers={HTTPException: _no_route}), state.access)
    if state.access.origins:
        app = CORSMiddleware(app, state.access.origins, allow_methods=["*"], allow_headers=["*"])
    return RequestLog(OriginGuard(app, state.access))
