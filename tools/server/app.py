"""The routes, behind the guards."""

from collections import defaultdict

from starlette import routing
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp

from .call import Handler
from .endpoint import Endpoint, ServerState, refusal
from .errors import HttpError
from .guards import KeyGuard, OriginGuard
from .logs import RequestLog
from .routes import ROUTES
from .static import page_routes


async def _no_route(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    path = request.scope["path"]
    response = refusal(HttpError(error.status_code, f"{error.detail}: {request.method} {path[:200]}"), request.scope)
    response.headers.update(error.headers or {})
    return response


def make_app(state: ServerState) -> ASGIApp:
    handlers: dict[str, dict[str, Handler]] = defaultdict(dict)
    for method, paths, handler in ROUTES:
        for path in paths.split():
            handlers[path][method] = handler
    routes: list[routing.BaseRoute] = page_routes() if state.access.has_page else []
    routes += [routing.Route(path, Endpoint(state, own), methods=list(own)) for path, own in handlers.items()]
    app: ASGIApp = KeyGuard(Starlette(routes=routes, exception_handlers={HTTPException: _no_route}), state.access)
    if state.access.origins:
        app = CORSMiddleware(app, state.access.origins, allow_methods=["*"], allow_headers=["*"])
    return RequestLog(OriginGuard(app, state.access))
