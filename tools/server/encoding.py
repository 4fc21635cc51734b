"""JSON for replies. The C encoder keeps the GIL until it is done, so a large value goes to it in pieces."""

import json
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

_MAX_VALUES = 4096  # in a piece: a few milliseconds
_AS_UNICODE = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), default=np.ndarray.tolist).encode
_AS_ASCII = json.JSONEncoder(separators=(",", ":")).encode


def _values(data: Any) -> int:
    """About how many it holds. A list is judged by three of its items."""
    if isinstance(data, dict):
        return 1 + sum(map(_values, data.values()))
    if isinstance(data, np.ndarray):
        return data.size
    if isinstance(data, list) and data:
        return len(data) * max(_values(data[at]) for at in {0, len(data) // 2, len(data) - 1})
    return 1 + len(data) // 64 if isinstance(data, str) else 1


def is_large(data: Any) -> bool:
    return _values(data) > _MAX_VALUES


def _pieces(data: Any, encode: Callable[[Any], str]) -> Iterator[str]:
    if isinstance(data, str) or (values := _values(data)) <= _MAX_VALUES:
        yield encode(data)
    elif isinstance(data, dict):
        for at, (key, item) in enumerate(data.items()):
            yield f"{',' if at else '{'}{encode(key)}:"
            yield from _pieces(item, encode)
        yield "}"
    else:
        step = _MAX_VALUES * len(data) // values
        for at in range(0, len(data), step or 1):
            yield "," if at else "["
            yield from [encode(data[at : at + step])[1:-1]] if step else _pieces(data[at], encode)
        yield "]"


def encoded(data: Any) -> bytes:
    return b"".join([piece.encode(errors="replace") for piece in _pieces(data, _AS_UNICODE)])


def event(data: Any, name: str | None = None) -> bytes:
    """One server-sent event. Only ASCII is sent, since some clients split lines at Unicode's other line ends too."""
    text = "".join(_pieces(data, _AS_ASCII))
    return (f"event: {name}\ndata: {text}\n\n" if name else f"data: {text}\n\n").encode()
