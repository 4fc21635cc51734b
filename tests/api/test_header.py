import re
import runpy

import include_api
import pyllama
from pyllama.api import public_names
from pyllama.common import llama
from tests.support import commands, engine
from tests.support.commands import ROOT


def test_the_header_and_the_package_export_every_public_name():
    classes = [name for name in vars(llama) if name[0].isupper()]
    assert "Llama" in classes
    listed = {name: value for name, value in vars(include_api).items() if not name.startswith("_")}
    assert listed == public_names() == {name: getattr(pyllama, name) for name in set(pyllama.__all__) - set(classes)}
    assert all(getattr(pyllama, name) is getattr(llama, name) and name in pyllama.__all__ for name in classes)


def test_the_docs_name_every_function():
    page = "".join(path.read_text() for path in (ROOT / "docs").glob("*.md"))
    names = [name for name in public_names() if name.startswith(("llama_", "mtmd_"))]
    assert [name for name in names if not re.search(rf"`{name}\b", page)] == []


def test_nothing_in_the_package_imports_the_header():
    sources = list((ROOT / "pyllama").rglob("*.py"))
    assert sources
    assert [path for path in sources if "include_api" in path.read_text()] == []


def test_every_module_is_installed(monkeypatch):
    asked = {}
    monkeypatch.chdir(ROOT)
    monkeypatch.setattr("setuptools.setup", asked.update)
    runpy.run_path("setup.py")
    assert set(asked["packages"]) == {
        ".".join((package, *path.parent.relative_to(ROOT / folder).parts))
        for folder, package in (("pyllama", "pyllama"), ("tools", "pyllama_tools"))
        for path in (ROOT / folder).rglob("*.py")
    }


def test_a_warm_start_imports_nothing_slow(tiny_path):
    source = """
        import sys
        from pyllama_tools.cli.main import main
        main(["-m", sys.argv[1], "-p", "hi", "-n", "0"])
        print(sorted({"numba", "gguf", "huggingface_hub", "rich", "prompt_toolkit", "torch"} & sys.modules.keys()))
    """
    commands.script(source, tiny_path)
    assert commands.script(source, tiny_path).stdout.strip() == b"[]"


def test_what_a_model_says_of_itself(smol):
    api = include_api
    sizes = (api.llama_model_n_embd, api.llama_model_n_layer, api.llama_model_n_head, api.llama_model_n_head_kv)
    assert [size(smol) for size in sizes] == [576, 30, 9, 3]
    assert (api.llama_model_n_params(smol), api.llama_model_size(smol)) == (134_515_008, 143_025_408)
    assert api.llama_model_desc(smol) == "llama 135M Q8_0"
    assert api.llama_model_meta_val_str(smol, "llama.rope.freq_base") == "100000.000000"
    assert api.llama_model_meta_val_str(smol, "tokenizer.ggml.add_bos_token") == "false"
    assert api.llama_model_meta_key_by_index(smol, 0) == "general.architecture"
    absent = api.llama_model_meta_val_str(smol, "nothing"), api.llama_model_chat_template(smol, "tool_use")
    assert absent == (None, api.llama_model_meta_key_by_index(smol, api.llama_model_meta_count(smol)))
    assert api.llama_n_ctx(engine.context(smol, n_ctx=0)) == api.llama_model_n_ctx_train(smol) == 8192
