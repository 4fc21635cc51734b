from functools import cache

import pytest

from tests.support import architectures, encoder_models


@pytest.fixture(scope="session")
def file_of(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")

    @cache
    def get(name):
        if name in encoder_models.CONFIGS:
            return encoder_models.gguf(folder, name, "Q8_0")
        return architectures.gguf(folder, name, "Q8_0")

    return get
