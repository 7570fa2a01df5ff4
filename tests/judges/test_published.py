"""Published models against their own libraries, and the routes with vLLM's own types and Cohere's client."""

import json
import os
import subprocess
import sys
from pathlib import Path

import cohere
import numpy as np
import pytest
from sentence_transformers import CrossEncoder, SentenceTransformer
from transformers import pipeline

from tests.http.support import gateway_for
from tests.servers import serve_in_thread
from tests.tiny_models import assert_rows_match

pytestmark = pytest.mark.slow

RERANKER, SENTIMENT = (
    "cross-encoder/ms-marco-MiniLM-L6-v2",
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
)
QUERY = "How many people live in Berlin?"
TEXTS = [
    "Berlin is known for its museums.",
    "Berlin has about 3.7 million inhabitants.",
    "What a dull, joyless film.",
    "Die Straße ist nass. 日本",
    "I loved every minute of it, and would gladly see it again. " * 12,
]
# It builds each body with vLLM's request, and reads each reply with vLLM's response.
VLLM_CLIENT = """
import json, sys, httpx
from vllm.entrypoints.pooling.classify import protocol as classify
from vllm.entrypoints.pooling.scoring import protocol as scoring

url, query, texts = json.loads(sys.argv[1])

def ask(path, request, response):
    reply = httpx.post(url + path, json=request.model_dump(mode="json"))
    assert reply.is_success, reply.text
    return response.model_validate(reply.json())

ranked = ask("/v1/rerank", scoring.RerankRequest(query=query, documents=texts, top_n=2), scoring.RerankResponse)
scored = ask("/v1/score", scoring.ScoreTextRequest(text_1=query, text_2=texts), scoring.ScoreResponse)
classified = ask("/classify", classify.ClassificationCompletionRequest(input=texts), classify.ClassificationResponse)
scores = [each.score for each in scored.data]
print(json.dumps([ranked.results[0].document.text, scores, classified.data[0].num_classes]))
"""


@pytest.fixture(scope="module")
def reranker():
    with serve_in_thread(model=RERANKER, device="cpu") as client, gateway_for(client) as http:
        yield client, http, CrossEncoder(RERANKER).predict([(QUERY, text) for text in TEXTS])


def test_the_cross_encoder_scores_as_its_library_does(reranker):
    client, http, expected = reranker
    np.testing.assert_allclose(client.classify([(QUERY, text) for text in TEXTS])[:, 0], expected, atol=1e-4)
    paired = http.post("/score", queries=[QUERY] * len(TEXTS), items=TEXTS)
    np.testing.assert_allclose([each["score"] for each in paired["data"]], expected, atol=1e-4)


def test_coheres_client_reranks(reranker):
    _, http, expected = reranker
    for kind in cohere.Client, cohere.ClientV2:
        reply = kind("none", base_url=http.url).rerank(model="any", query=QUERY, documents=TEXTS, top_n=3)
        assert [each.index for each in reply.results] == np.argsort(-expected)[:3].tolist()


def test_vllms_own_requests_are_taken_and_its_own_types_read_the_replies(reranker):
    _, http, expected = reranker
    command = [sys.executable, "-c", VLLM_CLIENT, json.dumps([http.url, QUERY, TEXTS])]
    environment = os.environ | {"PYTHONPATH": str(Path(sys.prefix, "vllm"))}
    printed = subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout
    best, scores, num_classes = json.loads(printed.splitlines()[-1])
    assert (best, num_classes) == (TEXTS[1], 1)
    np.testing.assert_allclose(scores, expected, atol=1e-4)


@pytest.mark.parametrize(
    ("path", "body", "cause"),
    [
        ("/v1/score", {"queries": ["a", "b"], "documents": ["a", "b", "c"]}, "2 queries for 3 documents"),
        ("/v1/score", {"queries": "a", "text_2": "b"}, "give queries and documents"),
        ("/v1/rerank", {"query": "a", "documents": []}, "documents"),
        ("/v1/rerank", {"query": "a", "documents": ["a"] * 2049}, "the limit is 2048"),
        ("/v1/rerank", {"query": "a", "documents": ["b " * 600]}, "maximum context length is 512"),
        ("/v1/rerank", {"query": "a", "documents": ["b"], "max_tokens_per_doc": 9}, "max_tokens_per_doc"),
        ("/classify", {}, "exactly one of input and messages"),
        ("/classify", {"messages": [{"role": "user", "content": "a"}]}, "no chat template"),
        ("/v1/completions", {"prompt": "a"}, "predicts no tokens"),
    ],
)
def test_bad_input_is_refused_by_cause(reranker, path, body, cause):
    assert cause in reranker[1].refusal(path, body)


def test_the_sentiment_classifier_equals_transformers_pipeline():
    expected = pipeline("text-classification", SENTIMENT, device="cpu")(TEXTS)
    with serve_in_thread(model=SENTIMENT, device="cpu") as client, gateway_for(client) as http:
        data = http.post("/classify", input=TEXTS)["data"]
        assert "has 2: use /classify" in http.refusal("/v1/score", {"queries": "a", "documents": "b"})
    assert [each["label"] for each in data] == [each["label"] for each in expected]
    np.testing.assert_allclose([max(each["probs"]) for each in data], [each["score"] for each in expected], atol=1e-5)


@pytest.mark.parametrize("name", ["all-mpnet-base-v2", "distiluse-base-multilingual-cased-v2"])
def test_embeddings_equal_sentence_transformers(name):
    with serve_in_thread(model=(name := f"sentence-transformers/{name}"), device="cpu") as client:
        assert client.info().implementation == "batched"
        assert_rows_match(client.embed(TEXTS, truncate_prompt_tokens=-1), SentenceTransformer(name).encode(TEXTS))
