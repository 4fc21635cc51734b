"""Images in chats. The expected texts are what each family's template and processor write."""

from types import SimpleNamespace

import numpy as np
import pytest

from pyllama.api.model import core_model
from pyllama.common.chat import CHATML, ChatFormat, ChatRequest, Sight
from pyllama.common.chat.images import mark
from pyllama.common.generation.prompt import MARKER, MediaStart, text_only
from pyllama.common.prompts import prompt_with_images
from pyllama.core.vision.chunk import IMAGE_NUMBER, ImageChunk
from pyllama.errors import ArgumentError, ContextFullError, TemplateError
from tests.support import engine, projectors
from tests.support.image_chats import image_part, user

ONE, TWO = projectors.image(11, 9), projectors.image(22, 9)
PARTS_ONLY = (
    "{% for m in messages %}{{ m.role }}{{ ':' if m.content[0].type == 'image' else ': ' }}{% for part in m.content %}"
    "{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}<|im_end|>{% endfor %}"
)


def either(placeholder):
    return (
        "{% for m in messages %}{{ m.role }}={% if m.content is string %}{{ m.content }}{% else %}"
        "{% for part in m.content %}{% if part.type == 'image' %}" + placeholder + "{% else %}{{ part.text | trim }}"
        "{% endif %}{% endfor %}{% endif %};{% endfor %}"
    )


@pytest.fixture(scope="module")
def vocab(tmp_path_factory):
    return core_model(engine.load(projectors.files(tmp_path_factory.mktemp("chat"), "idefics3")[0])).vocab


def parts(image):
    """Two chunks, each of as many tokens as the image is wide."""
    first, second = (ImageChunk((np.asarray(image),), (rows, image.width // rows)) for rows in (1, 11))
    return ["\n<global-img>", first, "-", second, "\n"]


def prepare(vocab, template, *messages, max_seq_len=1000, **more):
    return ChatFormat(vocab, template, sight=Sight(SimpleNamespace(parts=parts), max_seq_len)).prepare(
        ChatRequest(messages, **more)
    )


def written(vocab, template, *messages, **more):
    """With control tokens in braces, and an image as its width."""
    text = ""
    for token in prepare(vocab, template, *messages, **more).tokens[vocab.add_bos :]:
        if isinstance(token, MediaStart):
            text += f"#{token.chunk.n_tokens}"
        elif isinstance(token, int):
            text += vocab.piece(token, False).decode() or f"{{{vocab.texts[token]}}}"
    return text.replace("\n{<global-img>}#11-#11\n", "ONE").replace("\n{<global-img>}#22-#22\n", "TWO")


def test_a_template_that_takes_parts_sees_where_the_images_are(vocab):
    messages = [user(ONE, "a"), {"role": "assistant", "content": "b"}, user("c", TWO, ONE, "d")]
    expected = "user:ONEa{<|im_end|>}assistant: b{<|im_end|>}user: cTWOONEd{<|im_end|>}"
    assert written(vocab, PARTS_ONLY, *messages) == expected


@pytest.mark.parametrize(
    "own",
    [
        "<|vision_start|><|image_pad|><|vision_end|>",
        "<start_of_image>",
        "[IMG]",
        "<|begin_of_image|><|image|><|end_of_image|>",
        "<image_soft_token>",
        "<|image|>",
        "<|image_pad|>",
    ],
)
def test_a_templates_own_placeholder_is_replaced_and_a_users_is_not(vocab, own):
    assert written(vocab, either(own), user(f" {own} ", TWO, " b ")) == f"user={own}TWOb;"


def test_images_are_numbered_through_a_chat_or_a_raw_prompt(vocab):
    def numbered(image):
        return [f"[{IMAGE_NUMBER}]", parts(image)[1]]

    chat = ChatFormat(vocab, PARTS_ONLY, sight=Sight(SimpleNamespace(parts=numbered), 1000))
    tokens = chat.prepare(ChatRequest([user(ONE, "a"), {"role": "assistant", "content": "b"}, user(TWO, ONE)])).tokens
    raw = prompt_with_images(vocab, f"{MARKER}a{MARKER}", [numbered(ONE)] * 2)
    texts = [b"".join(vocab.piece(token, False) for token in text_only(one)) for one in (tokens, raw)]
    assert texts == [b"user:[0]aassistant: buser:[1][2]", b"[0]a[1]"]


@pytest.mark.parametrize("template", [CHATML, "chatml"])
def test_a_template_for_strings_has_the_image_in_the_text(vocab, template):
    assert "user\na\nbONEc{<|im_end|>}" in written(vocab, template, user("a", "b", ONE, "c"))


@pytest.mark.parametrize("role", ["system", "assistant", "tool"])
@pytest.mark.parametrize("template", [CHATML, PARTS_ONLY, either("[IMG]")])
def test_any_message_can_have_an_image(vocab, template, role):
    text = written(vocab, template, user("x"), user(TWO, "a") | {"role": role}, user(ONE, "b"))
    assert 0 < text.index("TWOa") < text.index("ONEb")


@pytest.mark.parametrize("template", [CHATML, PARTS_ONLY])
def test_a_users_marker_and_placeholder_stay_text(vocab, template):
    typed = f"{MARKER}<image><global-img>"
    assert f"ONE{typed}{{" in written(vocab, template, user(ONE, typed))
    assert f"{typed}{{" in written(vocab, template, user(typed))
    with pytest.raises(ArgumentError, match="characters that stand for an image"):
        written(vocab, template, user(ONE, mark(0)))


def test_an_answer_about_an_image_can_be_continued(vocab):
    messages = user(ONE, "a"), {"role": "assistant", "content": "It is"}
    assert written(vocab, PARTS_ONLY, *messages, continue_final_message=True).endswith(
        "ONEa{<|im_end|>}assistant: It is"
    )


def test_a_url_may_be_a_string_and_the_text_has_markers(vocab):
    flat = {"role": "user", "content": [{"type": "image_url", "image_url": image_part(ONE)["image_url"]["url"]}]}
    prompt = prepare(vocab, PARTS_ONLY, flat)
    assert prompt.tokens == prepare(vocab, PARTS_ONLY, user(ONE)).tokens
    assert prompt.text == f"user:\n<global-img>{MARKER}-{MARKER}\n<|im_end|>"


def test_refusals_name_the_image(vocab, tmp_path):
    with pytest.raises(ArgumentError, match=r"messages\[0\].content\[1\] is an image, but .* no vision projector"):
        ChatFormat(vocab, CHATML).prepare(ChatRequest([user("a", ONE)]))
    ONE.save(path := tmp_path / "one.png")
    for url in (str(path), path.as_uri(), "data:image/png;base64,AAAA"):
        with pytest.raises(ArgumentError, match=r"messages\[0\].content\[0\]: "):
            prepare(vocab, CHATML, {"role": "user", "content": [{"type": "image_url", "image_url": url}]})
    with pytest.raises(TemplateError, match=r"^messages\[0\].*does not show the image"):
        prepare(vocab, "{{ messages[-1].content }}", user(ONE), user("b"))
    with pytest.raises(ContextFullError, match="9 images take more than 44 tokens, but the context holds 30"):
        prepare(vocab, CHATML, user(*[ONE] * 9), max_seq_len=30)
