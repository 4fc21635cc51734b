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
    def write(entries, code=CODE["python"]):
        (tmp_path / "pyllama_helium.py").write_text(code)
        (info := tmp_path / "pyllama_helium-1.dist-info").mkdir()
        (info / "METADATA").write_text("Metadata-Version: 2.1\nName: pyllama-helium\nVersion: 1\n")
        (info / "entry_points.txt").write_text("\n".join([f"[{GROUP}]", *map(" = ".join, entries.items())]))
        monkeypatch.syspath_prepend(tmp_path)

    yield write
    sys.modules.pop("pyllama_helium", None)


def test_the_added_model_converts_and_has_the_logits_of_transformers(tmp_path, install):
    checkpoint = variants.write_helium(tmp_path / "helium")
    with pytest.raises(UnsupportedError, match="HeliumForCausalLM"):
        architectures.converted(checkpoint)
    install(ENTRIES)
    logits = engine.logits_of(architectures.converted(checkpoint), TOKENS, **EXACT)
    assert engine.relative_error(logits[-1], variants.recorded("helium")) < 1e-4


@pytest.mark.parametrize("name", ["Arcee", "Afm"])
def test_the_package_that_the_first_release_described_still_works(tmp_path, install, name):
    """Under its own name the built-in architecture serves, and under another its own code does."""
    code = (commands.ROOT / "tests/support/released_arcee.py").read_text(encoding="utf-8")
    install(
        {name.lower(): f"pyllama_helium:{name}"}, code.replace("Arcee", name).replace('"arcee"', repr(name.lower()))
    )
    checkpoint = variants.write_arcee(tmp_path / "arcee", f"{name}ForCausalLM")
    logits = engine.logits_of(architectures.converted(checkpoint), TOKENS, **EXACT)
    assert engine.relative_error(logits[-1], variants.recorded("arcee")) < 1e-4


@pytest.mark.parametrize(
    ("entries", "cause"),
    [
        ({"mine": "pyllama_helium:Helium"}, "is not an Architecture whose name is 'mine'"),
        ({"mine": "pyllama_helium:Matrix"}, "is not an Architecture"),
        ({"mine": "pyllama_helium:Absent"}, "cannot be loaded from pyllama_helium:Absent"),
        (ENTRIES, "and other packages add helium$"),
    ],
)
def test_a_wrong_entry_is_named(install, entries, cause):
    install(entries)
    with pytest.raises(UnsupportedError, match=cause):
        find_architecture("mine")


def test_a_package_cannot_replace_an_architecture(install):
    install({"llama": "pyllama_helium:Helium"})
    assert find_architecture("llama") is Llama
