"""Who may ask: API keys, and the origins of web pages."""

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


class KeyGuard:
    def __init__(self, app: ASGIApp, access: Access) -> None:
        self._app, self._digests = app, [_digest(key.encode(errors="surrogateescape")) for key in access.api_keys]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path, app = scope["path"], self._app
        if self._digests and path not in _PUBLIC and not path.startswith(f"{PAGE_FILES}/"):
            if client := self._client(scope):
                scope[CLIENT] = client
            else:
                app = refusal(HttpError(401, "Invalid API Key"), path)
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
    """A browser sends any site's simple requests, and only hides their replies. So they are refused here."""

    def __init__(self, app: ASGIApp, access: Access) -> None:
        self._app, self._access = app, access

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers, app = Headers(scope=scope), self._app
        if (origin := headers.get("origin")) is not None and not self._allows(origin, headers.get("host", "")):
            message = f"requests from the origin {origin[:100]} are refused; --cors-origins can allow them"
            app = refusal(HttpError(403, message), scope["path"])
        await app(scope, receive, send)

    def _allows(self, origin: str, host: str) -> bool:
        if "*" in self._access.origins or origin in self._access.origins:
            return True
        try:
            parts = urlsplit(origin)
        except ValueError:
            return False
        # Any site can point its own name at this machine, so on loopback a name is no proof.
        is_trusted = not is_loopback(self._access.host) or _address(parts.hostname or "") is not None
        return is_trusted and bool(host) and parts.netloc.lower() == host.lower()
