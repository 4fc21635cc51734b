import json

import pytest

from tools.server import encoding

ENTRY = {"token": "é\u2028", "logprob": -0.5, "bytes": [1, 2], "top": None, "none": {}}


@pytest.mark.parametrize(
    "data",
    [
        {"tokens": list(range(50_000))},
        [{"index": 0, "embedding": [[0.25] * 9000] * 3}],
        {"a": [], "choices": [{"logprobs": [None, *[ENTRY] * 9000]}, {}], "b": True},
    ],
    ids=["flat", "rows", "uneven"],
)
def test_a_large_value_is_the_same_json_in_small_pieces(data, monkeypatch):
    assert encoding.event(data) == b"data: %b\n\n" % json.dumps(data, separators=(",", ":")).encode()
    pieces, encode = [], encoding._AS_UNICODE
    monkeypatch.setattr(encoding, "_AS_UNICODE", lambda part: pieces.append(encode(part)) or pieces[-1])
    assert json.loads(encoding.encoded(data)) == data
    assert encoding.is_large(data)
    assert max(map(len, pieces)) < 50_000
