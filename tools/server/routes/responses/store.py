"""The latest responses, kept in memory so that a client can fetch them or go on from them."""

import json
import threading
from typing import NamedTuple

from pyllama.lru import LruCache

from ...encoding import encoded
from ...errors import Json

MAX_RESPONSES = 256
MAX_BYTES = 32 << 20


class _Saved(NamedTuple):
    """One response, as JSON text, whose size is known."""

    response: bytes
    items: bytes  # the whole conversation, so that it outlives the responses before it
    item_ids: frozenset[str]  # of its own output

    @property
    def size(self) -> int:
        return len(self.response) + len(self.items)


class ResponseStore:
    """The latest responses, by id. Threads may share it. The oldest goes first."""

    def __init__(self) -> None:
        self._entries: LruCache[str, _Saved] = LruCache(MAX_RESPONSES, max_size=MAX_BYTES, size_of=lambda one: one.size)
        self._lock = threading.Lock()

    def add(self, response: Json, inputs: list[Json]) -> None:
        output = response["output"]
        entry = _Saved(encoded(response), encoded([*inputs, *output]), frozenset(item["id"] for item in output))
        if entry.size > MAX_BYTES:
            return
        with self._lock:
            self._entries.put(response["id"], entry)

    def response(self, response_id: str) -> bytes | None:
        entry = self._entries.peek(response_id)
        return entry.response if entry else None

    def conversation(self, response_id: str) -> list[Json] | None:
        entry = self._entries.peek(response_id)
        return json.loads(entry.items) if entry else None

    def item(self, item_id: str) -> Json | None:
        with self._lock:
            entry = next((entry for entry in self._entries.values() if item_id in entry.item_ids), None)
        return next(item for item in json.loads(entry.response)["output"] if item["id"] == item_id) if entry else None

    def remove(self, response_id: str) -> bool:
        with self._lock:
            return self._entries.pop(response_id) is not None
