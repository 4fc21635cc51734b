import pytest

from tests.backends.test_encoder import BY_RULE
from tests.support import digests, probes

ANSWER = [[1, 2], list(range(100)), "text"]


@pytest.mark.parametrize("brief", [False, True])
def test_a_hash_that_does_not_match_shows_where_the_value_differs(monkeypatch, brief):
    recorded = probes.digest(ANSWER, brief)
    monkeypatch.setattr(digests, "recorded_answers", lambda: {recorded: recorded.kept()})
    with pytest.raises(AssertionError) as failure:
        assert {"ids": probes.digest([*ANSWER[:2], "other"], brief)} == {"ids": str(recorded)}
    assert "now:      [2] 'other'" in str(failure.value)
    assert ("recorded: [2] 'text'" in str(failure.value)) != brief
    assert "[1, 2]" not in str(failure.value)


def test_a_long_line_is_shown_where_it_differs(monkeypatch):
    recorded = probes.digest("x" * 1000 + "before")
    monkeypatch.setattr(digests, "recorded_answers", lambda: {recorded: recorded.kept()})
    _, old, new = digests.differences(probes.digest("x" * 1000 + "after"), str(recorded))
    assert old.endswith("xbefore'")
    assert new.endswith("xafter'")


def test_every_hash_that_a_test_compares_has_its_answer():
    encodings = digests.RECORDED / "encodings.json"  # the other encoders are held to an error, and not to bytes
    hashes = {probes.recorded("encodings")[label]["bytes"] for label in BY_RULE}
    hashes.update(*(digests.hashes_in(path) for path in digests.RECORDED.glob("*.json") if path != encodings))
    assert hashes == set(digests.recorded_answers()), "run python -m tests.support.digests"


def test_of_public_test_data_only_checksums_are_kept():
    hashes = [one for name, each in probes.recorded("tokenizers").items() if name.startswith("pre-") for one in each]
    hashes += [one for name, one in probes.recorded("vocabs").items() if name.startswith("public ")]
    assert {len(line) for one in hashes for line in digests.recorded_answers()[one]} == {4}
