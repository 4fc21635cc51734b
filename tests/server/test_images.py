"""Images on each route. Expected replies are those of the Llama class, which is checked against transformers."""

import base64
from concurrent.futures import ThreadPoolExecutor

import anthropic
import openai
import pytest

from pyllama import Llama
from pyllama.files import cache_folder
from tests.support import commands, projectors
from tests.support.image_chats import image_part, user
from tests.support.server import serving

ONE, TWO = projectors.image(131, 60), projectors.image(40, 40)
CHAT = "/v1/chat/completions"
CALL = {"role": "assistant", "tool_calls": [{"id": "a", "function": {"name": "look", "arguments": "{}"}}]}
RESULT = {"role": "tool", "name": "look"}
USE = {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "look", "input": {}}]}


def url(image):
    return image_part(image)["image_url"]["url"]


def encoded(image):
    return url(image).partition(",")[2]


def at(address):
    return [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": address}}]}]


def for_responses(*parts):
    return [
        {"type": "input_text", "text": part}
        if isinstance(part, str)
        else {"type": "input_image", "image_url": url(part), "detail": "auto"}
        for part in parts
    ]


def for_messages(*parts):
    return [
        {"type": "text", "text": part}
        if isinstance(part, str)
        else {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": encoded(part)}}
        for part in parts
    ]


def answer(llm, messages):
    """The reply's text, and the count of the prompt's tokens."""
    reply = llm.create_chat_completion(messages, temperature=0, max_tokens=10)
    return reply["choices"][0]["message"]["content"], reply["usage"]["prompt_tokens"]


def served(server, messages):
    reply = server.openai().chat.completions.create(model="any", messages=messages, max_tokens=10, temperature=0)
    return reply.choices[0].message.content, reply.usage.prompt_tokens


@pytest.fixture(scope="module")
def llm(vision_files):
    return Llama(vision_files[0], mmproj_path=vision_files[1], n_ctx=512)


@pytest.fixture
def server(vision_server):
    return vision_server


@pytest.fixture
def primed(server, llm):
    """A chat's answer, and then how many tokens the very same prompt would now take from the cache."""

    def prime(chat):
        text, count = answer(llm, chat)
        assert served(server, chat) == (text, count)
        return text, count, count - 1

    return prime


def test_chats_see_their_images_in_order_at_once_and_streamed(server, llm):
    def logprobs(reply):
        return [entry["logprob"] for entry in reply["choices"][0]["logprobs"]["content"]]

    chats = [[user(ONE, "Hi", TWO)], [user(TWO, "Hi", ONE)], [user("Hi")]]
    fields = {"temperature": 0, "max_tokens": 3, "logprobs": True}
    expected = [logprobs(llm.create_chat_completion(chat, **fields)) for chat in chats]
    assert expected[0] != pytest.approx(expected[1], abs=1e-4)
    with ThreadPoolExecutor(3) as clients:
        replies = list(clients.map(lambda chat: server.post(CHAT, messages=chat, **fields), chats))
    assert list(map(logprobs, replies)) == [pytest.approx(one, abs=1e-4) for one in expected]
    *chunks, last = server.openai().chat.completions.create(
        model="any", messages=chats[0], max_tokens=10, stream=True, stream_options={"include_usage": True}
    )
    text = "".join(one.choices[0].delta.content or "" for one in chunks)
    assert (text, last.usage.prompt_tokens) == answer(llm, chats[0])
    assert last.usage.prompt_tokens > replies[2]["usage"]["prompt_tokens"] + 17 * 4


def test_responses_take_images_in_messages_outputs_and_earlier_responses(server, primed):
    responses = server.openai().responses

    def check(chat, items, **more):
        expected, reply = primed(chat), responses.create(model="any", input=items, max_output_tokens=10, **more)
        assert (reply.output_text, reply.usage.input_tokens, reply.usage.input_tokens_details.cached_tokens) == expected
        assert responses.input_tokens.count(input=items, **more).input_tokens == reply.usage.input_tokens
        return reply

    chat = [user("a", "b", ONE, "c")]
    first = check(chat, [{"role": "user", "content": for_responses("a", "b", ONE, "c")}])
    chat += [{"role": "assistant", "content": first.output_text}, user("More")]
    check(chat, "More", previous_response_id=first.id)
    call = {"type": "function_call", "call_id": "a", "name": "look", "arguments": "{}"}
    output = {"type": "function_call_output", "call_id": "a", "output": for_responses("Here", TWO)}
    check([user("Hi"), CALL, user("Here", TWO) | RESULT], [{"role": "user", "content": "Hi"}, call, output])


def test_truncation_drops_turns_whose_images_do_not_fit(server):
    turn = [{"role": "user", "content": for_responses(TWO)}, {"role": "assistant", "content": "Yes"}]
    fields = {"input": [*turn * 20, {"role": "user", "content": "Hi"}], "max_output_tokens": 1}
    error = server.refusal("/v1/responses", **fields)
    assert (error["code"], error["param"]) == ("context_length_exceeded", "input")
    assert 400 < server.post("/v1/responses", **fields, truncation="auto")["usage"]["input_tokens"] < 512


def test_messages_take_images_in_turns_and_tool_results(server, primed):
    client = server.anthropic().messages

    def check(chat, *messages):
        expected, reply = primed(chat), client.create(model="any", messages=messages, max_tokens=10)
        cached = reply.usage.cache_read_input_tokens
        assert (reply.content[0].text, reply.usage.input_tokens + cached, cached) == expected
        assert client.count_tokens(model="any", messages=messages).input_tokens == expected[1]

    check([user(ONE, "a", "b", TWO)], {"role": "user", "content": for_messages(ONE, "a", "b", TWO)})
    result = {"type": "tool_result", "tool_use_id": "a", "content": for_messages(ONE, "Here"), "is_error": True}
    chat = [user("Hi"), CALL, user("Error: ", ONE, "Here") | RESULT]
    check(chat, user("Hi"), USE, {"role": "user", "content": [result]})


def test_a_templates_text_has_a_marker_for_each_image_and_completes_as_the_chat(server, llm):
    chat, marker = [user(ONE, "Hi", TWO)], server.get("/props")["media_marker"]
    text = server.post("/apply-template", messages=chat)["prompt"]
    assert f"user\n{marker}Hi{marker}<|im_end|>" in text
    prompt = {"prompt_string": text, "multimodal_data": [encoded(ONE), encoded(TWO)]}
    plain, reply = server.post("/completion", prompt=["a", prompt], n_predict=10)
    assert (reply["content"], reply["tokens_evaluated"]) == answer(llm, chat)
    assert (plain["prompt"].count(marker), reply["prompt"].count(marker)) == (0, 17)
    events = server.events("/completion", prompt=prompt, n_predict=10, return_progress=True)
    assert "".join(event["content"] for event in events) == reply["content"]


def test_the_server_says_whether_it_sees(server, tiny_server):
    for one, sees in ((server, True), (tiny_server, False)):
        assert one.get("/props")["modalities"] == {"vision": sees, "audio": False}
        assert one.get("/v1/models")["models"][0]["capabilities"] == ["completion", "multimodal"][: 1 + sees]


def test_an_image_in_the_cached_prefix_is_neither_encoded_nor_read_again(server):
    def cost(messages, **more):
        before = server.metrics()["picture_chunks_encoded_total"]
        usage = server.post(CHAT, messages=messages, max_tokens=1, **more)["usage"]
        cached = usage["prompt_tokens_details"]["cached_tokens"]
        return server.metrics()["picture_chunks_encoded_total"] - before, cached, usage["prompt_tokens"]

    chat = [user(projectors.image(130, 61), "First")]
    chunks, _, length = cost(chat)
    assert chunks == 7
    chat += [{"role": "assistant", "content": "Yes"}, user("Again")]
    chunks, cached, _ = cost(chat)
    assert (chunks, cached >= length) == (0, True)
    chunks, cached, _ = cost([*chat[:2], user(projectors.image(41, 41))])
    assert (chunks, cached >= length) == (10, True)
    assert cost(chat, cache_prompt=False)[:2] == (7, 0)


def test_a_slot_with_an_image_is_not_saved_and_its_file_stays(server, vision_files):
    server.post("/completion", prompt="Text", n_predict=1, id_slot=0)
    saved = server.post("/slots/0?action=save", filename="slot")["n_saved"]
    server.post(CHAT, messages=[user(ONE)], max_tokens=1, id_slot=0)
    assert "slot 0 holds an image" in server.refusal("/slots/0?action=save", filename="slot")["message"]
    assert server.post("/slots/0?action=restore", filename="slot")["n_restored"] == saved


def test_files_come_only_from_the_media_folder(server, llm, vision_files):
    folder = vision_files[0].with_name("media")
    (folder / "in").mkdir()
    for path in (folder / "in/a b.png", outside := folder.with_name("outside.png")):
        ONE.save(path)
    (folder / "link.png").symlink_to(outside)
    (folder / "text.png").write_text("words")
    assert served(server, at("file://in/a b.png")) == answer(llm, [user(ONE)])
    names = ["../outside.png", "in/../../outside.png", "..\\outside.png", outside, folder / "in/a b.png", "link.png"]
    for name in (*names, "in", "", "absent", "a\0", "a" * 5000):
        assert "there is no file" in server.refusal(CHAT, messages=at(f"file://{name}"))["message"]
    assert "must be a data URL" in server.refusal(CHAT, messages=at(str(outside)))["message"]
    message = server.refusal(CHAT, messages=at("file://text.png"))["message"]
    assert ("text.png is" in message, str(folder) in message) == (True, False)


def requests_with(files):
    """For each route: its fields with these files in base64, and the place of the last."""
    urls, last = [f"data:image/png;base64,{file}" for file in files], len(files) - 1
    parts = [{"type": "image_url", "image_url": {"url": one}} for one in urls]
    blocks = [{"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": one}} for one in files]
    items = [{"role": "user", "content": [{"type": "input_image", "image_url": one} for one in urls]}]
    result = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "content": blocks}]}
    for path in (CHAT, "/apply-template"):
        yield path, {"messages": [{"role": "user", "content": parts}]}, f"messages[0].content[{last}]"
    yield "/v1/responses", {"instructions": "a", "input": items}, f"input[0].content[{last}]"
    fields = {"system": "a", "messages": [user("a"), USE, result], "max_tokens": 1}
    for path in ("/v1/messages", "/v1/messages/count_tokens"):
        yield path, fields, f"messages[2].content[0].content[{last}]"
    prompt = {"prompt_string": "<__media__>" * len(files), "multimodal_data": files}
    yield "/completion", {"prompt": ["a", prompt]}, f"prompt[1].multimodal_data[{last}]"


def gif(width, height):
    """Only its header is that large."""
    size = width.to_bytes(2, "little") + height.to_bytes(2, "little")
    return base64.b64encode(b"GIF89a" + size + b"\0\0\0,\0\0\0\0\1\0\1\0\0\2\2D\1\0;").decode()


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ([encoded(TWO), "not base64!"], "not valid base64"),
        ([encoded(ONE)[:400]], "broken PNG"),
        ([base64.b64encode(b"plain words").decode()], "an image must be"),
        ([""], "an image must be"),
        ([gif(9000, 9000)], "too large"),
        ([gif(1, 1)] * 101, "can have 100 images"),
    ],
)
def test_a_bad_image_is_refused_where_the_client_wrote_it(server, files, cause):
    for path, fields, place in requests_with(files):
        error = server.refusal(path, **fields)
        assert error["message"].startswith(f"{place}: ")
        assert cause in error["message"]
        assert error.get("param", place) == place


def test_a_model_that_cannot_see_says_so(tiny_server):
    for path, fields, place in requests_with([encoded(TWO)]):
        message = tiny_server.refusal(path, **fields)["message"]
        assert (message.startswith(place), "no vision projector" in message) == (True, True)


def test_nothing_is_fetched_and_no_file_id_is_known(server):
    address = f"{server.url}/page/logo.svg"
    with pytest.raises(openai.BadRequestError, match=r"messages\[0\].content\[0\]: images are never fetched"):
        served(server, at(address))
    for source, cause in (({"type": "url", "url": address}, "never fetched"), ({"type": "file"}, "source.type")):
        content = [{"type": "image", "source": source}]
        with pytest.raises(anthropic.BadRequestError, match=cause):
            server.anthropic().messages.create(model="a", max_tokens=1, messages=[{"role": "user", "content": content}])
    items = [{"role": "user", "content": [{"type": "input_image", "file_id": "a"}]}]
    assert server.refusal("/v1/responses", input=items)["param"] == "input[0].content[0].file_id"


def test_images_that_overfill_the_context_and_markers_that_do_not_match_are_refused(server):
    for count in (10, 50):  # the second is refused before all are decoded
        error = server.refusal(CHAT, messages=[user(*[TWO] * count)])
        assert (error["code"], error["param"]) == ("context_length_exceeded", "messages")
    one = {"prompt_string": "<__media__>", "multimodal_data": [encoded(TWO)]}
    for prompt, cause in (
        (one | {"prompt_string": "<__media__>" * 2}, "prompt.prompt_string: the prompt has <__media__> 2 times"),
        (one | {"multimodal_data": "AA=="}, "prompt.multimodal_data: should be a list"),
        ([5, one], "prompt[1].multimodal_data[0]: a prompt with images cannot be part of a list of tokens"),
    ):
        assert server.refusal("/completion", prompt=prompt)["message"].startswith(cause)


@pytest.mark.parametrize("name", ["idefics3", "qwen2vl"])
def test_variables_stand_for_the_flags_and_the_context_shifts_past_images(tmp_path, name):
    model, projector = projectors.files(tmp_path, name)
    variables = {"LLAMA_ARG_MMPROJ": projector, "LLAMA_ARG_IMAGE_MAX_TOKENS": 4, "LLAMA_ARG_MMPROJ_OFFLOAD": 0}
    with serving("-m", model, "-c", 64, "-t", 1, "--context-shift", **variables) as server:
        prompt = {"prompt_string": "a<__media__>b<__media__>", "multimodal_data": [encoded(ONE), encoded(TWO)]}
        for keep in (0, 5, -1):
            reply = server.post("/completion", prompt=prompt, n_predict=100, ignore_eos=True, n_keep=keep)
            assert (reply["tokens_predicted"], reply["truncated"], reply["tokens_evaluated"] < 18) == (100, True, True)
        assert "started with --media-path" in server.refusal(CHAT, messages=at(f"file://{model}"))["message"]
        assert "is not used" not in server.log


def test_a_checkpoints_own_projector_is_used_unless_that_is_turned_off(vision_files, tmp_path):
    (cache_folder() / "kernels").mkdir(parents=True, exist_ok=True)
    (tmp_path / "kernels").symlink_to(cache_folder() / "kernels")
    folder = vision_files[0].with_name("idefics3")
    for variables, sees in (({}, True), ({"LLAMA_ARG_NO_MMPROJ": 1}, False)):
        with serving("-m", folder, "-c", 64, "--no-warmup", PYLLAMA_CACHE=tmp_path, **variables) as server:
            assert server.get("/props")["modalities"]["vision"] is sees


@pytest.mark.parametrize("flag", ["--mmproj", "--media-path"])
def test_a_missing_projector_or_folder_stops_the_start(tiny_path, tmp_path, flag):
    assert "absent" in commands.refusal("llama-server", "-m", tiny_path, "--port", 0, flag, tmp_path / "absent")
