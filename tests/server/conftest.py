import pytest

from tests.support import projectors
from tests.support.server import serving


@pytest.fixture(scope="session")
def smol_server(smol_path):
    with serving("-m", smol_path, "-a", "smol", "-c", 2048, "-np", 4, "--metrics") as server:
        yield server


@pytest.fixture(scope="session")
def tiny_server(tiny_path):
    """Its text is noise, but it is quick."""
    with serving("-m", tiny_path, "-a", "tiny", "-c", 256, "-np", 4, "-t", 1, "--metrics") as server:
        yield server


@pytest.fixture(scope="session")
def seeing_files(tmp_path_factory):
    """A tiny model and its projector, which gives a picture up to ten chunks of four tokens."""
    return projectors.files(tmp_path_factory.mktemp("seeing"), "idefics3")


@pytest.fixture(scope="session")
def seeing_server(seeing_files):
    """Its folder, for pictures and for slots, is `media` beside the model."""
    model, projector = seeing_files
    (folder := model.with_name("media")).mkdir()
    flags = ("-c", 512, "-np", 2, "-t", 1, "--temp", 0, "--media-path", folder, "--slot-save-path", folder, "--metrics")
    with serving("-m", model, "-a", "seeing", "--mmproj", projector, *flags) as server:
        yield server
