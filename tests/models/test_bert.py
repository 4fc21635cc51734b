import numpy as np
import pytest

import include_api as api
from pyllama.api.context import core_context
from pyllama.common.embedding import embed, hidden_states, joined_tokens, normalize, rerank, truncated
from pyllama.common.hub.locate import local_model
from pyllama.errors import UnsupportedError
from pyllama.ggml import GgmlType, GgufFile, constant
from tests.support import embedding_cases as cases
from tests.support import engine, probes, tiny_encoders
from tests.support.tiny_encoders import DOCUMENTS, MODULES, QUERY


def opened(path, **params):
    return engine.context(engine.load(path), **{"n_ctx": 0, "embeddings": True} | params)


def tokens_of(ctx, *texts):
    return joined_tokens(core_context(ctx).model.vocab, texts)


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    folder = tmp_path_factory.mktemp("encoders")
    return {name: tiny_encoders.gguf(folder, name) for name in tiny_encoders.CONFIGS}


def test_minilm_embeds_as_in_transformers(from_hub):
    ctx = opened(from_hub(cases.MINILM), n_seq_max=4)
    found = normalize(embed(ctx, [truncated(core_context(ctx), tokens_of(ctx, text)) for text in cases.TEXTS]), 2)
    assert (found * normalize(probes.recorded("embeddings")["minilm"], 2)).sum(-1).min() > 0.9999


def test_ms_marco_ranks_as_in_transformers(from_hub):
    found = rerank(opened(from_hub(cases.MARCO), n_seq_max=4), cases.QUERY, cases.TEXTS)
    assert np.abs(found - probes.recorded("embeddings")["marco"]).max() < 0.01


def test_hidden_states_are_transformers(paths):
    ctx = opened(paths["bert"], n_ubatch=8)
    found = np.array(hidden_states(ctx, tokens_of(ctx, DOCUMENTS[1]), range(3)))[:, cases.ROWS]
    assert engine.relative_error(found, probes.recorded("embeddings")["states bert"]) < 1e-3


@pytest.mark.parametrize("name", ["bert-classes", "roberta-ranks"])
def test_scores_are_transformers_in_any_batch(paths, name):
    ctx, expected = opened(paths[name], n_seq_max=3, n_ubatch=16), probes.recorded("embeddings")[name]
    pairs = [tokens_of(ctx, QUERY, document) for document in DOCUMENTS]
    entries = [(token, at, [member], False) for member, own in enumerate(pairs) for at, token in enumerate(own)]
    for _ in range(2):  # nothing of the first batch is remembered
        assert api.llama_decode(ctx, engine.batch_of(sorted(entries, key=lambda entry: entry[1]))) == 0
    found = np.array([api.llama_get_embeddings_seq(ctx, member) for member in range(3)])
    assert found.shape == (3, api.llama_model_n_cls_out(api.llama_get_model(ctx)))
    assert np.abs(found - expected).max() < 2e-3
    assert rerank(opened(paths[name]), QUERY, DOCUMENTS) == found[:, 0].tolist()
    assert api.llama_get_embeddings(ctx) is None


def test_classes_have_their_labels(paths):
    model = engine.load(paths["bert-classes"])
    assert [api.llama_model_cls_label(model, i) for i in range(4)] == ["no", "yes", "maybe", None]


def test_a_separator_in_a_document_stays_text(paths):
    ctx = opened(paths["bert-classes"])
    assert rerank(ctx, QUERY, ["one [SEP] two"]) == rerank(ctx, QUERY, ["one [ sep ] two"])


def test_too_long_a_pair_is_refused_by_name(paths):
    with pytest.raises(api.ContextFullError, match=r"document 1 has 135 tokens, but the model has 130 positions"):
        rerank(opened(paths["bert-classes"], n_ctx=512), QUERY, ["one", "two " * 130])


def test_an_encoder_cannot_generate(paths):
    batch, ctx = api.llama_batch_get_one([2, 7, 3]), opened(paths["bert"], embeddings=False)
    with pytest.raises(api.UnsupportedError, match="bert is an encoder"):
        api.llama_decode(ctx, batch)
    assert api.llama_encode(ctx, batch) == 0
    assert api.llama_get_embeddings_seq(ctx, 0).shape == (64,)
    with pytest.raises(api.UnsupportedError, match="bert is an encoder"):
        api.llama_get_logits_ith(ctx, -1)


def test_a_matrix_of_one_row_may_be_a_vector(paths, tmp_path):
    path = paths["roberta-ranks"]
    rows = {
        name: constant(GgufFile(path).tensors[name].numpy()[0]) for name in ("token_types.weight", "cls.output.weight")
    }
    flat = engine.rewrite(path, tmp_path / "flat.gguf", tensors=rows)
    assert rerank(opened(flat), QUERY, DOCUMENTS) == rerank(opened(path), QUERY, DOCUMENTS)


def test_a_file_without_the_pooler_does_not_rank(paths, tmp_path):
    path = engine.rewrite(paths["bert-classes"], tmp_path / "m.gguf", tensors={"cls.weight": None, "cls.bias": None})
    with pytest.raises(UnsupportedError, match="lacks BERT's pooler"):
        rerank(opened(path), QUERY, DOCUMENTS)


def test_an_old_masked_model_converts_to_the_same_weights(paths, tmp_path):
    def as_of_old(tensors):
        for name in list(tensors):
            older = name.replace("LayerNorm.weight", "LayerNorm.gamma").replace("LayerNorm.bias", "LayerNorm.beta")
            tensors[f"bert.{older}"] = tensors.pop(name)
        tensors |= {"cls.predictions.bias": np.zeros(3, np.float32), "bert.embeddings.position_ids": np.arange(130)}

    path = tiny_encoders.gguf(tmp_path, edit=as_of_old, config={"architectures": ["BertForMaskedLM"]})
    assert path.read_bytes() == paths["bert"].read_bytes()


def test_a_folder_becomes_f16_and_follows_its_pooling(tmp_path, monkeypatch):
    monkeypatch.setenv("PYLLAMA_CACHE", str(tmp_path / "cache"))
    folder = tiny_encoders.write_checkpoint(tmp_path / "hf")
    path = local_model(folder)
    assert GgufFile(path).tensors["blk.0.attn_q.weight"].type == GgmlType.F16
    assert GgufFile(path).metadata["bert.pooling_type"] == api.LLAMA_POOLING_TYPE_MEAN
    assert local_model(folder) == path
    (folder / "1_Pooling" / "config.json").write_text('{"pooling_mode": "cls"}')
    assert GgufFile(local_model(folder)).metadata["bert.pooling_type"] == api.LLAMA_POOLING_TYPE_CLS


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"files": {"modules.json": [*MODULES, {"type": "sentence_transformers.models.LSTM"}]}}, "LSTM module"),
        ({"files": {"modules.json": {}}}, "list of objects"),
        ({"files": {"1_Pooling/config.json": None}}, "pooling is unknown"),
        ({"files": {"1_Pooling/config.json": {"pooling_mode_max_tokens": True}}}, "max_tokens"),
        ({"files": {"1_Pooling/config.json": {"pooling_mode": ["cls", "mean"]}}}, "cls and mean"),
        ({"config": {"position_embedding_type": "relative_key"}}, "relative_key"),
        ({"config": {"hidden_act": "relu"}}, "relu"),
        ({"config": {"architectures": ["BertForSequenceClassification"]}}, "no tensor classifier.weight"),
    ],
)
def test_what_would_change_the_results_is_refused(tmp_path, changes, message):
    with pytest.raises(api.LlamaError, match=message):
        tiny_encoders.gguf(tmp_path, **changes)
