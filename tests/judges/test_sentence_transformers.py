"""Dense modules and prompts, in checkpoints that sentence-transformers wrote, against that library."""

import numpy as np
import pytest
import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Dense, Normalize, Pooling, Transformer
from transformers import AutoModel, BertTokenizer

from omni import LaunchError, RequestError
from tests.encoder_types import save_tiny_classifier
from tests.http.support import gateway_for
from tests.judges.test_classifiers import WORDS, serve, text
from tests.tiny_models import assert_rows_match

TEXTS = [text(length) for length in (1, 30, 7, 120, 55)]
PROMPTS = {"query": "q u e r y ", "document": "d o c "}


def save(folder, model_type, mode, dense, include_prompt=True, config=None, **settings):
    body = AutoModel.from_pretrained(save_tiny_classifier(model_type, folder / "source", **config or {}))
    body.save_pretrained(folder / "body")
    BertTokenizer(vocab={word: index for index, word in enumerate(WORDS)}).save_pretrained(folder / "body")
    modules = [
        Transformer(str(folder / "body"), max_seq_length=200),
        Pooling(64, mode, include_prompt=include_prompt),
        *dense,
    ]
    SentenceTransformer(modules=modules, prompts=PROMPTS, **settings).save(str(folder / "saved"))
    return folder / "saved"


@pytest.mark.parametrize(
    ("model_type", "mode", "dense", "settings"),
    [
        ("distilbert", "mean", lambda: [Dense(64, 48)], {}),  # as distiluse
        ("bert", "cls", lambda: [Dense(64, 64, use_residual=True), Normalize()], {"default_prompt_name": "document"}),
        (
            "mpnet",
            "mean",
            lambda: [Dense(64, 24, False, torch.nn.GELU(), use_residual=True)],
            {"include_prompt": False},
        ),
        ("qwen3", "lasttoken", lambda: [Dense(64, 32), Normalize()], {}),
        (  # as EmbeddingGemma
            "gemma3_text",
            "mean",
            lambda: [Dense(64, 96, False, None), Dense(96, 64, False, None), Normalize()],
            {"config": {"use_bidirectional_attention": True}},
        ),
    ],
)
def test_embeddings_equal_the_librarys(tmp_path, model_type, mode, dense, settings):
    folder = save(tmp_path, model_type, mode, dense(), **settings)
    theirs = SentenceTransformer(str(folder))
    with serve(folder) as client:
        for prompt_name in None, "query":
            expected = theirs.encode(TEXTS, prompt_name=prompt_name, batch_size=1)
            assert_rows_match(client.embed(TEXTS, prompt_name=prompt_name), expected)
        assert_rows_match(client.embed(TEXTS, prompt_name=""), theirs.encode(TEXTS, prompt="", batch_size=1))
        assert client.embed(TEXTS, layer=1).shape == (len(TEXTS), 64)
        with pytest.raises(RequestError, match=r"this model's prompts are .*'query'"):
            client.embed(TEXTS, prompt_name="question")


def test_over_http_they_are_embedded_and_reranked_with_their_prompts(tmp_path):
    theirs = SentenceTransformer(str(folder := save(tmp_path, "bert", "mean", [Dense(64, 48)])))
    with serve(folder) as client, gateway_for(client) as http:
        reply = http.openai.embeddings.create(model=str(folder), input=TEXTS, extra_body={"prompt_name": "query"})
        assert_rows_match(np.array([each.embedding for each in reply.data]), theirs.encode_query(TEXTS))
        assert "allow 1 to 48" in http.refusal("/v1/embeddings", {"input": "a", "dimensions": 50})
        cosines = theirs.similarity(theirs.encode_query(["a b"]), theirs.encode_document(TEXTS))[0]
        scores = [each["score"] for each in http.post("/v1/score", queries="a b", documents=TEXTS)["data"]]
        np.testing.assert_allclose(scores, cosines, atol=1e-5)
        assert "no head that classifies" in http.refusal("/classify", {"input": "a"})


def test_an_update_from_a_folder_brings_its_dense_module(tmp_path):
    folder = save(tmp_path, "bert", "mean", [Dense(64, 48)], default_prompt_name="query")
    theirs = SentenceTransformer(str(folder))
    theirs[2].linear.weight.data *= -1
    theirs.save(str(tmp_path / "other"))
    with serve(folder) as client, serve(tmp_path / "other") as fresh:
        before = client.info().weights_id
        client.update_weights(tmp_path / "other")
        assert_rows_match(client.embed(TEXTS), theirs.encode(TEXTS))
        assert client.info().weights_id == fresh.info().weights_id != before
        assert_rows_match(client.embed([client.tokenize(TEXTS[2])]), theirs.encode(TEXTS[2:3], prompt=""))


def test_a_dense_module_after_a_decoders_mean_is_refused(tmp_path):
    with (
        pytest.raises(LaunchError, match="mean of a decoder's rows"),
        serve(save(tmp_path, "qwen3", "mean", [Dense(64, 8)])),
    ):
        pass
