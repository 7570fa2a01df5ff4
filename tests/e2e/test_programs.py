"""Programs through a real server: the shipped ones, their faults, and each way in which one can be given."""

import json

import numpy as np
import pytest
import torch

from omni import (
    Capture,
    Clamp,
    Client,
    Features,
    LaunchError,
    Lora,
    Program,
    RequestError,
    ServerError,
    Steer,
    load_states,
    programs,
)
from omni.cli import main
from omni.kernels.cpu.replay.recording import Recording
from omni.pipeline import Pipeline
from omni.runner.runner import ModelRunner
from tests.hooked_sites import run_hooked
from tests.http.support import CHAT, array_in, gateway_for
from tests.model_types import CRAMPED, load_reference, save_tiny_type
from tests.pipeline.support import stage
from tests.servers import serve_in_thread, wait_until_idle
from tests.tiny_models import assert_rows_match
from tests.weights.test_adapters import save_adapter, with_adapter

PROMPT = list(b"a prompt that is long enough to fill two blocks")
GREEDY = {"max_tokens": 6, "ignore_eos": True}
RANDOM = np.random.default_rng(0)
VECTOR, PROBE = RANDOM.normal(size=(2, 64)).astype("f")
UNIT = torch.from_numpy(VECTOR / np.linalg.norm(VECTOR))
ENCODER, DECODER, SKIP = (RANDOM.normal(size=shape).astype("f") / 20 for shape in [(64, 400), (400, 64), (64, 64)])


def squares(sites):
    sites["squares"] = sites[2][:, :3] ** 2
    sites["total"] = np.cumsum(sites["squares"].sum(-1), axis=0)


def doubling(sites):
    sites[1] *= 2


SQUARES, DOUBLING = Program(squares), Program(doubling)


@pytest.fixture(scope="module")
def client(serve, tiny_llama):
    with serve(model=str(tiny_llama), allow_load=True, allow_watch=True, **CRAMPED) as client:
        yield client


@pytest.fixture(scope="module")
def model(tiny_llama):
    return load_reference(tiny_llama)


def hooked(model, result, edits=None):
    """Every site of the positions that were computed, with the logits."""
    seen, logits = run_hooked(model, result.prompt_token_ids + result.token_ids[:-1], edits)
    assert logits[len(result.prompt_token_ids) - 1 :].argmax(1).tolist() == result.token_ids
    return seen | {"logits": logits.numpy()}


def test_norm_matched_steering(client, model):
    result = client.generate(PROMPT, program=programs.norm_matched_steer(2, VECTOR, 0.5), capture=Capture(3), **GREEDY)
    seen = hooked(model, result, {"resid_pre.2": lambda rows: rows + 0.5 * rows.norm(dim=1, keepdim=True) * UNIT})
    assert_rows_match(result.hidden[3], seen["resid_pre.3"])


def test_capping_follows_a_steer_and_shows_what_it_capped(client):
    steer, capture = Steer(2, UNIT, scale=0.1), Capture([2, "along"])
    uncapped = client.generate(PROMPT, steer=steer, capture=Capture(2), max_tokens=0).hidden[2]
    along = uncapped @ UNIT.numpy()
    high = np.median(along)
    result = client.generate(
        PROMPT, steer=steer, program=programs.cap(2, VECTOR, high=high), capture=capture, max_tokens=0
    )
    np.testing.assert_allclose(result.hidden["along"][:, 0], along, atol=1e-5)
    assert_rows_match(result.hidden[2], uncapped - np.outer(np.maximum(along - high, 0), UNIT))


def test_a_gated_steer_fires_on_an_earlier_probe_and_its_steps_are_replayed(client, model, monkeypatch):
    replays, replay, gates = [], Recording.__call__, []
    program = programs.gated_steer(3, VECTOR, PROBE, probe_layer=1)
    client.generate([1], program=program, **GREEDY)  # the first few steps of a new kind are eager
    monkeypatch.setattr(Recording, "__call__", lambda *args: replays.append(1) or replay(*args))
    result = client.generate(PROMPT, program=program, capture=Capture(["gate", 4]), **GREEDY)
    edits = {
        "resid_pre.1": lambda rows: gates.append((rows @ torch.from_numpy(PROBE) > 0)[:, None]) or rows,
        "resid_pre.3": lambda rows: rows + gates[0] * torch.from_numpy(VECTOR),
    }
    assert_rows_match(result.hidden[4], hooked(model, result, edits)["resid_post.3"])
    assert (result.hidden["gate"] == gates[0].numpy()).all() and 0 < gates[0].float().mean() < 1
    assert len(replays) == (1 + GREEDY["max_tokens"] if client.info().backend == "native" else 0)  # a prompt in two


@pytest.mark.parametrize("is_transcoder", [False, True])
def test_generation_through_a_splice(client, model, is_transcoder):
    own = {"site": "mlp_in.1", "output_site": "mlp_out.1", "skip": SKIP} if is_transcoder else {"site": "mlp_out.1"}
    features, inputs, errors = Features(ENCODER, decoder=DECODER, decoder_bias=VECTOR / 9, top_k=50, **own), [], []

    def spliced(rows):
        read = inputs[0] if is_transcoder else rows
        values, ids = (read @ torch.from_numpy(ENCODER)).topk(50)
        output = (values.relu()[..., None] * torch.from_numpy(DECODER)[ids]).sum(1) + torch.from_numpy(VECTOR / 9)
        output += read @ torch.from_numpy(SKIP) * is_transcoder
        errors.append(rows - output)
        return output

    client.load("spliced", programs.splice(features))
    assert client.info().programs["spliced"].sites == {"features": 400, "error": 64}
    result = client.generate(PROMPT, program="spliced", capture=Capture([4, "error", "features"]), **GREEDY)
    seen = hooked(model, result, {"mlp_in.1": lambda rows: inputs.append(rows) or rows, "mlp_out.1": spliced})
    assert_rows_match(result.hidden[4], seen["resid_post.3"])
    assert_rows_match(result.hidden["error"], errors[0].numpy())
    assert (np.count_nonzero(result.hidden["features"], axis=1) == 50).all()
    client.unload("spliced")
    with pytest.raises(RequestError, match="no program named 'spliced' is loaded"):
        client.generate(PROMPT, program="spliced")


@pytest.mark.parametrize("count", [2, 40])
def test_a_clamp_on_a_transcoder_reads_one_site_and_moves_the_other(client, model, count):
    client.load("coder", Features(ENCODER, decoder=DECODER, site="mlp_in.1", output_site="mlp_out.1"))
    values, inputs = dict.fromkeys(range(0, 5 * count, 5), 2.0), []
    result = client.generate(PROMPT, steer=Clamp("mlp_out.1", "coder", values), capture=Capture(3), **GREEDY)
    edits = {
        "mlp_in.1": lambda rows: inputs.append(rows.numpy()) or rows,
        "mlp_out.1": lambda rows: (
            rows + torch.from_numpy((2 - np.maximum(inputs[0] @ ENCODER, 0)[:, list(values)]) @ DECODER[list(values)])
        ),
    }
    assert_rows_match(result.hidden[3], hooked(model, result, edits)["resid_pre.3"])
    with pytest.raises(RequestError, match=r"'coder' is a transcoder from 'mlp_in\.1' to 'mlp_out\.1'"):
        client.generate(PROMPT, steer=Clamp("mlp_in.1", "coder", values), **GREEDY)


def test_the_probes_equal_torchs(client):
    first, last, queries = ENCODER[:, :9] * 40, DECODER[:9, :1] * 20, ENCODER[:, :2] * 100  # exp of which overflows
    mlp, attention = (
        programs.mlp_probe(2, [first, last], [VECTOR[:9], 0.5], 3),
        programs.attention_probe(2, queries, SKIP[:, :2] / 2, 1),
    )
    asked = [{"prompt": PROMPT, "program": each} for each in (mlp, attention)]
    from_mlp, from_attention = client.map(asked, capture=Capture([2, "score"]), **GREEDY)
    rows = torch.from_numpy(from_mlp.hidden[2]).double()
    scores = (
        (rows @ torch.tensor(first).double() + torch.tensor(VECTOR[:9])).relu() @ torch.tensor(last).double() + 0.5
    ).sigmoid()
    smoothed = [scores[max(0, end - 3) : end].mean() for end in range(1, len(rows) + 1)]
    np.testing.assert_allclose(from_mlp.hidden["score"][:, 0], smoothed, atol=1e-5)
    logits, values = rows @ torch.tensor(queries).double(), rows @ torch.tensor(SKIP[:, :2] / 2).double()
    attended = [((logits[:end].softmax(0) * values[:end]).sum() + 1).sigmoid() for end in range(1, len(rows) + 1)]
    np.testing.assert_allclose(from_attention.hidden["score"][:, 0], attended, atol=1e-3)
    assert logits.max() > 100 and np.ptp(attended) > 0.1


def test_the_logits_are_a_site(client, model):
    def contrasting(sites):
        sites["logits"] = np.where(np.arange(client.info().vocab_size) % 2, -np.inf, sites["logits"] - sites[1][:, :1])

    plain = client.generate(PROMPT, capture=Capture("logits"), **GREEDY)
    assert_rows_match(plain.hidden["logits"], hooked(model, plain)["logits"])
    pooled = client.generate(PROMPT, capture=Capture("logits", pool="mean"), **GREEDY)
    assert_rows_match(pooled.hidden["logits"], plain.hidden["logits"].mean(0, keepdims=True))
    before = client.stats().cached_tokens
    client.generate(PROMPT, program=Program(contrasting), **GREEDY)
    assert client.stats().cached_tokens >= before + 32  # it changes no state, so it shares the plain prefix
    edited = client.generate(PROMPT, program=Program(contrasting), capture=Capture("logits"), logprobs=2, **GREEDY)
    rows = edited.hidden["logits"][len(PROMPT) - 1 :]
    assert rows.argmax(1).tolist() == edited.token_ids and np.isneginf(rows[:, 1::2]).all()
    expected = torch.from_numpy(rows).log_softmax(1).amax(1)
    np.testing.assert_allclose([next(iter(each.values())) for each in edited.logprobs], expected, atol=1e-5)
    with pytest.raises(RequestError, match="capture it at those same positions"):
        client.generate(PROMPT, program=Program(contrasting, "generated"), capture=Capture("logits"), **GREEDY)
    with pytest.raises(RequestError, match="use logit_bias or a program"):
        client.generate(PROMPT, steer=Steer("logits", np.ones(client.info().vocab_size)), **GREEDY)


@pytest.mark.native("SGLang's adapters leave the LM head alone")
def test_an_adapters_own_head_gives_its_logits(client, tiny_llama, tmp_path):
    folder = save_adapter(tiny_llama, tmp_path, target_modules=["lm_head", "q_proj"])
    client.load("head", Lora.from_peft(folder))
    asked = [{"prompt": PROMPT, "lora": name} for name in ("head", None)]
    adapted, plain = client.map(asked, capture=Capture("logits"), max_tokens=0)
    expected = with_adapter(tiny_llama, folder).model(torch.tensor([PROMPT])).logits[0].detach().numpy()
    assert_rows_match(adapted.hidden["logits"], expected)
    assert abs(plain.hidden["logits"] - expected).max() > 0.01


def test_a_new_site_takes_every_reduction_of_a_capture(client):
    program = Program(lambda sites: sites.__setitem__("copy", sites[2] + 0))
    client.load("sae", Features(ENCODER))
    for options in {"lens": 3}, {"project": SKIP}, {"features": "sae"}, {"dtype": "bfloat16"}, {"pool": "mean"}:
        result = client.generate(PROMPT, program=program, capture=Capture([2, "copy"], **options), **GREEDY)
        np.testing.assert_array_equal(result.hidden["copy"], result.hidden[2])


@pytest.mark.parametrize(
    ("site", "options", "reason"),
    [
        ("new", {"capture": Capture("new")}, "the program gave NaN at position 0"),
        (1, {"capture": Capture(3), "max_tokens": 0}, "the program gave NaN at position 0"),
        (1, {}, "a program may have given NaN"),
        ("value.1", {"prompt_logprobs": 1, "max_tokens": 0}, "a program may have given NaN"),
        ("logits", {"temperature": 1}, "a program may have given NaN"),
    ],
)
def test_nan_from_a_program_fails_only_its_own_request(client, site, options, reason):
    def spoiling(sites, number):
        rows = sites[1 if site == "new" else site].copy()
        rows[:, 5] += np.sqrt(number + 0 * rows[:, 0])
        sites[site] = rows

    good, bad = (Program(lambda sites, n=n: spoiling(sites, n)) for n in (2, -2))  # of one form, so they run as one
    options = GREEDY | options | ({"top_k": 1} if "temperature" in options else {})
    alone = client.generate(PROMPT[:5], program=good, **options)
    results = list(client.map([{"prompt": PROMPT[:5], "program": each} for each in (good, bad, good)], True, **options))
    assert isinstance(results[1], ServerError) and reason in str(results[1])
    for result in results[::2]:
        assert (result.token_ids, result.hidden.keys()) == (alone.token_ids, alone.hidden.keys())
        # SGLang's products round a row by its batch.
        assert_same = np.testing.assert_array_equal if client.info().backend == "native" else assert_rows_match
        for name, rows in result.hidden.items():
            assert_same(rows, alone.hidden[name])
    wait_until_idle(client)


def test_a_bad_program_is_refused_by_the_server(client):
    for program, options, reason in [
        (programs.cap(2, np.ones(63), high=1), {}, r"\(MatMul, from line \d+\).*a matrix of 64 rows"),
        (SQUARES, {"capture": Capture(2)}, r"would do nothing.*\['squares', 'total'\]"),
        (SQUARES, {"capture": Capture(["total", "squarez"])}, "did you mean 'squares'"),
        (Program(squares, "prompt"), {"capture": Capture("total")}, "positions are those of its edits"),
        (Program(doubling, [999]), {}, r"the program's positions \[999\] are never reached"),
        (doubling, {}, r"no code travels: trace it with Program\(function\)"),
    ]:
        with pytest.raises(RequestError, match=reason):
            client.generate(PROMPT, program=program, **options, **GREEDY)


@pytest.mark.native("SGLang has a budget of its own")
def test_a_costly_program_is_charged_to_the_steps_budget(client, monkeypatch):
    steps, launch = [], ModelRunner.launch
    monkeypatch.setattr(ModelRunner, "launch", lambda *args: steps.append(args[1].num_rows) or launch(*args))
    costly = programs.splice(Features(np.tile(ENCODER, 10), decoder=np.tile(DECODER, (10, 1)), site=2), "generated")
    for program, most in (DOUBLING, 8), (costly, 4):
        steps.clear()
        list(client.map([[token_id] for token_id in range(8)], program=program, max_tokens=15, ignore_eos=True))
        assert max(steps) == most


def test_a_watcher_runs_its_own_program_on_others_requests(client):
    with (
        Client(client.address) as watcher,
        watcher.watch(Capture("total", "generated"), lossless=True, program=SQUARES) as chunks,
    ):
        result = client.generate(PROMPT, program=DOUBLING, capture=Capture(2), **GREEDY)
        seen = []
        while not (seen and seen[-1].finish_reason):
            seen.append(next(chunks))
    expected = np.cumsum((result.hidden[2][:, :3] ** 2).sum(1))[len(PROMPT) :]
    np.testing.assert_allclose(np.concatenate([each.hidden["total"][:, 0] for each in seen]), expected, rtol=1e-5)
    with pytest.raises(RequestError, match="watchers only observe, and this program edits 1"):
        client.watch(Capture(2), lossless=True, program=DOUBLING)
    with pytest.raises(RequestError, match="lossless=True"):
        client.watch(Capture("total"), lossless=False, program=SQUARES)


def test_a_program_goes_over_http_as_json_or_by_name(client):
    vocab_size = client.info().vocab_size
    masking = Program(
        lambda sites: sites.__setitem__("logits", np.where(np.arange(vocab_size) == 70, sites["logits"], -np.inf))
    )
    client.load("squares", SQUARES)
    expected = client.generate(PROMPT, program=SQUARES, capture=Capture(["squares", "total"]), **GREEDY)
    with gateway_for(client) as http:
        for program in SQUARES.to_json(), "squares":
            extra = {"program": program, "capture": {"layers": ["squares", "total"]}, "ignore_eos": True}
            reply = http.openai.completions.create(
                model="", prompt=PROMPT, max_tokens=6, temperature=0, extra_body=extra
            )
            states = reply.choices[0].hidden_states
            np.testing.assert_equal({name: array_in(rows) for name, rows in states["layers"].items()}, expected.hidden)
        chat = http.post(
            "/v1/chat/completions",
            messages=CHAT,
            program=masking.to_json(),
            max_tokens=3,
            logprobs=True,
            top_logprobs=2,
        )
        assert chat["choices"][0]["message"]["content"] == "FFF"
        assert (
            http.post("/v1/responses", input="Hi", program=masking.to_json(), max_output_tokens=16)["output"][0][
                "content"
            ][0]["text"]
            == "F" * 16
        )
        assert "Invalid value 'Exec'" in http.refusal(
            "/v1/completions", {"prompt": "a", "program": {"operations": [{"op": "Exec"}]}}
        )
        assert "no program named 'x'" in http.refusal(
            "/v1/completions", {"prompt": "a", "program": "x", "capture": {"layers": [1]}}
        )


def test_a_pipeline_takes_programs_in_its_config_and_from_callers(client, model):
    client.load("squares", SQUARES)
    expected = client.generate(PROMPT, program="squares", capture=Capture("total"), **GREEDY).hidden["total"]
    thinker = stage("thinker", "Generate", address=client.address, program="squares", capture={"layers": ["total"]})
    with Pipeline([thinker, stage("norms", "Relay")]) as pipeline:
        np.testing.assert_equal(pipeline.generate(PROMPT, **GREEDY).hidden["total"], expected)
        halving = Program(lambda sites: squares(sites) or sites.__setitem__("total", sites["total"] / 2))
        pipeline.load("halving", halving)
        assert "halving" in pipeline.info().programs
        for program in halving, "halving":
            np.testing.assert_equal(pipeline.generate(PROMPT, program=program, **GREEDY).hidden["total"], expected / 2)
        if client.info().backend == "native":
            np.testing.assert_equal(pipeline.weights("model.norm.weight"), model.model.norm.weight.detach().numpy())


def test_a_harvest_stores_a_programs_sites_and_resumes_only_with_it(client, tmp_path):
    def harvest(program):
        flags = ["--out", tmp_path / "out", "--layers", "2,total", "--program", program, "--connect", client.address]
        with pytest.raises(SystemExit) as exit_info:
            main(list(map(str, ["harvest", tmp_path / "rows.jsonl", *flags])))
        return exit_info.value.code

    (tmp_path / "rows.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in ("one", "and two")))
    SQUARES.save(tmp_path / "p.safetensors")
    client.load("squares", SQUARES)
    client.load("other", Program(lambda sites: sites.__setitem__("total", sites[1][:, 0])))
    assert not harvest(tmp_path / "p.safetensors") and not harvest("squares")
    assert "--program is different" in harvest("other")
    for row in (states := load_states(tmp_path / "out")):
        np.testing.assert_allclose(row.hidden["total"][:, 0], np.cumsum((row.hidden[2][:, :3] ** 2).sum(1)), rtol=1e-5)
    assert len(states) == 2


def test_a_harvest_finds_the_assistants_turns_for_a_program(client, tmp_path):
    chat = [*CHAT, {"role": "assistant", "content": "Fine"}, {"role": "user", "content": "Good"}]
    (tmp_path / "rows.jsonl").write_text(json.dumps({"messages": chat}))
    (program := Program(doubling, "assistant")).save(tmp_path / "p.safetensors")
    client.load("turns", program)
    command = ["harvest", tmp_path / "rows.jsonl", "--out", tmp_path / "out", "--connect", client.address]
    for given, outcome in ("turns", "give the program's file"), (tmp_path / "p.safetensors", "None|0"):
        with pytest.raises(SystemExit, match=outcome):
            main(list(map(str, [*command, "--layers", 1, "--max-tokens", 3, "--program", given])))
    expected = client.generate(chat, program=program, capture=Capture(1), max_tokens=3)
    np.testing.assert_equal(load_states(tmp_path / "out")[0].hidden[1], expected.hidden[1])


def test_deny_tells_a_program_that_edits_from_one_that_reads(serve, tiny_llama, tmp_path):
    DOUBLING.save(path := tmp_path / "p")
    with serve(model=str(tiny_llama), device="cpu", deny="steer", programs=[f"doubling={path}"]) as client:
        assert client.generate(PROMPT, program=SQUARES, capture=Capture("total")).hidden["total"].any()
        for program in DOUBLING, "doubling":
            with pytest.raises(RequestError, match="a program that edits counts as a steer"):
                client.generate(PROMPT, program=program)
        with pytest.raises(RequestError, match="--allow-load"):
            client.weights("model.norm.weight")
    with (
        serve_in_thread(backend="fake", deny="program") as client,
        pytest.raises(RequestError, match="program is denied"),
    ):
        client.generate(PROMPT, program=SQUARES)


@pytest.mark.native("it uses the fake backend")
def test_the_fake_backend_runs_programs_that_only_read():
    with serve_in_thread(backend="fake", draft_tokens=3) as client:
        result = client.generate("Hello", program=SQUARES, capture=Capture([2, "total"]), max_tokens=20)
        np.testing.assert_allclose(
            result.hidden["total"][:, 0], np.cumsum((result.hidden[2][:, :3] ** 2).sum(1)), rtol=1e-5
        )
        for options, name in (
            ({"program": DOUBLING}, "a program that edits"),
            ({"capture": Capture("logits")}, '"logits"'),
        ):
            with pytest.raises(RequestError, match=f"{name} needs a real model"):
                client.generate("Hello", **options)


def test_a_monitor_can_be_smoothed_and_stops_where_its_program_says(serve, tiny_llama, client, tmp_path):
    def smoothed(sites):
        sites["score"] = programs.moving_average(np.tanh(sites[2] @ PROBE * 9) * 5, 4)

    (program := Program(smoothed)).save(path := tmp_path / "p")
    capture = Capture("score", "generated", include_last=True)
    free = client.generate(PROMPT, program=program, capture=capture, max_tokens=30, ignore_eos=True)
    scores = free.hidden["score"][:, 0]
    threshold, stop = float(scores.max()), int(scores.argmax())
    monitor = {"name": "smooth", "program": str(path), "threshold": threshold, "positions": "generated"}
    settings = {"monitors": [monitor], "audit_log": str(tmp_path / "log"), "allow": "capture"}
    settings |= {"draft": "ngram"} if client.info().backend == "native" else {}
    with serve(model=str(tiny_llama), **CRAMPED, **settings) as monitored:
        for _ in "cold", "cached":
            result = monitored.generate(
                PROMPT, program=SQUARES, capture=Capture("total"), max_tokens=30, ignore_eos=True
            )
            assert (result.finish_reason, result.token_ids) == ("content_filter", free.token_ids[:stop])
            assert result.positions.tolist() == list(range(len(PROMPT) + stop))
        with pytest.raises(RequestError, match="it could blind a monitor, so it needs --allow steer"):
            monitored.generate(PROMPT, program=DOUBLING)
    flags = [json.loads(line) for line in (tmp_path / "log").read_text().splitlines()]
    assert [(each["position"], each["score"]) for each in flags] == [(len(PROMPT) + stop, threshold)] * 2 and stop > 3


@pytest.mark.parametrize(
    ("program", "more", "reason"),
    [
        (DOUBLING, {}, "a monitor only reads"),
        (SQUARES, {}, "must have a site 'score' of width 1"),
        (SQUARES, {"layer": 1}, "either `layer` and `probe`, or `program`"),
        (SQUARES, {"program": "/nowhere"}, "can't read the program /nowhere"),
    ],
)
@pytest.mark.native("it uses the fake backend")
def test_a_monitor_with_a_bad_program_stops_the_launch(tmp_path, program, more, reason):
    program.save(tmp_path / "p")
    monitor = {"name": "mine", "program": str(tmp_path / "p")} | more
    with pytest.raises(LaunchError, match=reason), serve_in_thread(backend="fake", monitors=[monitor]):
        pass


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("llama", {}),
        ("qwen2", {"dtype": "bfloat16"}),
        ("gpt2", {}),
        ("qwen3_moe", {}),
        ("gemma2", {"implementation": "plain"}),
    ],
)
@pytest.mark.native("SGLang's weights can't be read back")
def test_every_weight_can_be_read_back_and_follows_updates(name, settings, tmp_path):
    weights = load_reference(folder := save_tiny_type(name, tmp_path)).state_dict()
    with serve_in_thread(model=str(folder), device="cpu", allow_load=True, **settings) as client:
        for own, tensor in weights.items():
            rounded = tensor.bfloat16().float() if settings.get("dtype") and tensor.ndim > 1 else tensor
            np.testing.assert_array_equal(client.weights(own), rounded.numpy(), err_msg=own, strict=True)
        client.update_weights({"lm_head.weight": torch.ones_like(weights["lm_head.weight"])})
        assert (client.weights("lm_head.weight") == 1).all()
        with pytest.raises(RequestError, match=r"did you mean '.*\.weight'"):
            client.weights(next(iter(weights))[:-1])
