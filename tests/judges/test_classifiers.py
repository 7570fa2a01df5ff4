"""Classifiers, reward models and cross-encoders with tiny weights, against transformers, PEFT and their own library."""

import random
import shutil

import numpy as np
import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from sentence_transformers import CrossEncoder
from transformers import AutoTokenizer, BertTokenizer

from omni import Capture, LaunchError, Lora, Program, RequestError
from omni.client.derived import classifying_options
from tests.encoder_types import load_classifier, logits_of, run, save_tiny_classifier, try_encoder_in_server
from tests.servers import serve_in_thread
from tests.tiny_models import assert_rows_match

PAD = 1
PROMPTS = [random.Random(length).choices(range(3, 250), k=length) for length in (70, 3, 21, 40)]
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *"abcdefghijklmnopqrstuvwxyz"]


def text(length, seed=0):
    return " ".join(random.Random(length + seed).choices(WORDS[5:], k=length))


def serve(folder, **settings):
    return serve_in_thread(model=str(folder), device="cpu", allow_load=True, **settings)


@pytest.mark.parametrize(
    ("model_type", "overrides", "implementation"),
    [
        ("bert", {}, "tuned"),
        ("roberta", {}, "tuned"),
        ("mpnet", {}, "batched"),
        ("camembert", {}, "batched"),
        ("distilbert", {}, "batched"),
        ("modernbert", {"classifier_pooling": "mean"}, "batched"),
        ("deberta-v2", {"relative_attention": True, "pos_att_type": ["p2c", "c2p"], "position_buckets": 8}, "batched"),
        ("convbert", {}, "plain"),
    ],
)
def test_an_encoders_states_classes_gradients_and_updates_are_transformers(
    tmp_path, model_type, overrides, implementation
):
    trial = try_encoder_in_server(save_tiny_classifier(model_type, tmp_path, **overrides))
    assert trial.implementation == implementation


@pytest.mark.parametrize(("model_type", "cause"), [("xlm", "layer 0 differs"), ("longformer", "global_attention_mask")])
def test_an_encoder_that_would_be_wrong_is_refused(tmp_path, model_type, cause):
    with pytest.raises(LaunchError, match=cause), serve(save_tiny_classifier(model_type, tmp_path)):
        pass


@pytest.mark.parametrize(("model_type", "implementation"), [("llama", "tuned"), ("gpt2", "batched")])
def test_a_reward_model_is_judged_at_its_last_real_token_and_shares_prefixes(tmp_path, model_type, implementation):
    model = load_classifier(save_tiny_classifier(model_type, tmp_path, num_labels=1, pad_token_id=PAD))
    prompts = [*PROMPTS, [*PROMPTS[0], 9], [*PROMPTS[0], PAD, PAD]]
    with serve(tmp_path, max_num_batched_tokens=32) as client:
        assert (client.info().implementation, client.info().generates) == (implementation, False)
        expected = logits_of(model, prompts)
        np.testing.assert_allclose(client.classify(prompts, activation=False), expected, atol=1e-4)
        np.testing.assert_allclose(client.classify(prompts), torch.tensor(expected).sigmoid(), atol=1e-4)
        assert client.stats().cached_tokens
        cut = client.classify(PROMPTS[:1], activation=False, truncate_prompt_tokens=10)
        np.testing.assert_allclose(cut, logits_of(model, [PROMPTS[0][:10]]), atol=1e-4)
        before = client.info().weights_id
        result = client.generate(PROMPTS[2], max_tokens=0, capture=Capture([2, "logits"]))
        assert_rows_match(result.hidden[2], run(model, PROMPTS[2]).hidden_states[2][0].detach())
        every_prefix = logits_of(model, [PROMPTS[2][:end] for end in range(1, 22)])
        np.testing.assert_allclose(result.hidden["logits"], every_prefix, atol=1e-4)
        for options in {"max_tokens": 1}, {"max_tokens": 0, "capture": Capture([2], lens=2)}:
            with pytest.raises(RequestError, match="LM head"):
                client.generate(PROMPTS[0], **options)
        client.update_weights({"score.weight": -model.score.weight.detach()})
        np.testing.assert_allclose(client.classify(prompts, activation=False), -expected, atol=1e-4)
        assert client.info().weights_id != before


@pytest.mark.parametrize(
    ("model_type", "overrides", "targets"),
    [
        ("bert", {}, ["query", "dense"]),
        ("distilbert", {}, ["q_lin", "lin1"]),
        ("modernbert", {"classifier_pooling": "mean"}, ["Wqkv"]),
        ("llama", {"pad_token_id": PAD}, ["q_proj"]),
    ],
)
def test_an_adapter_with_its_own_head_runs_beside_the_base_model(tmp_path, model_type, overrides, targets):
    base = save_tiny_classifier(model_type, tmp_path / "base", **overrides)
    settings = LoraConfig(task_type="SEQ_CLS", r=2, target_modules=targets, init_lora_weights=False)
    trained = get_peft_model(load_classifier(base), settings)
    for weight in (each for name, each in trained.named_parameters() if "modules_to_save" in name):
        weight.data += 0.1 * torch.randn_like(weight)
    trained.save_pretrained(tmp_path / "adapter")
    adapted = PeftModel.from_pretrained(load_classifier(base), tmp_path / "adapter").eval()
    with serve(base) as client:
        client.load("tuned", Lora.from_peft(tmp_path / "adapter"))
        items = [{"prompt": prompt, "lora": lora} for prompt in PROMPTS for lora in (None, "tuned")]
        rows = np.concatenate(
            [each.hidden["logits"] for each in client.map(items, **classifying_options(client.info()))]
        )
    assert_rows_match(rows[0::2], logits_of(load_classifier(base), PROMPTS))
    assert_rows_match(rows[1::2], logits_of(adapted, PROMPTS))


@pytest.fixture(scope="module")
def cross_encoder(tmp_path_factory):
    """As sentence-transformers saves one."""
    folder = save_tiny_classifier("bert", tmp_path_factory.mktemp("bert"), num_labels=1, pad_token_id=0)
    (folder / "chat_template.jinja").unlink()
    BertTokenizer(vocab={word: index for index, word in enumerate(WORDS)}).save_pretrained(folder)
    CrossEncoder(str(folder), max_length=40).save(str(saved := tmp_path_factory.mktemp("saved")))
    return saved


@pytest.mark.parametrize("implementation", ["tuned", "batched"])
def test_pairs_get_their_token_types_and_are_cut_as_their_library_cuts_them(cross_encoder, implementation):
    lengths = [(3, 9), (0, 4), (5, 90), (90, 5), (30, 30), (25, 26), (26, 25), (18, 19), (18, 20), (19, 19)]
    pairs = [(text(first), text(second, 1)) for first, second in lengths]
    with serve(cross_encoder, implementation=implementation) as client:
        scores = client.classify(pairs, truncate_prompt_tokens=-1)
        np.testing.assert_allclose(scores[:, 0], CrossEncoder(str(cross_encoder)).predict(pairs), atol=1e-5)
        with pytest.raises(RequestError, match="maximum context length is 40"):
            client.classify(pairs)
        for prompt, options in ([5, 6], {"text_pair": "a"}), ("a", {"text_pair": "b", "truncate_prompt_tokens": 2}):
            with pytest.raises(RequestError, match=r"text_pair goes with a text|no room for a pair"):
                client.classify([prompt], **options)


def test_a_classifier_with_no_modules_takes_its_tokenizers_limit(cross_encoder, tmp_path):
    (shutil.copytree(cross_encoder, tmp_path / "bare") / "modules.json").unlink()
    with serve(tmp_path / "bare") as client:
        assert client.info().max_model_len == CrossEncoder(str(tmp_path / "bare")).max_seq_length == 40


def score(sites):
    sites["score"] = sites["logits"][:, 0]


def test_a_pairs_gradient_is_autograds(cross_encoder):
    pair, model = (text(4), text(9)), load_classifier(cross_encoder)
    output = model(
        **AutoTokenizer.from_pretrained(cross_encoder)(*pair, return_tensors="pt"), output_hidden_states=True
    )
    (expected,) = torch.autograd.grad(output.logits[0, 0], output.hidden_states[0])
    with serve(cross_encoder) as client:
        options = {"program": Program(score, positions=[0]), "capture": Capture([0], gradient_of="score")}
        result = client.generate(pair[0], text_pair=pair[1], max_tokens=0, **options)
    assert_rows_match(result.gradients[0], expected[0])


@pytest.mark.parametrize(
    ("problem_type", "activate"),
    [
        (None, lambda logits: logits.softmax(1)),
        ("multi_label_classification", torch.sigmoid),
        ("regression", torch.clone),
    ],
)
def test_scores_follow_how_the_model_was_trained(tmp_path, problem_type, activate):
    model = load_classifier(save_tiny_classifier("bert", tmp_path, problem_type=problem_type))
    with serve(tmp_path) as client:
        assert_rows_match(client.classify(PROMPTS), activate(torch.tensor(logits_of(model, PROMPTS))))
        assert client.classify([]).shape == (0, 3)


@pytest.mark.parametrize("settings", [{"quantize": "int8"}, {"dtype": "bfloat16"}, {"load_format": "dummy"}])
def test_a_classifier_takes_the_settings_of_any_model(tmp_path, settings):
    expected = logits_of(load_classifier(save_tiny_classifier("distilbert", tmp_path)), PROMPTS)
    with serve(tmp_path, **settings) as client:
        error = np.abs(client.classify(PROMPTS, activation=False) - expected).max() / np.abs(expected).max()
    assert error > 0.1 if "load_format" in settings else 0 < error < 0.05


def test_a_model_with_no_such_head_refuses_to_classify(tiny):
    with pytest.raises(RequestError, match="no head that classifies"):
        tiny.classify(["Hi"])
