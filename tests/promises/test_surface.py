import pytest

from tests.promises import snapshot, surface


@pytest.fixture(scope="module")
def today():
    return surface.today()


def test_every_promise_is_kept(today):
    assert [fault for part in snapshot.PARTS for fault in snapshot.broken(snapshot.read(part), today[part])] == []


def test_everything_public_is_promised(today):
    unrecorded = [fact for part in snapshot.PARTS for fact in snapshot.lacking(today[part], snapshot.read(part))]
    assert unrecorded == [], "run `python -m tests.promises.record`, and commit the snapshot"


def described(function):
    return {"f": ["function"], **dict(surface.parameters("f", function))}


@pytest.mark.parametrize(
    ("later", "is_compatible"),
    [
        (lambda a, b=1, *, c=2: 0, True),
        (lambda a, b=1, d=3, *, e=4, c=2: 0, True),
        (lambda a=0, b=1, c=2: 0, True),
        (lambda a, b=1: 0, False),
        (lambda x, b=1, *, c=2: 0, False),
        (lambda a, d=3, b=1, *, c=2: 0, False),
        (lambda a, b=2, *, c=2: 0, False),
        (lambda a, b, *, c=2: 0, False),
        (lambda a, *, b=1, c=2: 0, False),
        (lambda a, b=1, /, *, c=2: 0, False),
        (lambda a, b=1, *, c=2, d: 0, False),
    ],
)
def test_only_a_change_that_breaks_a_caller_breaks_a_promise(later, is_compatible):
    assert (snapshot.broken(described(lambda a, b=1, *, c=2: 0), described(later)) == []) == is_compatible
