"""Images in the Llama class."""

import pickle

import pytest

import pyllama
from pyllama import Llama
from pyllama.errors import ArgumentError, ContextFullError, ModelFileError, UnsupportedError
from tests.support import commands, engine, hub_server, projectors
from tests.support.image_chats import user

IMAGE, OTHER = projectors.image(131, 60), projectors.image(60, 131)
ASKED = [user(IMAGE, "What is this?")]
GREEDY = {"temperature": 0, "max_tokens": 8}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return projectors.files(tmp_path_factory.mktemp("llama"), "idefics3")


@pytest.fixture
def llm(files):
    with Llama(files[0], mmproj_path=files[1]) as llm:
        yield llm


def answer(llm, messages=ASKED, **more):
    return llm.create_chat_completion(messages, **GREEDY, **more)["choices"][0]["message"]


def by_url(url):
    return [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}, ASKED[0]["content"][1]]}]


def test_a_later_turn_encodes_only_its_own_image(llm, monkeypatch):
    monkeypatch.setattr(llm.engine.image_cache._kept, "get", lambda key: None)
    result = llm.create_chat_completion(ASKED, logprobs=True, **GREEDY)
    assert llm.engine.vision.n_encoded == 7  # six tiles and the whole
    assert (llm.input_ids == -1).sum() == 28
    assert result["usage"]["prompt_tokens"] == llm.n_tokens - len(result["choices"][0]["logprobs"]["content"]) + 1
    answer(llm, [*ASKED, result["choices"][0]["message"], user(OTHER, "And this?")])
    assert llm.engine.vision.n_encoded == 14


def test_the_projector_that_a_pickle_of_the_release_had_found_is_used(llm, files):
    found = pickle.loads(b"cpyllama.common.llama.projecting\nFound\n(V%s\ntR." % files[1].as_posix().encode())
    with Llama(files[0], mmproj_path=found) as copy:
        assert answer(copy) == answer(llm)


def test_paths_file_urls_streams_batches_and_copies_give_one_answer(llm, tmp_path):
    IMAGE.save(path := tmp_path / "an image.png")
    expected = answer(llm)
    assert answer(llm, by_url(str(path))) == answer(llm, by_url(path.as_uri())) == expected
    assert answer(pickle.loads(pickle.dumps(llm))) == expected
    deltas = [chunk["choices"][0]["delta"] for chunk in llm.create_chat_completion(ASKED, stream=True, **GREEDY)]
    assert "".join(delta.get("content") or "" for delta in deltas) == expected["content"]
    same, other = llm.create_chat_completions([ASKED, [user(OTHER, "What is this?")]], **GREEDY)
    assert same["choices"][0]["message"] == expected != other["choices"][0]["message"]
    OTHER.save(path)
    assert answer(llm, by_url(str(path))) == other["choices"][0]["message"]


def test_callbacks_get_text_and_the_sequence_goes_on(llm):
    seen = []
    answer(llm, logits_processor=lambda ids, scores: (seen.append(ids.min()), scores)[1])
    assert min(seen) >= 0
    llm.eval([5])
    assert llm.sample(temp=0) == llm.scores[llm.n_tokens - 1].argmax()
    with pytest.raises(UnsupportedError, match="save_state is not supported for a prompt that holds an image"):
        llm.save_state()


@pytest.mark.parametrize("name", ["MTMD", "Llava15", "Llava16", "Obsidian", "Qwen25VL", "Gemma3"])
def test_a_handler_names_the_projector(llm, files, name):
    handler = getattr(pyllama, f"{name}ChatHandler")(clip_model_path=str(files[1]), verbose=False)
    assert answer(Llama(files[0], chat_handler=handler, chat_format="llava-1-5")) == answer(llm)


def test_llavas_handler_has_a_template_for_a_file_without_one(files, tmp_path):
    bare = engine.rewrite(files[0], tmp_path / "bare.gguf", {"tokenizer.chat_template": None})
    llm = Llama(bare, chat_handler=pyllama.Llava15ChatHandler(files[1]), image_max_tokens=4)
    answer(llm, [{"role": "system", "content": "S"}, *ASKED])
    assert b"S USER: \nWhat is this? ASSISTANT:" in llm.detokenize(llm.input_ids[llm.input_ids >= 0])


def test_obsidians_handler_has_its_turns_and_stops_at_their_end(files, tmp_path):
    bare = engine.rewrite(files[0], tmp_path / "bare.gguf", {"tokenizer.chat_template": None})
    llm = Llama(bare, chat_handler=pyllama.ObsidianChatHandler(files[1]), image_max_tokens=4)
    text_first = {"role": "user", "content": ASKED[0]["content"][::-1]}
    messages = [{"role": "system", "content": "S"}, text_first, {"role": "assistant", "content": "A"}, text_first]
    reply = llm.create_chat_completion(messages, grammar=pyllama.LlamaGrammar.from_string('root ::= "Yes###No"'))
    assert reply["choices"][0]["message"]["content"] == "Yes"
    image = "<fake_token_around_image><global-img><fake_token_around_image>"
    asked = f"<|im_start|>user\n{image}What is this?###\n<|im_start|>assistant\n"
    prompt = llm.detokenize(llm.input_ids[llm.input_ids >= 0], special=True).decode()
    assert f"<|im_start|>system\nS\n###\n{asked}A###\n{asked}" in prompt


def test_a_folder_brings_its_projector(files, tmp_path, monkeypatch):
    monkeypatch.setattr("pyllama.common.hub.locate.cache_folder", lambda *_: tmp_path)
    folder = files[0].with_name("idefics3")
    assert Llama(folder).engine.vision
    assert Llama(files[0], clip_model_path=folder).engine.vision
    assert not Llama(folder, mmproj_auto=False).engine.vision


def test_from_pretrained_fetches_the_projector_and_does_without_a_broken_one(files, tmp_path):
    source = """
        from pyllama import Llama
        print(bool(Llama.from_pretrained("a/b", "m-*.gguf", mmproj_auto=False).engine.vision))
        for arguments in (("a/b", "m-*.gguf"), ("a/b",), ("a/broken",)):
            print(bool(Llama.from_pretrained(*arguments).engine.vision))
    """
    good = {"m-Q8_0.gguf": files[0].read_bytes(), "mmproj-m-F16.gguf": files[1].read_bytes()}
    with hub_server.serve({"a/b": good, "a/broken": good | {"mmproj-m-F16.gguf": b"GGUF"}}) as (address, _):
        done = commands.script(source, HF_ENDPOINT=address, HF_HUB_CACHE=tmp_path)
    assert done.stdout.split() == [b"False", b"True", b"True", b"False"]
    assert b"will not see images" in done.stderr


def test_refusals(llm, files, tmp_path):
    with pytest.raises(ArgumentError, match="no vision projector"):
        answer(Llama(files[0]))
    with pytest.raises(ArgumentError, match=r"content\[0\]: .*missing.png"):
        answer(llm, by_url(str(tmp_path / "missing.png")))
    with hub_server.serve({"a/b": {"c.png": b""}}) as (address, fetched):
        with pytest.raises(ArgumentError, match=r"content\[0\]: "):
            answer(llm, by_url(f"{address}/a/b/resolve/main/c.png"))
        assert not fetched
    with pytest.raises(ContextFullError, match=r"tokens \(\d+\) exceed context window of 512"):
        answer(llm, [user(IMAGE, "é" * 600)])
    assert llm.engine.vision.n_encoded == 0
    with pytest.raises(ModelFileError, match="not a vision projector"):
        Llama(files[0], mmproj_path=files[0])
    with pytest.raises(ArgumentError, match="more than one projector"):
        Llama(files[0], mmproj_path=files[1], clip_model_path=files[0])
    llm.chat_handler = pyllama.MTMDChatHandler(files[0])
    with pytest.raises(ArgumentError, match="loaded with the model"):
        answer(llm)


def test_logits_all_works_with_images_as_llama_cpp_pythons_examples_set_it(llm, files):
    keeping = Llama(files[0], mmproj_path=files[1], logits_all=True)
    assert answer(keeping) == answer(llm)
    for one in (keeping, llm):
        one.eval([5, 6])
    assert keeping.scores[keeping.n_tokens - 1].tolist() == llm.scores[llm.n_tokens - 1].tolist()
    assert keeping.scores[keeping.n_tokens - 2].any()
