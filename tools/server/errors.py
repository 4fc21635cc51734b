"""Refusals, in the shape that each family of routes gives them."""

from typing import Any, Literal

from pyllama import errors

Json = dict[str, Any]
Dialect = Literal["openai", "anthropic", "llama.cpp"]

_CALLERS_FAULTS = (
    errors.ArgumentError,
    errors.ContextFullError,
    errors.NoCandidateError,
    errors.GrammarError,
    errors.StateError,
    errors.TemplateError,
    errors.UnsupportedError,
)
_TYPES: dict[Dialect, dict[int, str]] = {
    "openai": {500: "server_error", 503: "server_error"},
    "anthropic": {
        401: "authentication_error",
        403: "permission_error",
        404: "not_found_error",
        413: "request_too_large",
        500: "api_error",
        503: "overloaded_error",
    },
    "llama.cpp": {
        401: "authentication_error",
        403: "permission_error",
        404: "not_found_error",
        500: "server_error",
        501: "not_supported_error",
        503: "unavailable_error",
        507: "server_error",
    },
}


class HttpError(Exception):
    """An error reply. `field` is where in the request the fault lies. `details` are more keys for llama.cpp's shape."""

    def __init__(self, status: int, message: str, field: str | None = None, **details: Any) -> None:
        super().__init__(message)
        self.status, self.message, self.field, self.details = status, message, field, details

    def body(self, dialect: Dialect) -> Json:
        error: Json = {"message": self.message, "type": _TYPES[dialect].get(self.status, "invalid_request_error")}
        if dialect == "anthropic":
            return {"type": "error", "error": error}
        if dialect == "llama.cpp":
            return {"error": error | {"code": self.status} | self.details}
        code = (
            "invalid_api_key" if self.status == 401 else "context_length_exceeded" if "n_ctx" in self.details else None
        )
        return {"error": error | {"param": self.field, "code": code}}


def invalid(field: str, problem: str) -> HttpError:
    return HttpError(400, f"{field}: {problem}", field)


def shutting_down() -> HttpError:
    return HttpError(503, "the server is shutting down")


def as_http_error(error: BaseException) -> HttpError:
    if isinstance(error, HttpError):
        return error
    if isinstance(error, _CALLERS_FAULTS):
        return HttpError(400, str(error), error.field)
    if isinstance(error, MemoryError):
        return HttpError(503, f"the server is out of memory: {error}")
    return HttpError(
        500, str(error) if isinstance(error, errors.LlamaError) else "an internal error; see the server's log"
    )


def dialect_of(path: str) -> Dialect:
    if path.startswith("/v1/messages"):
        return "anthropic"
    is_openai = path.startswith(("/v1/", "/chat/", "/responses")) and not path.startswith(("/v1/health", "/v1/rerank"))
    return "openai" if is_openai else "llama.cpp"
