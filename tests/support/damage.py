"""Strategies that damage a sound file, for property tests. Each gives a function from the sound one to the damaged."""

import copy
import struct
from functools import partial

import numpy as np
from hypothesis import strategies as st

# Spreads the small ones, which are favoured. 0 would be a file's first byte or key, and little survives damage there.
_PLACES = st.integers(1, 2**24).map(lambda seed: seed * 2654435761 >> 8)
_NUMBERS = [0, 1, 2, 3, 5, 8, 64, 255, 4097, 2**16, 2**31 - 1, 2**31, 2**32 - 1]
_REALS = [0.0, -1.0, 0.5, 1e-40, 3e38, float("inf"), float("nan")]
_PIECES = [
    *(bytes([byte]) for byte in b"\0\1\2\x08\t\n\r \"'-0\\\x40\x80\xff"),
    *(struct.pack("<I", number) for number in _NUMBERS),
    *(struct.pack("<f", number) for number in _REALS),
    b"\xff" * 8,
    b"9" * 10,
    b"9" * 5000,
]
_GONE = object()
_JSON_VALUES = [
    *(_GONE, None, True, False, -1, 2**63, 10**400, 1e300, *_NUMBERS, *_REALS),
    *("", "x", "../x", "\0", "\ud800", "9" * 5000),
    *([], [0], [-1, 2**40], [0.5], ["x"], [None], [[]], [{}], {}, {"x": 1}, {"type": "x"}, {"0": None}),
]
_KEY_VALUES = [
    *(None, True, False, np.int32(-1), np.uint64(2**63), *_NUMBERS, *_REALS, np.float64(1e300), "", "x", [], ["x"]),
    *(np.array(values, np.int32) for values in ([], [0], [1, 2], [0] * 8, [-1] * 8, [2**31 - 1] * 8, [0, 2] * 4)),
    np.full(8, np.nan, np.float32),
]


def _edited_bytes(edits, data, within=None):
    data = bytearray(data)
    for place, how, piece in edits:
        at = place % max(min(within or len(data), len(data)), 1)
        if how == "cut":
            del data[at:]
        else:
            data[at : at + len(piece) * (how != "insert")] = b"" if how == "remove" else piece
    return bytes(data)


def _edited_json(edits, document):
    document = copy.deepcopy(document)
    for route, value in edits:
        parent, key, inner = None, None, document
        for place in route:
            if not isinstance(inner, dict | list) or not inner:
                break
            parent, key = inner, (list(inner) if isinstance(inner, dict) else range(len(inner)))[place % len(inner)]
            inner = parent[key]
        if parent is not None and value is _GONE:
            del parent[key]
        elif parent is not None:
            parent[key] = copy.deepcopy(value)
    return document


def _changed_keys(edits, keys):
    """Most keep their type, or few files would get as far as running."""
    changed = {}
    for place, choice, any_type in edits:
        key = list(keys)[place % len(keys)]
        values = [value for value in _KEY_VALUES if any_type or value is None or type(value) is type(keys[key])]
        changed[key] = values[choice % len(values)]
    return changed


def _few(apply, *parts):
    """Often just one edit, since few files get far with more."""
    edits = st.one_of(st.lists(st.tuples(*parts), min_size=1, max_size=size) for size in (1, 3))
    return edits.map(partial(partial, apply))


# f(data, within=None), where `within` keeps the damage to so many bytes at the start.
to_bytes = _few(
    _edited_bytes, _PLACES, st.sampled_from([*["replace"] * 7, "insert", "remove", "cut"]), st.sampled_from(_PIECES)
)
to_json = _few(_edited_json, st.lists(_PLACES, min_size=1, max_size=5), st.sampled_from(_JSON_VALUES))
# f(metadata) gives new values for some GGUF keys. None removes one.
to_keys = _few(_changed_keys, _PLACES, _PLACES, st.sampled_from([False, False, False, True]))


def replace(path, data):
    """As a new file, since the old one may still be mapped."""
    path.unlink(missing_ok=True)
    path.write_bytes(data)
    return path
