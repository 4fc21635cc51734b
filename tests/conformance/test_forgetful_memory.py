"""The memory functions of models with windows or recurrent states, against llama.cpp's."""

import llama_cpp
import pytest

import include_api as api
from tests.conformance.test_memory import Theirs
from tests.support import architectures, engine
from tests.support.architectures import CASES, EXACT, TOKENS

SHIFTS_ONLY_THERE = {
    "glm5-next": "its indexer's entries are of groups of tokens, which a shift would part",
    "smallthinker": "llama.cpp's window is always 4,096, so it has dropped no cell",
}


def _answers(library, memory, decode_all, has_states):
    """What the memory functions say along the way, and then some logits."""
    said = []

    def call(name, *arguments):
        said.append((name, arguments, getattr(library, f"llama_memory_{name}")(memory, *arguments)))

    decode_all(TOKENS[:60])
    call("seq_rm", 0, 50, -1)
    call("seq_rm", 0, 70, -1)
    call("seq_pos_max", 0)
    if has_states:
        call("seq_pos_min", 0)
        call("seq_rm", 0, 4, 24)
        call("seq_add", 0, 24, -1, -20)
        call("seq_pos_max", 0)
    logits = decode_all(TOKENS[60:70])
    call("seq_rm", 0, -1, -1)
    call("seq_pos_min", 0)
    return said, logits


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if not case.unlike_llama_cpp])
def test_removal_and_shifting_match(tmp_path, name):
    path = architectures.gguf(tmp_path, name)
    model = engine.load(path)
    has_states = api.llama_model_is_recurrent(model) or api.llama_model_is_hybrid(model)
    if not has_states and not api.llama_model_n_swa(model):
        pytest.skip("it keeps every cell")
    settings = EXACT | {"n_ctx": 1024, "n_ubatch": 64, "swa_full": False}
    # llama.cpp's flash attention rounds to F16, which is enough for a router or an indexer to choose otherwise.
    theirs = Theirs(path, flash_attn_type=llama_cpp.LLAMA_FLASH_ATTN_TYPE_DISABLED, **settings)
    ours = engine.context(model, **settings)
    memory, can_shift = api.llama_get_memory(ours), llama_cpp.llama_memory_can_shift(theirs.memory)
    if name in SHIFTS_ONLY_THERE:
        assert (api.llama_memory_can_shift(memory), can_shift) == (False, True)
        can_shift = False
    elif not has_states:  # llama.cpp also refuses to shift keys under M-RoPE
        assert api.llama_memory_can_shift(memory) == can_shift
    expected, their_logits = _answers(llama_cpp, theirs.memory, theirs.decode_all, has_states and can_shift)
    said, logits = _answers(api, memory, lambda tokens: engine.decode_all(ours, tokens), has_states and can_shift)
    assert said == expected
    error = engine.relative_error(logits, their_logits)
    print(f"\n{name}: {error:.1e} from llama.cpp")
    assert error < 2e-3
