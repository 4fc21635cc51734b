import pytest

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
