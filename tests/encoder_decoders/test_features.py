"""Each feature works on an encoder-decoder, or is refused by name."""

import json

import numpy as np
import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.numpy import save_file

from omni import Capture, Guide, LaunchError, Lora, Program, RequestError, ServerError, Steer
from omni.cli import main
from omni.client.chunks import join_chunks
from omni.data import StateDataset
from omni.interop.transformer_lens import boot
from omni.kernels.quantized import widened
from omni.models.live_weights import Rounding
from omni.pipeline import Pipeline
from tests.encoder_decoder_types import (
    CRAMPED,
    START,
    assert_like_transformers,
    expected_for,
    save_tiny_encoder_decoder,
)
from tests.http.support import arrays_in, gateway_for
from tests.model_types import load_reference
from tests.pipeline.support import stage
from tests.servers import serve_in_thread, wait_until_idle
from tests.tiny_models import assert_rows_match

SOURCE = list(range(40, 61))
ASKED = {"max_tokens": 5, "ignore_eos": True}
VECTOR = np.random.default_rng(0).normal(size=64).astype(np.float32)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_tiny_encoder_decoder("t5", tmp_path_factory.mktemp("t5"))


@pytest.fixture(scope="module")
def reference(folder):
    return load_reference(folder)


@pytest.fixture(scope="module")
def client(folder):
    with serve_in_thread(model=str(folder), allow_load=True, allow_watch=True, overlap=True, **CRAMPED) as client:
        yield client
        wait_until_idle(client)


def adding(positions):
    def edit(rows):
        rows = rows.clone()
        rows[positions] += torch.from_numpy(VECTOR)
        return rows

    return edit


@pytest.mark.parametrize(
    ("site", "positions"),
    [
        ("encoder.1", [0, 20]),
        ("encoder.mlp_out.2", [-1]),
        ("encoder.final", [17]),
        (1, [0, 3]),
        ("cross_attn_out.0", [2]),
    ],
)
def test_a_steer_edits_the_positions_of_its_own_half_and_shares_no_cache(client, reference, site, positions):
    asked = {"prompt": SOURCE, "capture": Capture([0, "final"]), "decoder_prompt": SOURCE}
    steers = None, Steer(site, VECTOR, positions=positions), None
    plain, steered, again = client.map([asked | {"steer": each} for each in steers], **ASKED)
    assert_like_transformers(steered, reference, {site: adding(positions)})
    assert_like_transformers(plain, reference)
    assert_like_transformers(again, reference)
    assert not np.allclose(steered.hidden["final"][:22], plain.hidden["final"][:22], atol=1e-2)


@pytest.mark.parametrize("site", ["encoder.1", 1])
def test_states_that_overflow_fail_only_their_own_request(client, reference, site):
    def overflow(sites):
        sites[site] = sites[site] * 1e30 * 1e30

    huge = {"prompt": SOURCE, "program": Program(overflow)}
    for length in range(1, 9):  # later requests get the pages that it has left
        short = [{"prompt": SOURCE[:length]}, {"prompt": SOURCE[length:]}]
        spoiled, *others = client.map([huge, *short], True, capture=Capture("final"), **ASKED)
        assert isinstance(spoiled, ServerError)
        for result in others:
            assert_like_transformers(result, reference)


def test_a_patch_of_the_encoders_output_gives_the_other_sources_reply(client):
    other = client.generate(SOURCE[::-1], capture=Capture("encoder.final"), logprobs=0, **ASKED)
    own, patched = (
        client.generate(SOURCE, steer=steer, logprobs=0, **ASKED)
        for steer in (None, Steer.patch(other, "encoder.final"))
    )
    assert patched.logprobs == other.logprobs != own.logprobs


def test_a_program_edits_both_halves_and_makes_a_site_of_either(client, reference):
    def function(sites):
        sites["encoder.2"] = sites["encoder.2"] - 0.5 * sites["encoder.1"]
        sites[1] = sites[1] * 2
        sites["total"] = np.cumsum(sites["encoder.final"][:, :3], axis=0)

    earlier = {}
    edits = {
        "encoder.1": lambda rows: earlier.setdefault("rows", rows),
        "encoder.2": lambda rows: rows - 0.5 * earlier["rows"],
        1: lambda rows: rows * 2,
    }
    decoded, total = (
        client.generate(SOURCE, program=Program(function), capture=Capture(site), **ASKED)
        for site in ("final", "total")
    )
    assert_like_transformers(decoded, reference, edits)
    assert_rows_match(total.hidden["total"], expected_for(reference, decoded, edits)["encoder.final"][:, :3].cumsum(0))


@pytest.mark.parametrize(
    ("site", "positions", "expected"),
    [
        ("encoder.2", "last_prompt", [20]),
        ("encoder.2", [1, -2], [1, 19]),
        (1, "prompt", [0, 1, 2]),
        (1, "generated", [3, 4, 5, 6]),
        (1, [-1, 4], [2, 4]),
    ],
)
def test_positions_count_from_the_start_of_their_own_half(client, reference, site, positions, expected):
    result = client.generate(SOURCE, decoder_prompt="ab", capture=Capture(site, positions), **ASKED)
    assert (result.encoder_token_ids, result.prompt_token_ids) == (SOURCE, [START, *b"ab"])
    assert result.positions.tolist() == expected
    assert_rows_match(result.hidden[site], expected_for(reference, result)[site][expected])


def test_a_given_reply_is_scored(client, reference):
    result = client.generate(SOURCE, decoder_prompt=SOURCE[:18], max_tokens=1, prompt_logprobs=0)
    logprobs = torch.from_numpy(expected_for(reference, result)["logits"]).log_softmax(1)
    actual = [entry[token] for entry, token in zip(result.prompt_logprobs[1:], SOURCE[:18], strict=True)]
    assert result.prompt_logprobs[0] is None
    np.testing.assert_allclose(actual, logprobs[range(18), SOURCE[:18]], atol=1e-3)


def test_penalties_and_guides_see_only_the_decoders_tokens(client, reference):
    settings = {"repetition_penalty": 3.0, "max_new_tokens": 12, "min_new_tokens": 12}
    (expected,) = reference.generate(torch.tensor([SOURCE]), **settings).tolist()
    assert client.generate(SOURCE, repetition_penalty=3.0, max_tokens=12, ignore_eos=True).token_ids == expected[1:]
    assert client.generate(SOURCE, guide=Guide(choice=["yes"]), max_tokens=9).text == "yes"


def test_the_lens_reads_the_decoder_and_an_embedding_the_encoder(client, reference):
    result = client.generate(SOURCE, capture=Capture(client.info().num_layers, lens=1), **ASKED)
    assert next(iter(result.hidden.values()))[:, 0].tolist() == result.token_ids
    mean = expected_for(reference, client.generate(SOURCE, **ASKED))["encoder.final"].mean(0)
    assert_rows_match(client.embed([SOURCE]), [mean / np.linalg.norm(mean)])


@pytest.mark.parametrize("site", ["encoder.2", 1])
def test_a_watcher_gets_either_half_of_a_source_that_is_cached(client, reference, site):
    client.generate(SOURCE, **ASKED)
    with client.watch(Capture(site), lossless=True) as watch:
        client.generate(SOURCE, **ASKED)
        chunks = [next(watch)]
        while not chunks[-1].finish_reason:
            chunks.append(next(watch))
    assert_like_transformers(join_chunks(chunks), reference)


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
def test_an_adapter_changes_both_halves_of_only_its_own_requests(client, folder, reference, tmp_path):
    torch.manual_seed(0)
    settings = LoraConfig(r=3, task_type="SEQ_2_SEQ_LM", target_modules=["q", "k", "v", "wo"], init_lora_weights=False)
    get_peft_model(load_reference(folder), settings).save_pretrained(tmp_path)
    client.load("tuned", Lora.from_peft(tmp_path))
    requests = [
        {"lora": name, "capture": Capture(site)} for site in ("encoder.final", "final") for name in (None, "tuned")
    ]
    merged = PeftModel.from_pretrained(load_reference(folder), tmp_path).merge_and_unload()
    results = client.map([each | {"prompt": SOURCE} for each in requests], **ASKED)
    for request, result in zip(requests, results, strict=True):
        assert_like_transformers(result, merged if request["lora"] else reference)


def test_quantize_rounds_both_halves(folder):
    reference = load_reference(folder)
    for name, weight in reference.named_parameters():
        if weight.ndim == 2 and "relative_attention_bias" not in name:
            weight.data = widened(Rounding(8)(weight.data, "table" if name == "shared.weight" else "linear"))
    with serve_in_thread(model=str(folder), quantize="int8", **CRAMPED) as client:
        for site in "encoder.final", "final":
            assert_like_transformers(client.generate(SOURCE, capture=Capture(site), **ASKED), reference)


def test_guesses_and_a_monitor_keep_the_decoders_positions(folder, reference, tmp_path):
    table = reference.shared.weight.detach().numpy()
    save_file({"weight": 50 * table[35] / np.square(table[35]).sum(), "bias": np.array(-45, "f")}, tmp_path / "probe")
    monitor = {"name": "hash", "layer": 0, "probe": str(tmp_path / "probe")}
    settings = {"monitors": [monitor], "audit_log": str(tmp_path / "log"), "allow": ["capture"], "draft": "ngram"}
    with serve_in_thread(model=str(folder), **CRAMPED | settings) as client:
        result = client.generate("a#b", max_tokens=40, ignore_eos=True, capture=Capture(1))
        assert_like_transformers(result, reference)
        assert len(result.token_ids) == 40 and client.stats().accepted_tokens
        stopped = client.generate(SOURCE, guide=Guide(choice=["ab#c"]), max_tokens=9, capture=Capture(1))
    assert (stopped.text, stopped.positions.tolist()) == ("ab", [0, 1, 2])
    entry = json.loads((tmp_path / "log").read_text())
    assert (entry["position"], entry["token_id"]) == (3, 35)
    with (
        pytest.raises(LaunchError, match="it reads the encoder"),
        serve_in_thread(model=str(folder), monitors=[monitor | {"layer": "encoder.0"}], **CRAMPED),
    ):
        pass


def test_the_transformer_lens_bridge_refuses_it(client):
    with pytest.raises(ValueError, match="is an encoder-decoder"):
        boot(client.address)


def test_over_http(client):
    expected = client.generate(SOURCE, decoder_prompt="ab", capture=Capture("encoder.1"), **ASKED)
    with gateway_for(client) as http:
        asked = {"prompt": SOURCE, "temperature": 0, "decoder_prompt": "ab", **ASKED}
        reply = http.post("/v1/completions", capture={"layers": ["encoder.1"]}, return_token_ids=True, **asked)
        assert "encoder-decoder" in http.refusal("/v1/completions", asked | {"echo": True})
        assert "encoder-decoder" in http.refusal("/lens/attention", {"token_ids": [5], "block": 0})
    (choice,) = reply["choices"]
    assert (choice["token_ids"], choice["encoder_token_ids"]) == (expected.token_ids, SOURCE)
    assert reply["usage"]["prompt_tokens"] == len(SOURCE) + 3
    assert_rows_match(arrays_in(choice, "layers")["encoder.1"], expected.hidden["encoder.1"])


@pytest.mark.slow
def test_as_a_pipelines_stage(folder, reference):
    with Pipeline([stage("model", "Generate", model=str(folder), device="cpu")]) as pipeline:
        result = pipeline.generate(SOURCE, decoder_prompt="ab", capture=Capture("encoder.1"), **ASKED)
    assert result.prompt_token_ids == [START, *b"ab"]
    assert_like_transformers(result, reference)


def mixed(sites):
    sites[1] = sites[1] + sites["encoder.1"]


def metric(sites):
    sites["metric"] = sites[2][:, 0]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"capture": Capture([1, "encoder.1"])}, "'encoder.1' has the encoder's positions and 1 the decoder's"),
        ({"program": Program(mixed)}, "can't be used together"),
        ({"capture": Capture("encoder.1", "generated")}, "the encoder has no positions 'generated'"),
        (
            {"steer": Steer("encoder.1", VECTOR, positions=[21])},
            "the encoder reads only the prompt, at positions 0 to 20",
        ),
        ({"capture": Capture("encoder.1", lens=1)}, "lens"),
        ({"capture": Capture("encoder.9")}, "encoder.9"),
        ({"program": Program(metric), "capture": Capture(1, gradient_of="metric")}, "gradient_of.*encoder-decoder"),
        ({"prompt": None, "prompt_embeds": VECTOR[None]}, "prompt_embeds"),
        ({"decoder_prompt": [999]}, "decoder_prompt"),
        ({"prompt": [5] * 3000}, "3000 tokens"),
        ({"prompt": [5] * 200}, "beside the encoder's 208, the KV cache allows a maximum context length of 0"),
    ],
)
def test_what_would_be_wrong_is_refused(client, options, cause):
    with pytest.raises(RequestError, match=cause):
        client.generate(**{"prompt": SOURCE} | ASKED | options)


def test_data_sets_refuse_it(client, tmp_path):
    (tmp_path / "rows.txt").write_text("one\n")
    with pytest.raises(SystemExit, match="is an encoder-decoder"):
        main(
            [
                "harvest",
                f"{tmp_path}/rows.txt",
                "--out",
                f"{tmp_path}/out",
                "--layers",
                "1",
                "--connect",
                client.address,
            ]
        )
    with pytest.raises(LaunchError, match="is an encoder-decoder"), gateway_for(client, states_dir=str(tmp_path)):
        pass
    with pytest.raises(RequestError, match="encoder-decoder"):
        next(iter(StateDataset(client.address, ["one"], Capture(1))))


def test_any_other_model_refuses_a_decoder_prompt(tiny):
    with pytest.raises(RequestError, match="decoder_prompt applies to encoder-decoders"):
        tiny.generate("a", decoder_prompt="b")
