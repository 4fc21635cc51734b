import pytest

import include_api as api
from tests.support import chats, commands, probes, tiny

HELLO = [api.llama_chat_message("user", b"hello")]


def test_the_built_in_formats_match_llama_cpp():
    def texts(name):
        given = [[api.llama_chat_message(*message) for message in chat] for chat in [[], *chats.ROLE_CHATS]]
        return [api.llama_chat_apply_template(name, chat, add) for chat in given for add in (False, True)]

    digests = {name: probes.digest(texts(name)) for name in api.llama_chat_builtin_templates()}
    recorded = probes.recorded("builtin_templates")
    recorded = recorded | {name: recorded[older] for name, older in chats.NEWER_NAMES.items()}
    assert list(digests.items()) == sorted(recorded.items())


@pytest.mark.parametrize("template", [None, "chatml", b"chatml", tiny.TEMPLATE])
def test_a_template_is_a_name_or_is_recognized(template):
    assert api.llama_chat_apply_template(template, HELLO, False) == "<|im_start|>user\nhello<|im_end|>\n"


def test_bad_input_is_refused():
    with pytest.raises(api.TemplateError, match="zephyr"):
        api.llama_chat_apply_template("{{ messages }}", HELLO, True)
    for chat in ([{"role": "user", "content": "hello"}], [api.llama_chat_message("user", None)], None):
        with pytest.raises(api.ArgumentError):
            api.llama_chat_apply_template(None, chat, True)


def test_jinja_is_not_imported_until_a_template_needs_it():
    source = "import sys, include_api, pyllama.common.chat; print({'jinja2', 'llguidance'} & sys.modules.keys())"
    assert commands.script(source).stdout.strip() == b"set()"
