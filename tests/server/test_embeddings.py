import numpy as np
import pytest

from pyllama import Llama
from tests.support.server import serving

TEXTS = ["A cat sat on the mat.", "word " * 60, "Rain is forecast."]


@pytest.fixture(scope="module")
def encoder_path(from_hub):
    return from_hub("sentence-transformers/all-MiniLM-L6-v2")


@pytest.fixture(scope="module")
def encoder(encoder_path):
    with serving("-m", encoder_path, "--embeddings", "-b", 16, "-ub", 16) as server:
        yield server


def vectors(server, texts, **fields):
    client = server.openai(is_strict="encoding_format" in fields)  # its default, base64, is not in its own type
    return np.array([one.embedding for one in client.embeddings.create(model="m", input=texts, **fields).data])


def test_inputs_longer_than_the_batch_give_together_what_each_gives_alone(encoder, encoder_path):
    together = vectors(encoder, TEXTS)
    np.testing.assert_array_equal(together, np.concatenate([vectors(encoder, text) for text in TEXTS]))
    np.testing.assert_array_equal(together, vectors(encoder, TEXTS, encoding_format="float"))
    with Llama(encoder_path, embedding=True) as llama:
        np.testing.assert_allclose(together, llama.embed(TEXTS, normalize=True), atol=1e-6)


def test_an_input_may_be_an_object(encoder):
    parts = {"content": [{"type": "text", "text": "Rain is fore"}, {"type": "text", "text": "cast."}]}
    given, plain = [{"prompt_string": TEXTS[0]}, TEXTS[1], parts], vectors(encoder, TEXTS)
    np.testing.assert_array_equal(vectors(encoder, given), plain)
    np.testing.assert_array_equal(vectors(encoder, parts), plain[2:])
    np.testing.assert_allclose(encoder.post("/embedding", content=given[0])[0]["embedding"], plain[:1], atol=1e-7)


def test_fewer_dimensions_are_the_first_ones_at_unit_length(encoder):
    whole, short = vectors(encoder, TEXTS[0])[0], vectors(encoder, TEXTS[0], dimensions=16)[0]
    np.testing.assert_allclose(short, whole[:16] / np.linalg.norm(whole[:16]), atol=1e-6)


@pytest.mark.parametrize(
    ("path", "fields", "status", "words"),
    [
        ("/v1/embeddings", {"input": ["a", "word " * 600]}, 400, "input[1]: the prompt is too long: 602 tokens > 256"),
        ("/v1/embeddings", {"input": ""}, 400, "input: cannot be empty"),
        ("/v1/embeddings", {"input": {"content": "a"}}, 400, "input.content:"),
        ("/v1/embeddings", {"input": ["a", {"content": [{"type": "image_url"}]}]}, 400, "input[1].content[0].type:"),
        ("/v1/embeddings", {"input": {"prompt_string": "a", "multimodal_data": ["AA"]}}, 400, "only text"),
        ("/v1/embeddings", {"input": [{}]}, 400, "input[0].prompt_string:"),
        ("/v1/embeddings", {"input": []}, 400, "input:"),
        ("/v1/embeddings", {"input": [[1, 999999]]}, 400, "input[0]:"),
        ("/v1/embeddings", {"input": "a", "dimensions": 385}, 400, "dimensions:"),
        ("/v1/completions", {"prompt": "a"}, 400, "cannot generate"),
        ("/rerank", {"query": "a", "documents": ["b"]}, 501, "cannot rank"),
    ],
)
def test_refusals(encoder, path, fields, status, words):
    assert words in encoder.refusal(path, status, **fields)["message"]


def test_a_long_text_is_cut_only_if_the_request_says_so(encoder):
    cut = encoder.post("/v1/embeddings", input="word " * 300, truncate=True)
    assert cut["usage"]["prompt_tokens"] == 256  # the model's max_seq_length
    assert cut["data"] == encoder.post("/v1/embeddings", input="word " * 254)["data"]
    assert "302 tokens > 256" in encoder.refusal("/v1/embeddings", input="word " * 300)["message"]


def test_text_that_spells_a_special_token_is_that_token_everywhere(encoder, encoder_path):
    ids = [101, 1037, 102, 1038, 102]  # what transformers makes of it
    with Llama(encoder_path, embedding=True) as llama:
        assert llama.embed("a [SEP] b") == llama.embed(ids)
    np.testing.assert_array_equal(vectors(encoder, "a [SEP] b"), vectors(encoder, ids))


@pytest.mark.parametrize("path", ["/v1/embeddings", "/embedding"])
def test_a_chat_model_gives_none_unless_it_was_started_for_them(smol_server, path):
    assert "--embeddings" in smol_server.refusal(path, 501, input="a")["message"]


def test_a_vector_for_each_token_has_a_limit(tiny_server):
    inputs = [[5] * 256] * 257
    assert "4194304 numbers, or 65536 tokens" in tiny_server.refusal("/embedding", input=inputs)["message"]
    assert len(tiny_server.post("/embedding", input=inputs[:2])[1]["embedding"]) == 256


def test_a_generative_model_gives_the_mean_of_its_tokens(tiny_server):
    [native] = tiny_server.post("/embedding", content=[5, 6, 7])
    mean = np.mean(native["embedding"], axis=0)
    assert len(native["embedding"]) == 3
    np.testing.assert_allclose(vectors(tiny_server, [5, 6, 7])[0], mean / np.linalg.norm(mean), atol=1e-6)


def test_documents_are_ranked_best_first(from_hub):
    documents = ["Bananas are yellow.", "Berlin has 3.7 million people.", "Berlin has many museums."]
    with serving("-m", from_hub("cross-encoder/ms-marco-MiniLM-L6-v2"), "--reranking") as server:
        results = server.post("/v1/rerank", query="How many people live in Berlin?", documents=documents, top_n=2)[
            "results"
        ]
        best = server.post("/rerank", query="How many people live in Berlin?", texts=documents, return_text=True)[0]
    assert [result["index"] for result in results] == [1, 2]
    assert best == {"index": 1, "score": results[0]["relevance_score"], "text": documents[1]}
