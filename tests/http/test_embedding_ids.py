"""Token ids as the input of `/v1/embeddings`."""

import shutil
from contextlib import ExitStack

import pytest

from tests.http.support import CHAT, gateway_for
from tests.servers import serve_in_thread

EMBEDDINGS = "/v1/embeddings"
# What tiktoken's cl100k_base makes of each text. All are within both vocabularies.
TIKTOKEN = {
    "The cat sat on the mat.": [791, 8415, 7731, 389, 279, 5634, 13],
    "# How to get a good price on a new car": [2, 2650, 311, 636, 264, 1695, 3430, 389, 264, 502, 1841],
}


@pytest.fixture(scope="module", params=["encoder", "decoder"])
def http(request):
    with ExitStack() as stack:
        if request.param == "decoder":
            engine = request.getfixturevalue("smollm")
        else:
            engine = stack.enter_context(serve_in_thread(model="sentence-transformers/all-MiniLM-L6-v2", device="cpu"))
        yield stack.enter_context(gateway_for(engine))


@pytest.mark.parametrize("text", TIKTOKEN)
def test_tiktokens_ids_are_refused(http, text):
    own = http.post("/tokenize", prompt=text)["tokens"]
    message = http.refusal(EMBEDDINGS, {"input": [own, TIKTOKEN[text]]})
    assert "input[1]" in message and "check_embedding_ctx_length=False" in message
    assert http.post(EMBEDDINGS, input=TIKTOKEN[text], add_special_tokens=False)["data"]


@pytest.mark.parametrize("text", ["Hello", " I don't know ,  do not ask.\n", "Straße ☃ 日本 😀", "[SEP] <|im_end|>"])
def test_the_models_own_ids_give_their_texts_vector(http, text):
    own = http.post("/tokenize", prompt=text)["tokens"]
    by_text, by_ids = (each["embedding"] for each in http.post(EMBEDDINGS, input=[text, own])["data"])
    assert by_ids == pytest.approx(by_text, abs=1e-4)


def test_ids_for_one_of_openais_models_are_refused_even_if_they_spell_a_text(tiny_http):
    assert tiny_http.post(EMBEDDINGS, input=[64, 65], model="any")["data"]
    for model in ("text-embedding-ada-002", "text-embedding-3-small"):
        assert "tiktoken" in tiny_http.refusal(EMBEDDINGS, {"input": [[64, 65]], "model": model})


def test_a_chats_ids_are_embedded(tiny_http):
    assert tiny_http.post(EMBEDDINGS, input=tiny_http.post("/tokenize", messages=CHAT)["tokens"])["data"]


def test_a_checkpoint_with_no_tokenizer_takes_any_ids(tiny_llama, tmp_path):
    model = shutil.copytree(tiny_llama, tmp_path / "bare", ignore=shutil.ignore_patterns("tokenizer*"))
    with serve_in_thread(model=str(model), device="cpu") as engine, gateway_for(engine) as http:
        assert http.post(EMBEDDINGS, input=[200, 201])["data"]
