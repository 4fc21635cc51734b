"""Who may ask: API keys, and the origins and host names of web pages."""

import hashlib
import hmac
import ipaddress
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from .endpoint import CLIENT, refusal
from .errors import HttpError
from .settings import Access

_PUBLIC = ("/", "/health", "/v1/health")
PAGE_FILES = "/page"
_FROM_CONTAINERS = ("host.docker.internal", "host.containers.internal")  # no site can have a name under .internal


def _digest(key: bytes) -> bytes:
    """Of one length, so that comparing does not show a key's."""
    return hashlib.sha256(key).digest()


def _address(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address("127.0.0.1" if host == "localhost" or host.endswith(".localhost") else host)
    except ValueError:
        return None


def is_loopback(host: str) -> bool:
    return bool((address := _address(host)) and address.is_loopback)


def host_name(given: str) -> str:
    """The name or address in an origin or a `Host` header, in lower case. Empty if it is malformed."""
    try:
        return (urlsplit(given if "://" in given else f"//{given}").hostname or "").removesuffix(".")
    except ValueError:
        return ""


class KeyGuard:
    def __init__(self, app: ASGIApp, access: Access) -> None:
        self._app, self._digests = app, [_digest(key.encode(errors="surrogateescape")) for key in access.api_keys]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path, app = scope["path"], self._app
        if self._digests and path not in _PUBLIC and not path.startswith(f"{PAGE_FILES}/"):
            if client := self._client(scope):
                scope[CLIENT] = client
            else:
                app = refusal(HttpError(401, "Invalid API Key"), scope)
        await app(scope, receive, send)

    def _client(self, scope: Scope) -> str | None:
        """The digest of the request's key, if that is one of the server's."""
        headers = Headers(scope=scope)
        scheme, _, token = headers.get("authorization", "").partition(" ")
        offered = [token.strip() if scheme.lower() == "bearer" else scheme, headers.get("x-api-key", "")]
        digests = [_digest(key.encode("latin-1")) for key in offered]
        matches = [one for one in digests for known in self._digests if hmac.compare_digest(one, known)]
        return matches[0].hex() if matches else None


class OriginGuard:
    """Keeps other sites' pages out.

    A browser sends any site's simple requests, and only hides their replies, so they are refused here. A site can also
    point its own name at this machine (DNS rebinding), and is then the same origin, so on loopback `Host` is checked.
    """

    def __init__(self, app: ASGIApp, access: Access) -> None:
        self._app, self._access = app, access
        address = _address(access.host)
        self._takes_any_name = "*" in access.names or bool(address and address.is_unspecified)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers, app = Headers(scope=scope), self._app
        host, origin = headers.get("host", ""), headers.get("origin")
        if host and not self._answers_to(host_name(host), scope):
            message = f"requests for the host {host[:100]} are refused; --allowed-hosts can allow them"
            app = refusal(HttpError(403, message), scope)
        elif origin is not None and not self._allows(origin, host):
            message = f"requests from the origin {origin[:100]} are refused; --cors-origins can allow them"
            app = refusal(HttpError(403, message), scope)
        await app(scope, receive, send)

    def _answers_to(self, name: str, scope: Scope) -> bool:
        local_address, _ = scope.get("server") or ("", None)
        if self._takes_any_name or not is_loopback(local_address):
            return True
        return _address(name) is not None or name in (*self._access.names, *_FROM_CONTAINERS)

    def _allows(self, origin: str, host: str) -> bool:
        is_own = bool(host) and origin.partition("://")[2].lower() == host.lower()
        return is_own or "*" in self._access.origins or origin in self._access.origins
