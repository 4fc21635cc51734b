import re

import pytest

from tests.support import projectors
from tests.support.browser import Tab, chromium
from tests.support.relay import relaying
from tests.support.server import serving


@pytest.fixture(scope="session")
def smol_server(smol_path):
    with serving("-m", smol_path, "-a", "smol", "-c", 2048, "-np", 4, "--metrics") as server:
        yield server


@pytest.fixture(scope="session")
def tiny_server(tiny_path):
    """Its text is noise, but it is quick."""
    with serving("-m", tiny_path, "-a", "tiny", "-c", 256, "-np", 4, "-t", 1, "--metrics", "--embeddings") as server:
        yield server


@pytest.fixture(scope="session")
def vision_files(tmp_path_factory):
    """A tiny model and its projector, which gives an image up to ten chunks of four tokens."""
    return projectors.files(tmp_path_factory.mktemp("vision"), "idefics3")


@pytest.fixture(scope="session")
def vision_server(vision_files):
    """Its folder, for images and for slots, is `media` beside the model."""
    model, projector = vision_files
    (folder := model.with_name("media")).mkdir()
    flags = ("-c", 512, "-np", 2, "-t", 1, "--temp", 0, "--media-path", folder, "--slot-save-path", folder, "--metrics")
    with serving("-m", model, "-a", "vision", "--mmproj", projector, *flags) as server:
        yield server


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture(scope="module")
def shared_context(browser):
    return browser.new_context(permissions=["clipboard-read", "clipboard-write"])


@pytest.fixture
def relay(server):
    """`server` is each test module's own."""
    with relaying(server) as relay:
        yield relay


@pytest.fixture
def context(shared_context, relay):
    """No script may fail or break the policy, and nothing may be fetched from elsewhere."""
    faults = []
    listeners = {
        "weberror": lambda error: faults.append(error.error),
        "console": lambda line: re.search("Content Security Policy|Trusted", line.text) and faults.append(line.text),
        "request": lambda sent: sent.url.startswith("http://127.0.0.1:") or faults.append(sent.url),
    }
    for event, listener in listeners.items():
        shared_context.on(event, listener)
    yield shared_context
    for page in shared_context.pages:
        page.evaluate("try { localStorage.clear(); } catch {}")
        page.close()
    for event, listener in listeners.items():
        shared_context.remove_listener(event, listener)
    assert not faults


@pytest.fixture
def tab(context, relay):
    return Tab(context, relay)
