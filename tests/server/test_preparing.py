"""What a large request costs before it reaches the engine."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import pydantic
import pytest

from tools.server.call import run_in_thread, use_slow_queue
from tools.server.routes.chat import ChatFields
from tools.server.routes.responses.request import ResponsesFields
from tools.server.routes.tokens import DetokenizeFields


@pytest.mark.parametrize(
    ("kind", "data"),
    [
        (ChatFields, {"messages": [1] * 100}),
        (ChatFields, {"messages": [], "lora": [{}] * 100}),
        (ChatFields, {"messages": [], "logit_bias": [1] * 100}),
        (ResponsesFields, {"metadata": dict.fromkeys(map(str, range(100)), 1)}),
        (DetokenizeFields, {"tokens": ["a"] * 100}),
    ],
)
def test_many_wrong_items_make_few_errors(kind, data):
    with pytest.raises(pydantic.ValidationError) as refused:
        kind.model_validate(data)
    assert refused.value.error_count() <= 2


def test_ordinary_work_does_not_wait_for_what_is_kept_apart():
    served = threading.Event()

    async def large():
        use_slow_queue()
        return await run_in_thread(lambda: served.wait(20))

    async def all_at_once():
        return await asyncio.gather(large(), large(), large(), run_in_thread(served.set))

    with ThreadPoolExecutor(1) as thread:  # the browser's tests may leave a loop running in this one
        assert thread.submit(asyncio.run, all_at_once()).result() == [True, True, True, None]
