"""The time and memory that images may take, with the limits made small."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

from pyllama.common.chat.images import ImageSource
from pyllama.common.generation import GenerationParams, Job, image_cache
from pyllama.common.generation.prompt import prompt_of
from pyllama.core.vision.chunk import ImageChunk
from pyllama.errors import ArgumentError
from tests.support import projectors
from tests.support.image_chats import image_part
from tools.server import images
from tools.server.call import run_in_thread
from tools.server.errors import HttpError

URLS = [image_part(projectors.image(*size))["image_url"]["url"] for size in ((10, 10), (20, 5), (25, 4))]
NBYTES = 300  # of each


def prepared(work):
    with ThreadPoolExecutor(1) as thread:  # the browser's tests may leave a loop running in this one
        return thread.submit(asyncio.run, run_in_thread(work)).result()


@pytest.fixture
def decoders():
    """The thread's name, for each image that was decoded."""
    return []


@pytest.fixture
def gate(decoders, monkeypatch):
    monkeypatch.setattr(image_cache, "MAX_BYTES", 2 * NBYTES)

    def parts(image):
        decoders.append(threading.current_thread().name)
        return [ImageChunk((np.asarray(image),), (1, 1))]

    return images.ImageGate(image_cache.ImageCache(SimpleNamespace(parts=parts)), None)


def see(gate, *numbers, client=""):
    sources = [ImageSource(URLS[number], f"part {at}") for at, number in enumerate(numbers)]
    return prepared(lambda: images.RequestImages(gate, client, 1000).all_parts(sources))


def test_images_are_decoded_in_the_slow_queue_and_the_latest_are_kept(gate, decoders):
    see(gate, 0, 1, 0, 2, 0)
    assert decoders == ["pyllama-prepare-bulk_0"] * 3
    see(gate, 1)
    assert len(decoders) == 4
    see(gate, 1, client="another")
    assert len(decoders) == 5


@pytest.mark.parametrize(("limit", "value"), [("MAX_PIXELS", 200), ("MAX_HELD_BYTES", 2 * NBYTES)])
def test_a_request_is_refused_at_the_image_that_passes_a_limit(gate, monkeypatch, limit, value):
    monkeypatch.setattr(images, limit, value)
    see(gate, 0, 1)
    with pytest.raises(ArgumentError, match=r"^part 2: the images of a request can"):
        see(gate, 0, 1, 2, 0)


def test_too_many_pixels_are_refused_before_any_is_decoded(gate, decoders, monkeypatch):
    monkeypatch.setattr(images, "MAX_PIXELS", 200)
    with pytest.raises(ArgumentError, match="200 pixels in all"):
        see(gate, 0, 1, 2)
    assert decoders == []


def test_the_queue_holds_only_so_many_pixels_until_a_job_ends(gate, monkeypatch):
    def admitted(number):
        prompt = prompt_of(see(gate, number)[0])
        job = Job(prompt, GenerationParams(), None, None, 10, 0)
        prepared(lambda: gate.admit([job], [prompt]))
        return job

    monkeypatch.setattr(images, "MAX_HELD_BYTES", 2 * NBYTES)
    jobs = [admitted(0), admitted(1), admitted(0)]  # equal images share their pixels
    with pytest.raises(HttpError, match="the queue is full") as refused:
        admitted(2)
    assert refused.value.status == 503
    jobs[1].cancel()
    admitted(2)
