"""Encoders, and the pooling that a checkpoint declares."""

import json

import numpy as np
import pytest
import torch
from tokenizers import processors
from transformers import AutoConfig, AutoModel, AutoModelForMaskedLM, AutoTokenizer, BertTokenizer

from omni import Capture, RequestError
from omni.backends.native import load as load_backend
from omni.config import ServerConfig
from omni.errors import LaunchError
from tests.models.driver import load, random_sequences, run
from tests.servers import context_for, serve_in_thread
from tests.tiny_models import assert_rows_match, save_tiny_model

MINILM, E5 = "sentence-transformers/all-MiniLM-L6-v2", "intfloat/e5-small-v2"
TEXTS = ["query: a", "Die Straße ist nass. 日本", *(f"{'The same long opening. ' * 8}{'more ' * n}" for n in range(12))]


@pytest.fixture(scope="module", params=[MINILM, E5])
def served(request):
    with serve_in_thread(model=request.param, device="cpu") as engine:
        yield engine, AutoTokenizer.from_pretrained(request.param), AutoModel.from_pretrained(request.param)


@torch.no_grad()
def reference_embeddings(tokenizer, model, texts, **options):
    inputs = tokenizer(texts, padding=True, return_tensors="pt", **options)
    sums = (model(**inputs).last_hidden_state * inputs.attention_mask[..., None]).sum(1)
    return torch.nn.functional.normalize(sums).numpy()


def test_batched_embeddings_match_transformers(served):
    engine, tokenizer, model = served
    embeddings = engine.embed(TEXTS * 2)
    assert (embeddings * np.tile(reference_embeddings(tokenizer, model, TEXTS), (2, 1))).sum(1).min() >= 0.9999
    np.testing.assert_allclose(np.linalg.norm(embeddings, axis=1), 1, atol=1e-5)
    assert engine.stats().cached_tokens == 0


def test_long_text_is_refused_unless_it_may_be_cut(served):
    engine, tokenizer, model = served
    limit, text = {MINILM: 256, E5: 512}[engine.info().model], " ".join(map(str, range(600)))
    with pytest.raises(RequestError, match=f"maximum context length is {limit}"):
        engine.embed([text])
    expected = reference_embeddings(tokenizer, model, [text], truncation=True, max_length=limit)
    assert (engine.embed([text], truncate_prompt_tokens=-1) * expected).sum() >= 0.9999


def test_encoder_gives_any_layer_and_predicts_nothing(served):
    engine, tokenizer, model = served
    expected = model(**tokenizer(TEXTS[1], return_tensors="pt"), output_hidden_states=True).hidden_states
    assert_rows_match(engine.generate(TEXTS[1], max_tokens=0, capture=Capture([2])).hidden[2], expected[2][0].detach())
    with pytest.raises(RequestError, match="predicts no tokens"):
        engine.generate("a", max_tokens=1)
    with pytest.raises(RequestError, match="lens needs an LM head"):
        engine.generate("a", max_tokens=0, capture=Capture([2], lens=3))


def save_encoder(model_type, folder):
    shape = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = AutoConfig.for_model(model_type, vocab_size=300, max_position_embeddings=42, **shape)
    torch.manual_seed(0)
    model = AutoModelForMaskedLM.from_config(config).eval().requires_grad_(False)
    for parameter in model.parameters():
        parameter.add_(torch.randn_like(parameter), alpha=0.25)
    model.save_pretrained(folder)
    return model


@pytest.mark.parametrize(("model_type", "limit"), [("bert", 42), ("roberta", 40), ("xlm-roberta", 40)])
def test_every_layer_of_an_encoder_matches_transformers(tmp_path, model_type, limit):
    model, encoder = save_encoder(model_type, tmp_path), load(tmp_path)
    assert encoder.max_positions == limit
    encoder.logits = lambda final: final  # the driver asks for them
    sequences = [[token + 5 for token in each] for each in random_sequences(limit, 1, 17)]
    for sequence, actual in zip(sequences, run(encoder, sequences, chunk_sizes=[limit]), strict=True):
        for layer, rows in enumerate(model(torch.tensor([sequence]), output_hidden_states=True).hidden_states):
            assert_rows_match(actual[layer], rows[0])


def start(folder, **options):
    return load_backend(context_for(ServerConfig(model=str(folder), device="cpu", **options)))


@pytest.mark.parametrize(
    ("option", "cause"),
    [({"max_num_batched_tokens": 8}, "raise it to 42"), ({"kv_cache_tokens": 64}, "--kv-cache-tokens applies to")],
)
def test_setting_that_an_encoder_cannot_honour_is_refused(tmp_path, option, cause):
    save_encoder("bert", tmp_path)
    with pytest.raises(LaunchError, match=cause):
        start(tmp_path, **option)


def declare(folder, modules, pooling):
    listed = [{"path": name, "type": f"sentence_transformers.models.{name}"} for name in ["Transformer", *modules]]
    (folder / "modules.json").write_text(json.dumps(listed))
    (folder / "Pooling").mkdir()
    (folder / "Pooling/config.json").write_text(json.dumps(pooling))
    return folder


@pytest.mark.parametrize(
    ("modules", "pooling", "expected"),
    [
        (["Pooling", "Normalize"], {"pooling_mode_lasttoken": True, "pooling_mode_cls_token": False}, ("last", True)),
        (["Pooling"], {"pooling_mode": "cls"}, ("first", False)),
    ],
)
def test_decoder_pools_as_its_files_declare(altered, modules, pooling, expected):
    info = start(declare(altered("qwen3"), modules, pooling), kv_cache_tokens=64).info
    assert (info.pooling, info.normalizes, info.generates) == (*expected, True)


@pytest.mark.parametrize(
    ("modules", "pooling", "cause"),
    [
        (["Pooling", "LayerNorm"], {"pooling_mode": "mean"}, "LayerNorm"),
        (["Pooling"], {"pooling_mode_max_tokens": True}, "pools by max_tokens"),
        (["Pooling"], {"pooling_mode": ["cls", "mean"]}, "pools by cls and mean"),
    ],
)
def test_other_modules_and_poolings_are_refused_by_name(altered, modules, pooling, cause):
    with pytest.raises(LaunchError, match=cause):
        load(declare(altered("qwen3"), modules, pooling))


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(json.dumps(content))
    return folder


SETTINGS, MODEL = "sentence_bert_config.json", "config_sentence_transformers.json"
FORWARD = {"method": "forward", "method_output_name": "last_hidden_state"}


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"modules.json": [{"path": "", "type": "custom_st.Transformer"}]}, "lists custom_st.Transformer"),
        ({"Transformer/config.json": {}}, "puts the model in Transformer"),
        ({"Pooling/config.json": {"pooling_mode": "mean", "skip_first": 1}}, "skip_first"),
        (
            {
                "Pooling/config.json": {"pooling_mode": "cls", "include_prompt": False},
                MODEL: {"prompts": {"query": "q: "}},
            },
            "include_prompt",
        ),
        ({"Normalize/config.json": {"module_input_name": "token_embeddings"}}, "module_input_name"),
        ({MODEL: {"truncate_dim": 16}}, "truncate_dim"),
        ({MODEL: {"model_type": "SparseEncoder"}}, "SparseEncoder"),
        ({MODEL: {"prompts": {"query": "q: "}, "default_prompt_name": "other"}}, "default_prompt_name"),
        ({SETTINGS: {"modality_config": {"text": FORWARD, "message": FORWARD}}}, "chat template"),
        ({SETTINGS: {"modality_config": {"text": FORWARD | {"method_output_name": "pooler_output"}}}}, "pooler_output"),
        ({SETTINGS: {"processing_kwargs": {"text": {"add_special_tokens": False}}}}, "processing_kwargs"),
        ({SETTINGS: {"config_args": {"is_causal": False}}}, "is_causal"),
        ({"sentence_roberta_config.json": {"transformer_task": "fill-mask"}}, "fill-mask"),
    ],
)
def test_a_setting_that_would_change_an_embedding_is_refused_by_name(altered, files, cause):
    with pytest.raises(LaunchError, match=cause):
        load(write(declare(altered("qwen3"), ["Pooling", "Normalize"], {"pooling_mode": "mean"}), files))


def test_the_limit_is_the_tokenizers_where_newer_files_keep_it(tmp_path):
    save_encoder("bert", tmp_path)
    declare(tmp_path, ["Pooling"], {"embedding_dimension": 32, "pooling_mode": "mean", "include_prompt": True})
    settings = {"transformer_task": "feature-extraction", "modality_config": {"text": FORWARD}}
    model = {"model_type": "SentenceTransformer", "__version__": {}, "prompts": {"query": "", "document": ""}}
    files = {SETTINGS: settings, MODEL: model, "tokenizer_config.json": {"model_max_length": 20}}
    assert load(write(tmp_path, files)).max_positions == 20


@torch.no_grad()
def reference_rows(folder, texts, position, **options):
    """One position's final state for each text, at unit length."""
    tokenizer, model = AutoTokenizer.from_pretrained(folder), AutoModel.from_pretrained(folder)
    rows = [model(**tokenizer(text, return_tensors="pt", **options)).last_hidden_state[0, position] for text in texts]
    return torch.nn.functional.normalize(torch.stack(rows)).numpy()


def save_like_bge(folder, *, is_uncased):
    save_encoder("bert", folder)
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "the", "The", "cat", "CAT", "été", "ÉTÉ", "ete"]
    vocabulary = {word: index for index, word in enumerate(words)}
    BertTokenizer(vocab=vocabulary, do_lower_case=is_uncased).save_pretrained(folder)
    (folder / "sentence_bert_config.json").write_text(json.dumps({"max_seq_length": 32, "do_lower_case": True}))
    return declare(folder, ["Pooling", "Normalize"], {"pooling_mode_cls_token": True})


@pytest.mark.parametrize("is_uncased", [True, False], ids=["uncased tokenizer", "cased tokenizer"])
def test_do_lower_case_embeds_the_lower_cased_text(tmp_path, is_uncased):
    expected = reference_rows(save_like_bge(tmp_path, is_uncased=is_uncased), ["the cat", "été [SEP] cat"], 0)
    with serve_in_thread(model=str(tmp_path), device="cpu") as client:
        assert_rows_match(client.embed(["The CAT", "ÉTÉ [SEP] cat"]), expected)


def save_like_qwen3_embedding(architecture, folder):
    """The body's tensors alone, under a config that names the whole model. Each text gets an end marker."""
    config = (save_tiny_model(architecture, folder, tie_word_embeddings=False) / "config.json").read_text()
    AutoModel.from_pretrained(folder).save_pretrained(folder / "body")
    (folder / "body/config.json").write_text(config)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    marker = tokenizer.pad_token, tokenizer.pad_token_id
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(f"$A {marker[0]}", None, [marker])
    tokenizer.save_pretrained(folder / "body")
    return declare(folder / "body", ["Pooling", "Normalize"], {"pooling_mode_lasttoken": True})


@pytest.fixture(scope="module", params=["qwen3", "gemma3"], ids=["tuned", "batched"])
def headless(request, tmp_path_factory):
    folder = save_like_qwen3_embedding(request.param, tmp_path_factory.mktemp("headless"))
    with serve_in_thread(model=str(folder), device="cpu", max_num_batched_tokens=32, kv_cache_tokens=4096) as client:
        yield client, folder


def test_a_decoder_without_an_lm_head_embeds_as_transformers_does(headless):
    client, folder = headless
    assert_rows_match(client.embed(TEXTS), reference_rows(folder, TEXTS, -1))
    cut = reference_rows(folder, TEXTS[:3], -1, truncation=True, max_length=12)
    assert_rows_match(client.embed(TEXTS[:3], truncate_prompt_tokens=12), cut)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"max_tokens": 1}, "predicts no tokens"),
        ({"max_tokens": 1, "logprobs": 1}, "predicts no tokens"),
        ({"max_tokens": 0, "logprobs": 1}, "predicts no tokens"),
        ({"max_tokens": 0, "prompt_logprobs": 0}, "predicts no tokens"),
        ({"max_tokens": 0, "capture": Capture([2], lens=3)}, "lens needs an LM head"),
    ],
)
def test_a_decoder_without_an_lm_head_refuses_what_needs_one(headless, options, cause):
    with pytest.raises(RequestError, match=cause):
        headless[0].generate("a", **options)
