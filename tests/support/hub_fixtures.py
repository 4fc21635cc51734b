"""A loopback hub with empty caches, for this process and for commands."""

import huggingface_hub as hf
import pytest

from pyllama.common.hub import transfer
from pyllama.common.hub.locate import HubOptions
from pyllama.files import cache_folder
from tests.support import hub_server

ONLINE, OFFLINE = HubOptions(), HubOptions(offline=True)


def files_of(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(name="hub")
def hub_fixture(tmp_path, monkeypatch):
    (tmp_path / "cache").mkdir()
    (cache_folder() / "kernels").mkdir(parents=True, exist_ok=True)
    (tmp_path / "cache/kernels").symlink_to(cache_folder() / "kernels")
    with hub_server.running({}) as hub:
        folders = {"HF_HOME": "home", "HF_HUB_CACHE": "hub", "PYLLAMA_CACHE": "cache", "LLAMA_CACHE": "llama.cpp"}
        for name, folder in folders.items():
            monkeypatch.setenv(name, str(tmp_path / folder))
        monkeypatch.setenv("HF_ENDPOINT", hub.address)
        monkeypatch.setenv("HF_TOKEN", "")
        constants = {  # huggingface_hub reads the variables only when it is imported
            "ENDPOINT": hub.address,
            "HUGGINGFACE_CO_URL_TEMPLATE": hub.address + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "hub"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_XET": False,
        }
        for name, value in constants.items():
            monkeypatch.setattr(hf.constants, name, value)
        monkeypatch.setattr(transfer, "_RETRY_SECONDS", (0,))
        yield hub
