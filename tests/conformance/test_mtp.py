import pytest

from tests.conformance.converter import llama_cpp_converter
from tests.conformance.record_mtp import llama_cpp_draft_logits
from tests.support import architectures, engine, mtp


@pytest.fixture(scope="module")
def convert():
    with llama_cpp_converter() as function:
        yield function


@pytest.mark.parametrize("name", mtp.NAMES)
def test_draft_logits_match_llama_cpp_on_the_files_of_both_converters(tmp_path, convert, name):
    checkpoint = architectures.write_checkpoint(tmp_path / name, name, architectures.recorded(name)[0])
    ours = architectures.converted(checkpoint)
    for path in (ours, convert(checkpoint, ours)):
        error = engine.relative_error(mtp.fresh_draft_logits(path), llama_cpp_draft_logits(path))
        print(f"\n{path.name}: drafts are {error:.1e} from llama.cpp's")
        assert error < 2e-3
