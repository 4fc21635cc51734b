"""The flat API against llama.h, mtmd.h and mtmd-helper.h of build 9222."""

import dataclasses
import inspect
import re

import pytest

import include_api as api
from pyllama.api import public_names
from tests.conformance import libllama, oracles
from tests.support.commands import ROOT

OURS = public_names()

# Output buffers become the return value. Most have one of the usual names.
USUAL_OUTPUTS = "buf dst tokens_out n_token_count_out n_tokens_output out_pos new_n_past"
OUTPUTS = {
    "llama_tokenize": "tokens",
    "llama_detokenize": "text",
    "llama_split_path": "split_path",
    "llama_split_prefix": "split_prefix",
    "llama_chat_builtin_templates": "output",
    "llama_log_get": "log_callback user_data",
    "mtmd_helper_bitmap_init_from_buf": "",
}
LENGTH = re.compile(r"size_t \w+|int32_t (n_tokens|n_logit_bias|text_len|length)(_max)?")
HANDLE = re.compile(r"(llama_(model|context|vocab|sampler|adapter_lora)|mtmd_(input_chunks|image_tokens)) \*")
OTHER_DEFAULTS = {"n_threads", "n_threads_batch", "swa_full"}
OTHER_STRUCTS = {
    *("llama_token_data", "llama_token_data_array", "llama_sampler"),  # each has a test of its own
    *("llama_sampler_data", "llama_model_tensor_buft_override"),  # pointers into ggml's C library
}


@pytest.fixture(scope="module")
def header():
    return libllama.header()


def is_left_out(name):
    """Whether docs/api.md lists it, perhaps by a pattern, under the heading "Left out"."""
    section = re.search(r"^#+ Left out$(.*?)(?=^#|\Z)", (ROOT / "docs/api.md").read_text(), re.DOTALL | re.MULTILINE)
    patterns = re.findall(r"`((?:llama|mtmd)_[\w*]+)`", section[1]) if section else []
    return any(re.fullmatch(pattern.replace("*", ".*"), name) for pattern in patterns)


def in_python(variables, outputs=()):
    """The names that remain of C's arguments or fields, where a pointer with its length is one sequence."""
    arrays = [each for each in variables if each.type.endswith("*") and not HANDLE.fullmatch(each.type)]

    def is_length(before, variable):
        belongs = before in arrays or variable.name in [f"n_{array.name}" for array in arrays]
        return belongs and LENGTH.fullmatch(" ".join(variable))

    pairs = zip([None, *variables], variables, strict=False)
    return [each.name for before, each in pairs if each.name not in outputs and not is_length(before, each)]


def field_names(struct):
    return [field.name for field in dataclasses.fields(struct)] if dataclasses.is_dataclass(struct) else None


def test_every_function_is_either_here_or_listed_as_left_out(header):
    current = [name for name, function in header.functions.items() if not function.is_deprecated]
    assert len(current) > 180
    assert [name for name in current if inspect.isfunction(OURS.get(name)) == is_left_out(name)] == []


def test_no_mtmd_function_is_made_up(header):
    ours = {name for name, value in OURS.items() if name.startswith("mtmd_") and inspect.isfunction(value)}
    assert len(ours) > 40
    assert ours <= header.functions.keys()


def test_arguments_have_the_same_names_and_order(header):
    shared = {name: function for name, function in header.functions.items() if name in OURS}
    ours = {name: list(inspect.signature(OURS[name]).parameters) for name in shared}
    assert ours == {
        name: in_python(function.arguments, OUTPUTS.get(name, USUAL_OUTPUTS).split())
        for name, function in shared.items()
    }


def test_every_constant_is_here(header):
    assert len(header.constants) > 100
    assert {name: OURS.get(name) for name in header.constants} == header.constants


def test_no_constant_differs_or_is_made_up(header):
    ours, theirs = {n: value for n, value in OURS.items() if n.isupper()}, header.ggml_constants | header.constants
    newer = "".join(
        (oracles.llama_cpp_source() / name).read_text() for name in ("include/llama.h", "ggml/include/ggml.h")
    )
    theirs = {name: int(value) for name, value in re.findall(r"^ +(\w+) += (\d+),", newer, re.MULTILINE)} | theirs
    assert ours == {name: theirs.get(name) for name in ours}


def test_structs_have_the_same_fields_in_the_same_order(header):
    structs = {n: fields for n, fields in header.structs.items() if n not in OTHER_STRUCTS and not is_left_out(n)}
    assert {name: field_names(OURS.get(name)) for name in structs} == {n: in_python(f) for n, f in structs.items()}
    assert [name for name in structs if "__slots__" not in vars(OURS[name])] == []


def test_token_data_is_parallel_arrays(header):
    columns = [field.name for field in header.structs["llama_token_data"]]
    data, size, *others = (field.name for field in header.structs["llama_token_data_array"])
    assert (data, field_names(api.llama_token_data_array)) == ("data", columns + others)
    assert getattr(api.llama_token_data_array([4, 5], [0, 0], [0, 0]), size) == 2


def test_a_sampler_of_callbacks_has_the_same_fields(header):
    given = [api.llama_sampler_i(apply=print), "state"]
    sampler = api.llama_sampler_init(*given)
    assert [getattr(sampler, field.name) for field in header.structs["llama_sampler"]] == given


def test_defaults_are_the_same_but_for_the_three_that_the_docs_name(header):
    functions = [name for name in header.functions if name.endswith(("_default_params", "_params_default"))]
    assert len(functions) == 5
    for function in functions:
        ours, theirs = dataclasses.asdict(OURS[function]()), libllama.ask(libllama.defaults, function)
        theirs = {name: value.decode() if isinstance(value, bytes) else value for name, value in theirs.items()}
        assert {name for name in ours if ours[name] != theirs[name]} <= OTHER_DEFAULTS, function
