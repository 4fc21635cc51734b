"""Asks llama.cpp build 9222 for its built-in chat formats, and rewrites tests/recorded/builtin_templates.json."""

import ctypes
import json

from tests.conformance import libllama
from tests.support import chats, probes


def builtin_names():
    names = (ctypes.c_char_p * 256)()
    return [name.decode() for name in names[: libllama._call("llama_chat_builtin_templates", names, len(names))]]


def applied(template, conversations):
    """Each chat without and with the assistant's start. None if the template is not recognized."""
    texts, output = [], ctypes.create_string_buffer(1 << 14)
    for chat in conversations:
        messages = (ctypes.c_char_p * (2 * len(chat)))(*(text.encode() for message in chat for text in message))
        for add in (False, True):
            size = libllama._call(
                "llama_chat_apply_template", template.encode(), messages, len(chat), add, output, 1 << 14
            )
            if size < 0:
                return None
            texts.append(output.raw[:size].decode())
    return texts


def main():
    names = libllama.ask(builtin_names)
    answers = {name: probes.digest(libllama.ask(applied, name, [[], *chats.ROLE_CHATS])) for name in names}
    (probes.RECORDED / "builtin_templates.json").write_text(json.dumps(answers, indent=0) + "\n")


if __name__ == "__main__":
    main()
