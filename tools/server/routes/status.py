"""What the server says of itself and its model."""

from ..call import Call, Outcome, Route


async def health(_: Call) -> Outcome:
    return {"status": "ok"}


ROUTES = [Route("GET", "/health /v1/health", health)]
