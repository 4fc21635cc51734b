"""Keeps a property of the form "it is refused, or it works" from passing because every input is refused."""

import os
from collections import defaultdict
from contextlib import contextmanager
from functools import wraps

# By test and topic, whether each input was accepted. The fuzz profile runs a test many times, and they add up.
_outcomes = defaultdict(lambda: defaultdict(list))


def _of_this_test():
    return _outcomes[os.environ["PYTEST_CURRENT_TEST"]]


def count(is_accepted, topic="inputs"):
    _of_this_test()[topic].append(is_accepted)


@contextmanager
def refusable(error, topic="inputs"):
    """Suppresses `error`. The input counts as accepted if the block, with its checks, runs to the end."""
    try:
        yield
    except error:
        count(False, topic)
    else:
        count(True, topic)


def accepts(share):
    """Goes above `given`. Any edit to the source may change what is drawn, so ask well under the usual share."""

    def decorate(test):
        @wraps(test)
        def run(*arguments, **fixtures):
            test(*arguments, **fixtures)
            assert _of_this_test(), "no input was counted"
            for topic, outcomes in _of_this_test().items():
                assert sum(outcomes) >= share * len(outcomes), f"{sum(outcomes)} of {len(outcomes)} {topic} accepted"

        return run

    return decorate
