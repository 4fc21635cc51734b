import pytest

from tests.support import commands

TOOLS = ("cli", "completion", "server", "embedding", "perplexity", "imatrix", "tokenize")


@pytest.mark.parametrize(
    ("tool", "first", "second"),
    [
        *((tool, *pair) for tool in TOOLS for pair in (("-hf", "--hf-repo"), ("-m", "--model"), ("-hff", "-hff"))),
        *(("cli", flag, flag) for flag in ("-mm", "-md", "-hfd", "-f", "-sysf", "-jf", "--grammar-file")),
        ("server", "--chat-template-file", "--chat_template_file"),
        ("quantize", "--imatrix", "--imatrix"),
        ("convert", "--base", "--base-model-id"),
        ("bench", "-hff", "-hff"),
    ],
)
def test_a_second_input_is_refused(tool, first, second):
    line = commands.refusal_here(f"llama-{tool}", first, "test/one", f"{second}=test/two", "--offline")
    assert f"{second} is given twice, as 'test/one' and 'test/two'" in line


def test_the_same_input_and_other_flags_may_be_repeated(tiny_path):
    once = ("-m", tiny_path, "-p", "hi", "-n", 3, "--temp", 0)
    assert commands.output_here("llama-cli", "-m", tiny_path, "-n", 9, *once) == commands.output_here(
        "llama-cli", *once
    )
