"""Hashes that stand for long answers in tests/recorded, and what shows the difference when one does not match.

answers.json.xz has the lines of the answer behind each hash. It only explains a failure, and decides none.
Of an answer to public test data it has only a checksum a line, which finds the place and repeats none of the data.
`python -m tests.support.digests` renews it from the tests, with just those answers whose hash is the recorded one.
"""

import difflib
import hashlib
import json
import lzma
import re
import sys
import zlib
from functools import cache
from itertools import islice
from os.path import commonprefix
from pathlib import Path

import pytest

RECORDED = Path(__file__).parents[1] / "recorded"
ANSWERS = RECORDED / "answers.json.xz"
_PIECE, _RUN, _WIDTH = 512, 12, 100  # the bytes, numbers and characters that make a line
_TESTS = """
    api/test_chat.py backends/test_encoder.py convert/test_quantization_mix.py convert/test_vocabulary.py
    core/test_samplers.py core/test_sampling.py core/test_tokenizer.py core/test_vocab_kinds.py
"""


class Digest(str):
    """A hash that remembers its value. A `brief` one is kept as a checksum a line, and not in full."""

    def __new__(cls, value, brief=False):
        self = super().__new__(cls, hashlib.sha256(repr(value).encode()).hexdigest()[:12])
        self.value, self.brief = value, brief
        return self

    def kept(self):
        lines = list(_lines(self.value))
        return [f"{zlib.crc32(line.encode()) & 0xFFFF:04x}" for line in lines] if self.brief else lines

    def difference(self, recorded):
        if (expected := recorded_answers().get(recorded)) is None:
            start = [_excerpt(line, []) for line in islice(_lines(self.value), 20)]
            return [f"{ANSWERS.name} lacks {recorded}. The value is now:", *start]
        now, found = list(_lines(self.value)), []
        for kind, start, stop, first, last in difflib.SequenceMatcher(None, expected, self.kept()).get_opcodes():
            if kind != "equal":
                old, new = expected[start:stop][:2], now[first:last][:2]
                found += [f"recorded: {'a line with checksum ' * self.brief}{_excerpt(line, new)}" for line in old]
                found += [f"now:      {_excerpt(line, old)}" for line in new]
        return found[:24]


def _excerpt(line, others):
    """Of a long line: its place, and the part where it departs from the closest of the others."""
    alike = max((len(commonprefix([line, other])) for other in others), default=0)  # noqa: RUF071
    return line[: 2 * _WIDTH] if alike < _WIDTH else f"{line[:20]}...{line[alike - 40 : alike + _WIDTH]}"


def _lines(value, place=""):
    """Each begins with its place in the value."""
    if isinstance(value, bytes) and len(value) > _PIECE:
        for at in range(0, len(value), _PIECE):
            yield f"{place}[{at}:{at + _PIECE}] {value[at : at + _PIECE].hex()}"
    elif isinstance(value, dict):
        for key, inner in value.items():
            yield from _lines(inner, f"{place}[{key!r}]")
    elif not isinstance(value, list | tuple) or len(repr(value)) <= _WIDTH:
        yield f"{place} {value!r}"
    elif all(isinstance(inner, int) for inner in value):
        yield from (f"{place}[{at}:] {value[at : at + _RUN]}" for at in range(0, len(value), _RUN))
    else:
        for at, inner in enumerate(value):
            yield from _lines(inner, f"{place}[{at}]")


@cache
def recorded_answers():
    return json.loads(lzma.decompress(ANSWERS.read_bytes()))


def differences(ours, recorded, place=""):
    """For each Digest within `ours` that is not the hash at the same place in `recorded`."""
    if isinstance(ours, Digest) and ours != recorded:
        yield f"{place} hashes to {ours}, and not to {recorded}".strip()
        yield from ours.difference(recorded)
    elif isinstance(ours, dict) and isinstance(recorded, dict):
        for key in filter(recorded.__contains__, ours):
            yield from differences(ours[key], recorded[key], f"{place}[{key!r}]")
    elif isinstance(ours, list | tuple) and isinstance(recorded, list | tuple):
        for at, pair in enumerate(zip(ours, recorded, strict=False)):
            yield from differences(*pair, f"{place}[{at}]")


def hashes_in(path):
    return set(re.findall(r'"([0-9a-f]{12})"', path.read_text("utf-8")))


def main():
    from tests.support import probes

    hashes = {one for path in RECORDED.glob("*.json") for one in hashes_in(path)}
    answers, digest = {}, probes.digest

    def keeping(*arguments, **keywords):
        if (made := digest(*arguments, **keywords)) in hashes:
            answers[made] = made.kept()
        return made

    probes.digest = keeping
    if pytest.main(["-q", "--forbid-skips", *(str(RECORDED.parent / path) for path in _TESTS.split())]):
        sys.exit("Nothing was written, because the tests did not pass.")
    ANSWERS.write_bytes(lzma.compress(json.dumps(answers).encode(), preset=9))


if __name__ == "__main__":
    main()
