"""Installs the package that docs/adding-a-model.md describes, from that page's own code."""

import re
import sys
import tomllib

import pytest

from pyllama.errors import UnsupportedError
from pyllama.models import find_architecture
from pyllama.models.llama import Llama
from tests.support import architectures, commands, engine, variants
from tests.support.architectures import EXACT, TOKENS

PAGE = (commands.ROOT / "docs/adding-a-model.md").read_text(encoding="utf-8")
CODE = dict(re.findall(r"^```(\w+)\n(.*?)^```", PAGE, re.DOTALL | re.MULTILINE))
[(GROUP, ENTRIES)] = tomllib.loads(CODE["toml"])["project"]["entry-points"].items()


@pytest.fixture
def install(tmp_path, monkeypatch):
    def write(entries):
        (tmp_path / "pyllama_arcee.py").write_text(CODE["python"])
        (info := tmp_path / "pyllama_arcee-1.dist-info").mkdir()
        (info / "METADATA").write_text("Metadata-Version: 2.1\nName: pyllama-arcee\nVersion: 1\n")
        (info / "entry_points.txt").write_text("\n".join([f"[{GROUP}]", *map(" = ".join, entries.items())]))
        monkeypatch.syspath_prepend(tmp_path)

    yield write
    sys.modules.pop("pyllama_arcee", None)


def test_the_added_model_converts_and_has_the_logits_of_transformers(tmp_path, install):
    checkpoint = variants.write_arcee(tmp_path / "arcee")
    with pytest.raises(UnsupportedError, match="ArceeForCausalLM"):
        architectures.converted(checkpoint)
    install(ENTRIES)
    logits = engine.logits_of(architectures.converted(checkpoint), TOKENS, **EXACT)
    assert engine.relative_error(logits[-1], variants.recorded("arcee")) < 1e-4


@pytest.mark.parametrize(
    ("entries", "cause"),
    [
        ({"mine": "pyllama_arcee:Arcee"}, "is not an Architecture whose name is 'mine'"),
        ({"mine": "pyllama_arcee:Matrix"}, "is not an Architecture"),
        ({"mine": "pyllama_arcee:Absent"}, "cannot be loaded from pyllama_arcee:Absent"),
        (ENTRIES, "and other packages add arcee$"),
    ],
)
def test_a_wrong_entry_is_named(install, entries, cause):
    install(entries)
    with pytest.raises(UnsupportedError, match=cause):
        find_architecture("mine")


def test_a_package_cannot_replace_an_architecture(install):
    install({"llama": "pyllama_arcee:Arcee"})
    assert find_architecture("llama") is Llama
