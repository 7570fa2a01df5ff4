"""The talker alone on a server, fed with the rows of transformers' thinker."""

import json
import shutil
import time

import numpy as np
import pytest
import torch

from omni import Capture, Steer
from omni.client.chunks import join_chunks
from omni.errors import LaunchError, OmniError, PromptTooLongError, RequestError, ServerError
from omni.models.speech.qwen3_talker import Qwen3Talker
from omni.models.speech.talker import Hearing, Script
from omni.models.weights import StoredWeights
from omni.pipeline import Chunk
from tests.qwen3_omni.checkpoint import ACCEPT_LAYER, CODEBOOK_SIZE, TOKEN_IDS
from tests.qwen3_omni.reference import audio, image, turn
from tests.servers import serve_in_thread, wait_until, wait_until_idle
from tests.tiny_models import assert_rows_match

pytestmark = pytest.mark.slow

MAX_TOKENS, MAX_FRAMES = 7, 14
GREEDY = {"temperature": 0, "max_tokens": MAX_FRAMES, "repetition_penalty": 1.05, "speaker": "ethan"}
CONVERSATIONS = [
    [turn("user", "Say something nice.")],
    [turn("system", "Be brief."), turn("user", "One"), turn("assistant", "Two"), turn("user", "Three")],
    [turn("user", audio(0), "What is this?")],
    [turn("user", image(0), "and", image(1, 160, 64), audio(1))],
]


def grids_of(inputs):
    starts = (inputs["input_ids"][0] == TOKEN_IDS["<|vision_start|>"]).nonzero().flatten().tolist()
    sizes = inputs["image_grid_thw"].tolist() if starts else []
    return [(start + 1, height // 2, width // 2) for start, (_, height, width) in zip(starts, sizes, strict=True)]


class Case:
    def __init__(self, reference, messages):
        inputs = reference.inputs(messages)
        self.token_ids = inputs["input_ids"][0].tolist()
        self.grids = grids_of(inputs)
        _, states = reference.think(messages, MAX_TOKENS)
        self.rows = np.stack([states[0], states[ACCEPT_LAYER]])
        self.codes = reference.speak(messages, MAX_TOKENS, MAX_FRAMES).codes.tolist()

    def open(self, client, **options):
        return client.open(self.token_ids, media_options={"grids": self.grids}, **GREEDY | options)

    def start(self, client, **options):
        send(live := self.open(client, **options), self.rows)
        live.end()
        return live


def send(live, rows):
    live.send(Chunk(hidden={0: rows[0], ACCEPT_LAYER: rows[1]}))


def heard(live):
    with live:
        return join_chunks(list(live))


def frames_of(live):
    return heard(live).data["codes"].tolist()


def serving(folder, **settings):
    return serve_in_thread(model=str(folder), talker=True, device="cpu", **{"kv_cache_tokens": 4096} | settings)


@pytest.fixture(scope="module")
def cases(omni_reference):
    return [Case(omni_reference, messages) for messages in CONVERSATIONS]


@pytest.fixture(scope="module")
def roomy(tiny_omni):
    with serving(tiny_omni, max_waiting_requests=1024) as client:
        assert not client.info().fallbacks
        yield client
        wait_until_idle(client)


@pytest.fixture(scope="module")
def cramped(tiny_omni):
    with serving(tiny_omni, max_num_seqs=5, max_num_batched_tokens=13, kv_cache_tokens=96) as client:
        yield client
        wait_until_idle(client)


def test_frames_equal_transformers_alone(roomy, cases):
    for case in cases:
        assert frames_of(case.start(roomy)) == case.codes


@pytest.mark.parametrize("seed", range(3))
def test_frames_equal_transformers_however_rows_arrive_and_blocks_are_lost(cramped, cases, seed):
    rng, before = np.random.default_rng(seed), cramped.stats().preemptions
    started = {case.open(cramped): case for case in cases * 2}
    unheard = {live: case.rows for live, case in started.items()}
    while unheard:
        live = list(unheard)[rng.integers(len(unheard))]
        given, unheard[live] = np.split(unheard[live], [rng.choice([1, 1, 2, 20])], axis=1)
        send(live, given)
        if not unheard[live].size:
            live.end()
            del unheard[live]
        time.sleep(rng.choice([0, 0.003]))
    for live, case in started.items():
        assert frames_of(live) == case.codes
    assert cramped.stats().preemptions > before


def test_a_request_without_its_next_row_holds_up_no_one_and_loses_its_blocks(cramped, cases):
    case, before = cases[0], cramped.stats().preemptions
    given, rest = np.split(case.rows, [len(case.token_ids) + 2], axis=1)
    send(starved := case.open(cramped), given)
    frames = []
    while len(frames) < 2:
        frames += next(starved).data.get("codes", np.empty(0)).tolist()
    wait_until(lambda: cramped.stats().parked == 1)
    assert [frames_of(each) for each in [case.start(cramped), case.start(cramped)]] == [case.codes] * 2
    assert cramped.stats().preemptions > before
    send(starved, rest)
    starved.end()
    assert frames + frames_of(starved) == case.codes


def test_seeded_sampling_depends_on_the_seed_alone(roomy, cramped, cases):
    alone = [frames_of(cases[0].start(roomy, temperature=0.9, seed=seed)) for seed in range(4)]
    together = [cases[0].start(cramped, temperature=0.9, seed=seed) for seed in range(4)]
    assert list(map(frames_of, together)) == alone
    assert len({str(frames) for frames in alone}) == 4
    assert np.max(np.concatenate(alone)) < CODEBOOK_SIZE


def test_sampled_codes_follow_the_distribution_of_transformers(roomy, cases, omni_reference):
    """A frame's first code, and its second given the likeliest first."""
    talker, logits = omni_reference.model.talker, []
    hooks = [talker.codec_head, talker.code_predictor.lm_head[0]]
    hooks = [head.register_forward_hook(lambda _, __, output: logits.append(output[0, -1])) for head in hooks]
    omni_reference.speak(CONVERSATIONS[0], MAX_TOKENS, 1)
    for hook in hooks:
        hook.remove()
    first = (logits[0][:CODEBOOK_SIZE] / 0.2).softmax(0).numpy()
    ranked, order = logits[1].topk(50)
    ranked = ranked.softmax(0)
    ranked[ranked.cumsum(0) - ranked >= 0.8] = 0
    second = torch.zeros(CODEBOOK_SIZE).scatter(0, order, ranked / ranked.sum()).numpy()

    started = [cases[0].start(roomy, temperature=0.2, seed=seed, max_tokens=1) for seed in range(600)]
    frames = np.concatenate(list(map(frames_of, started)))
    for codes, expected in (frames[:, 0], first), (frames[frames[:, 0] == first.argmax(), 1], second):
        counts, means = np.bincount(codes, minlength=CODEBOOK_SIZE), len(codes) * expected
        assert len(codes) > 100
        assert not counts[expected == 0].any()
        assert (np.abs(counts - means) < 4 * np.sqrt(means) + 1).all()


@pytest.mark.parametrize("num_frames", [0, 3])
def test_speech_stops_at_the_end_code_even_before_the_first_frame(roomy, cases, monkeypatch, num_frames):
    plain, gains = Qwen3Talker.next_frames, iter([0] * num_frames + [1e4])

    def ending(talker, step):
        step.logits[:, talker.config.codec_eos_token_id] += next(gains)
        return plain(talker, step)

    monkeypatch.setattr(Qwen3Talker, "next_frames", ending)
    result = heard(cases[0].start(roomy))
    assert (result.data["codes"].tolist(), result.finish_reason) == (cases[0].codes[:num_frames], "stop")


def test_reply_of_one_token_is_silent(roomy, cases):
    send(live := cases[0].open(roomy), cases[0].rows[:, : len(cases[0].token_ids)])
    live.end()
    result = heard(live)
    assert (result.data, result.finish_reason) == ({}, "stop")


def test_speech_is_cut_where_the_cache_is_full_and_a_longer_prompt_is_refused(cramped, cases):
    result = heard(cases[0].start(cramped, max_tokens=4095, fit_max_tokens=True))
    assert len(result.data["codes"]) + len(result.prompt_token_ids) in (96, 97)
    assert result.finish_reason == "length"
    with pytest.raises(PromptTooLongError):
        heard(cramped.open(cases[0].token_ids * 5))


def test_a_failed_step_ends_only_its_own_requests(roomy, cases, monkeypatch):
    given, rest = np.split(cases[0].rows, [len(cases[0].token_ids)], axis=1)
    send(parked := cases[0].open(roomy), given)
    wait_until(lambda: roomy.stats().parked == 1)
    with monkeypatch.context() as patch:
        patch.setattr(Qwen3Talker, "next_frames", lambda *_: 1 / 0)
        with pytest.raises(ServerError):
            heard(cases[0].start(roomy))
    send(parked, rest)
    parked.end()
    assert frames_of(parked) == cases[0].codes


def test_closing_frees_requests_that_have_all_some_or_none_of_their_rows(cramped, cases):
    started = [cases[0].start(cramped), cases[1].open(cramped), cases[2].open(cramped)]
    send(started[1], cases[1].rows[:, :-2])
    for live in started:
        live.close()
    wait_until_idle(cramped)
    assert cramped.stats().kv_tokens_used == 0


def test_it_is_captured_and_steered_as_a_hook_would(roomy, cases, omni_reference):
    vector, rows = torch.randn(64, generator=torch.Generator().manual_seed(0)), []
    with omni_reference.model.talker.model.layers[1].register_forward_pre_hook(
        lambda _, args: (rows.append(args[0][0] + vector) or rows[-1][None], *args[1:])
    ):
        expected = omni_reference.speak(CONVERSATIONS[3], MAX_TOKENS, MAX_FRAMES).codes.tolist()
    result = heard(cases[3].start(roomy, capture=Capture(1), steer=Steer(1, vector.numpy())))
    assert result.data["codes"].tolist() == expected != cases[3].codes
    assert_rows_match(result.hidden[1], torch.cat(rows)[:-1].numpy())  # its last step starts no frame


def test_image_outside_the_users_turns_does_not_lend_its_shape_to_the_next():
    is_read = np.arange(40) >= 12
    hearing = Hearing(None, Script(is_read, is_read, [], []), [(4, 2, 3), (16, 5, 2)], None)
    assert hearing.grids == [(4, 5, 2)]


@pytest.mark.parametrize(
    ("tokens", "speaker", "message"),
    [
        (["<|im_start|>", "user", "<|im_end|>"], "ethan", "doesn't end in one"),
        (["user"], "ethan", "doesn't end in one"),
        (["<|im_start|>", "assistant"], "nobody", "'nobody' is unknown: this model has aiden, ethan"),
    ],
)
def test_what_cannot_be_spoken_is_refused(roomy, tokens, speaker, message):
    with pytest.raises(RequestError, match=message):
        heard(roomy.open([TOKEN_IDS[token] for token in tokens], speaker=speaker))


def test_it_needs_its_thinkers_rows(roomy, cases):
    with pytest.raises(RequestError, match="use a Talker stage"):
        roomy.generate(cases[0].token_ids)
    send(live := cases[0].open(roomy), cases[0].rows[..., :5])
    with pytest.raises(OmniError, match="64 wide"):
        heard(live)


def test_only_the_talkers_tensors_are_read(tiny_omni, monkeypatch):
    names, read = set(), StoredWeights.tensor
    monkeypatch.setattr(StoredWeights, "tensor", lambda self, name, *rest: names.add(name) or read(self, name, *rest))
    with serving(tiny_omni):
        assert [name for name in names if not name.startswith("talker.")] == ["thinker.model.embed_tokens.weight"]


def test_a_checkpoint_that_cannot_speak_is_refused(tiny_omni, tiny_llama, tmp_path):
    file = shutil.copytree(tiny_omni, tmp_path / "mute") / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"enable_audio_output": False}))
    for folder, message in (file.parent, "has no talker"), (tiny_llama, "is a llama"):
        with pytest.raises(LaunchError, match=message), serving(folder):
            pass
