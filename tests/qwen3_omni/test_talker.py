"""The talker's engine on its own, fed with the rows of transformers' thinker."""

import json
from collections import defaultdict

import numpy as np
import pytest
import torch

from omni.errors import LaunchError, PromptTooLongError, RequestError
from omni.models.weights import StoredWeights
from omni.qwen3_omni.speech_parts import SpeechParts
from omni.qwen3_omni.talker_engine import TalkerEngine
from omni.qwen3_omni.talker_model import TalkerModel
from omni.qwen3_omni.talker_script import Markers, Script, Voice
from tests.qwen3_omni.checkpoint import ACCEPT_LAYER, CODEBOOK_SIZE, TOKEN_IDS
from tests.qwen3_omni.reference import audio, image, turn

pytestmark = pytest.mark.slow

MAX_TOKENS, MAX_FRAMES = 7, 14
GREEDY = Voice(temperature=0, max_frames=MAX_FRAMES)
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
        self.codes = reference.speak(messages, MAX_TOKENS, MAX_FRAMES).codes

    def start(self, engine, voice=GREEDY, num_rows=None):
        """Give the engine the first `num_rows`, or else the whole reply."""
        utterance = engine.prepare(self.token_ids, self.grids, voice)
        engine.add(utterance)
        utterance.script.hear(*self.rows[:, :num_rows])
        if num_rows is None:
            utterance.script.end()
        return utterance

    def finish(self, utterance, num_rows_given):
        utterance.script.hear(*self.rows[:, num_rows_given:])
        utterance.script.end()


class Recorder:
    def __init__(self, engine):
        self.engine, self.frames, self.endings = engine, defaultdict(list), {}

    def step(self):
        progress = self.engine.step()
        for each in progress or ():
            if each.frame is not None:
                self.frames[each.utterance].append(each.frame.tolist())
            if each.finish_reason:
                self.endings[each.utterance] = each.finish_reason
        return progress

    def drain(self):
        while self.step() is not None:
            pass
        return self


@pytest.fixture(scope="module")
def cases(omni_reference):
    return [Case(omni_reference, messages) for messages in CONVERSATIONS]


@pytest.fixture(scope="module")
def parts(tiny_omni):
    return SpeechParts(tiny_omni, device="cpu")


def new_engine(parts, max_num_seqs=16, max_num_batched_tokens=256, kv_cache_tokens=2048):
    return TalkerEngine(parts, max_num_seqs, max_num_batched_tokens, kv_cache_tokens)


def assert_empty(engine):
    scheduler = engine.scheduler
    assert (len(scheduler.running), len(scheduler.waiting)) == (0, 0)
    assert scheduler.running.kv_blocks.num_free == scheduler.running.kv_blocks.num_blocks


def test_frames_equal_transformers_alone(parts, cases):
    engine = new_engine(parts)
    for case in cases:
        utterance = case.start(engine)
        assert Recorder(engine).drain().frames[utterance] == case.codes.tolist()
    assert_empty(engine)


@pytest.mark.parametrize("seed", range(3))
def test_frames_equal_transformers_however_rows_arrive_and_blocks_are_lost(parts, cases, seed):
    rng = np.random.default_rng(seed)
    engine = new_engine(parts, max_num_seqs=5, max_num_batched_tokens=13, kv_cache_tokens=112)
    recorder = Recorder(engine)
    started = {case.start(engine, num_rows=0): case for case in cases * 2}
    unheard = {utterance: case.rows for utterance, case in started.items()}
    while unheard:
        utterance = list(unheard)[rng.integers(len(unheard))]
        given, unheard[utterance] = np.split(unheard[utterance], [rng.choice([1, 1, 2, 20])], axis=1)
        utterance.script.hear(*given)
        if not unheard[utterance].size:
            utterance.script.end()
            del unheard[utterance]
        for _ in range(rng.integers(3)):
            recorder.step()
    recorder.drain()
    assert engine.scheduler.running.num_preemptions > 0
    for utterance, case in started.items():
        assert recorder.frames[utterance] == case.codes.tolist()
    assert_empty(engine)


def test_utterance_without_its_next_row_holds_up_no_one_and_loses_its_blocks_first(parts, cases):
    engine = new_engine(parts, kv_cache_tokens=96)
    recorder, case = Recorder(engine), cases[0]
    num_rows = len(case.token_ids) + 2
    starved = case.start(engine, num_rows=num_rows)
    recorder.drain()
    assert len(recorder.frames[starved]) == 2
    assert engine.scheduler.num_parked == 1

    others = [case.start(engine), case.start(engine)]
    recorder.drain()
    assert [recorder.frames[each] for each in others] == [case.codes.tolist()] * 2
    assert engine.scheduler.running.num_preemptions == 1

    case.finish(starved, num_rows)
    assert recorder.drain().frames[starved] == case.codes.tolist()


def test_utterances_share_steps(parts, cases):
    engine = new_engine(parts)
    utterances = [case.start(engine) for case in cases]
    assert [each.utterance for each in engine.step()] == utterances


def test_seeded_sampling_depends_on_the_seed_alone(parts, cases):
    def speak(engine, seeds):
        utterances = [cases[0].start(engine, Voice(seed=seed, max_frames=MAX_FRAMES)) for seed in seeds]
        frames = Recorder(engine).drain().frames
        return [frames[each] for each in utterances]

    roomy, cramped = new_engine(parts), new_engine(parts, max_num_batched_tokens=9, kv_cache_tokens=80)
    alone = [speak(roomy, [seed])[0] for seed in range(4)]
    assert speak(cramped, range(4)) == alone
    assert len({str(frames) for frames in alone}) == 4
    assert max(code for frames in alone for frame in frames for code in frame) < CODEBOOK_SIZE


def test_sampled_codes_follow_the_distribution_of_transformers(parts, cases, omni_reference):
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

    engine = new_engine(parts, max_num_seqs=64, max_num_batched_tokens=2048, kv_cache_tokens=4096)
    for seed in range(600):
        cases[0].start(engine, Voice(temperature=0.2, top_k=0, seed=seed, max_frames=1))
    frames = np.concatenate(list(Recorder(engine).drain().frames.values()))
    for codes, expected in (frames[:, 0], first), (frames[frames[:, 0] == first.argmax(), 1], second):
        counts, means = np.bincount(codes, minlength=CODEBOOK_SIZE), len(codes) * expected
        assert len(codes) > 100
        assert not counts[expected == 0].any()
        assert (np.abs(counts - means) < 4 * np.sqrt(means) + 1).all()


def test_speech_stops_at_the_end_code_even_before_the_first_frame(parts, cases, monkeypatch):
    engine, case = new_engine(parts), cases[0]
    plain = TalkerModel.first_code_logits
    for num_frames in (0, 3):
        gains = iter([0] * num_frames + [1e4])

        def ending(model, states, gains=gains):
            logits = plain(model, states)
            logits[:, model.end_code] += next(gains)
            return logits

        monkeypatch.setattr(TalkerModel, "first_code_logits", ending)
        utterance = case.start(engine)
        recorder = Recorder(engine).drain()
        assert recorder.frames[utterance] == case.codes[:num_frames].tolist()
        assert recorder.endings[utterance] == "stop"
    assert_empty(engine)


def test_reply_of_one_token_is_silent(parts, cases):
    engine = new_engine(parts)
    utterance = cases[0].start(engine, num_rows=len(cases[0].token_ids))
    recorder = Recorder(engine).drain()
    utterance.script.end()
    assert recorder.drain().endings == {utterance: "stop"}
    assert not recorder.frames
    assert_empty(engine)


def test_speech_is_cut_where_the_cache_is_full_and_a_longer_prompt_is_refused(parts, cases):
    engine = new_engine(parts, kv_cache_tokens=48)
    utterance = cases[0].start(engine, Voice(temperature=0))
    recorder = Recorder(engine).drain()
    assert len(recorder.frames[utterance]) == 48 - utterance.script.prompt_length
    assert recorder.endings[utterance] == "length"
    with pytest.raises(PromptTooLongError, match="it has 48"):
        engine.prepare(cases[0].token_ids * 2, [], GREEDY)


def test_failed_step_ends_only_its_own_utterances(parts, cases, monkeypatch):
    engine, case = new_engine(parts), cases[0]
    parked = case.start(engine, num_rows=len(case.token_ids))
    recorder = Recorder(engine).drain()
    with monkeypatch.context() as patch:
        patch.setattr(TalkerModel, "forward", lambda *_: 1 / 0)
        failed = case.start(engine)
        assert recorder.drain().endings == {failed: "error"}
    case.finish(parked, len(case.token_ids))
    assert recorder.drain().frames[parked] == case.codes.tolist()
    assert_empty(engine)


def test_removal_frees_running_waiting_and_unstarted_utterances(parts, cases):
    engine = new_engine(parts, max_num_seqs=1)
    utterances = [cases[0].start(engine), cases[1].start(engine), cases[2].start(engine, num_rows=0)]
    engine.step()
    for utterance in utterances:
        engine.remove(utterance)
    assert engine.step() is None
    assert_empty(engine)


def test_image_outside_the_users_turns_does_not_lend_its_shape_to_the_next(parts, omni_reference):
    inputs = omni_reference.inputs([turn("system", image(0)), turn("user", image(1, 160, 64), "?")])
    script = Script(
        parts.config, Markers(*np.zeros((3, 1))), inputs["input_ids"][0].tolist(), grids_of(inputs), "ethan"
    )
    assert script.grids == [(4, 5, 2)]  # after the turn's three markers and <|vision_start|>


@pytest.mark.parametrize(
    ("tokens", "speaker", "message"),
    [
        (["<|im_start|>", "user", "<|im_end|>"], "ethan", "doesn't end in one"),
        (["user"], "ethan", "doesn't end in one"),
        (["<|im_start|>", "assistant"], "nobody", "'nobody' is unknown: this model has aiden, ethan"),
    ],
)
def test_what_cannot_be_spoken_is_refused(parts, tokens, speaker, message):
    with pytest.raises(RequestError, match=message):
        new_engine(parts).prepare([TOKEN_IDS[token] for token in tokens], [], Voice(speaker=speaker))


def test_only_the_talkers_tensors_are_read(parts, monkeypatch):
    names, read = [], StoredWeights.read
    monkeypatch.setattr(
        StoredWeights, "read", lambda self, name, *shape: names.append(name) or read(self, name, *shape)
    )
    new_engine(parts)
    assert [name for name in names if not name.startswith("talker.")] == ["thinker.model.embed_tokens.weight"]


@pytest.mark.parametrize(
    ("change", "message"), [({"enable_audio_output": False}, "has no talker"), ({"model_type": "llama"}, "is a llama")]
)
def test_checkpoint_that_cannot_speak_is_refused(tiny_omni, tmp_path, change, message):
    config = json.loads((tiny_omni / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | change))
    with pytest.raises(LaunchError, match=message):
        SpeechParts(tmp_path)
