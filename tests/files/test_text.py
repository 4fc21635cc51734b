import pytest

from pyllama.errors import ArgumentError
from pyllama.files import decode_text

TEXTS = ["Привет", "Привет, мир!\r\n", "你好，世界。", "一二三。", "你好。", "　　开始。", "Hello", "مرحبا", "Γειά σου"]


@pytest.mark.parametrize("text", TEXTS)
def test_utf8_and_any_encoding_with_a_mark_give_the_text(text):
    assert decode_text(text.encode(), "f") == text
    for encoding in ("utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"):
        assert decode_text(f"\ufeff{text}".encode(encoding), "f") == text


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-32-le"])
@pytest.mark.parametrize("text", TEXTS)
def test_utf16_without_a_mark_is_refused(text, encoding):
    with pytest.raises(ArgumentError, match=r"^notes\.txt .* lacks a byte order mark"):
        decode_text(text.encode(encoding), "notes.txt")


@pytest.mark.parametrize("text", ["", "\x1b[1mbold\x1b[0m\a\f", "word " * 40 + "\0\x01"])
def test_a_log_or_a_stray_control_character_is_text(text):
    assert decode_text(text.encode(), "f") == text


def test_a_mark_vouches_for_any_characters():
    assert decode_text("\0\x01".encode("utf-8-sig"), "f") == "\0\x01"
