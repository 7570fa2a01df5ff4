"""One multimodal type of each kind, as `benchmarks census --kind media` tries them all."""

import base64
import json

import datasets
import numpy as np
import pytest

from omni import Capture, RequestError, Steer, load_states
from omni.checkpoint import Checkpoint
from omni.cli import main
from omni.models.multimodal.processor import load_processor
from tests.http.support import gateway_for
from tests.media.files import audio_file, chat, frame_list, image_file, part, picture, tone, video_file
from tests.media_types import _processor, save_tiny_media_type, try_media_in_server
from tests.servers import serve_in_thread
from tests.tiny_models import assert_rows_match

pytestmark = pytest.mark.slow

# The implementation, the kinds of media, and the grids of the second image, which is 112 by 56 pixels.
TYPES = {
    "llava": ("tuned", ["image"], [(4, 4)]),
    "internvl": ("tuned", ["image", "video"], [(4, 4)] * 3),
    "mistral3": ("tuned", ["image"], [(4, 2)]),
    "qwen2_5_vl": ("batched", ["image", "video"], [(4, 2)]),
    "qwen3_vl": ("batched", ["image", "video"], [(4, 2)]),
    "qwen3_5": ("batched", ["image", "video"], [(4, 2)]),
    "gemma3": ("batched", ["image"], [(4, 4)]),
    "qwen2_audio": ("tuned", ["audio"], None),
    "voxtral": ("tuned", ["audio"], None),
}


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    root = tmp_path_factory.mktemp("media")
    return lambda name: root / name if (root / name).exists() else save_tiny_media_type(name, root / name)


@pytest.fixture(scope="module")
def qwen(folder_of):
    with serve_in_thread(model=str(folder_of("qwen3_vl")), device="cpu", max_num_batched_tokens=24) as client:
        yield client


@pytest.mark.parametrize("model_type", TYPES)
def test_two_pieces_match_transformers_cut_across_steps_cold_and_cached(folder_of, model_type):
    implementation, kinds, grids = TYPES[model_type]
    trial = try_media_in_server(folder_of(model_type), max_num_batched_tokens=7)
    assert (trial.implementation, trial.matched, trial.refused, trial.lone) == (implementation, kinds, {}, [])
    assert all([each.kind for each in places] == [kind] * 2 for kind, places in trial.media.items())
    assert grids is None or trial.media["image"][1].grids == grids


@pytest.mark.parametrize("model_type", ["qwen3_vl", "qwen2_5_vl", "internvl", "llava_next_video", "llava_next"])
def test_a_checkpoint_that_names_no_video_processor_gets_that_of_its_model(tmp_path, model_type):
    _processor(model_type, {}).save_pretrained(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type}))
    saved = json.loads((tmp_path / "processor_config.json").read_text())
    expected = saved.pop("video_processor", {}).get("video_processor_type", "NoneType")
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(saved.pop("image_processor")))
    (tmp_path / "processor_config.json").write_text(json.dumps(saved))
    processor = load_processor(Checkpoint.open(tmp_path))
    assert type(getattr(processor, "video_processor", None)).__name__ == expected


@pytest.mark.parametrize("model_type", ["qwen3_vl", "mllama"])
def test_plain_serves_multimodal_rope_and_cross_attention(folder_of, model_type):
    trial = try_media_in_server(folder_of(model_type), implementation="plain" if model_type == "qwen3_vl" else "auto")
    assert (trial.implementation, trial.matched[0], trial.refused) == ("plain", "image", {})


def test_media_that_an_implementation_would_get_wrong_is_refused_and_text_is_served(folder_of):
    with serve_in_thread(model=str(folder_of("gemma3")), device="cpu", implementation="plain") as client:
        assert client.generate(chat("Hello"), max_tokens=1).token_ids and not client.info().media
        with pytest.raises(RequestError, match="reads only text: it failed the start-up parity check: with media"):
            client.generate(chat(part("image", picture(0))))


def test_a_steer_late_in_an_image_that_sees_itself_changes_its_first_rows_from_the_cache_too(folder_of):
    messages, options = chat("12345", part("image", picture(0)), "So?" * 9), {"max_tokens": 0, "capture": Capture(3)}
    with serve_in_thread(model=str(folder_of("gemma3")), device="cpu", max_num_batched_tokens=8) as client:
        plain = client.generate(messages, **options)
        first, *_, last = plain.media[0].positions
        assert first // 16 < last // 16
        steer = Steer(1, np.full(64, 30), positions=[last])
        cached, cold = (client.generate(messages, steer=steer, cache_salt=salt, **options) for salt in (None, "cold"))
    assert_rows_match(cached.hidden[3], cold.hidden[3])
    assert not np.allclose(cold.hidden[3][first], plain.hidden[3][first], atol=1e-2)


def test_a_sound_that_the_model_would_cut_short_is_refused(folder_of):
    with (
        serve_in_thread(model=str(folder_of("qwen2_audio")), device="cpu") as client,
        pytest.raises(RequestError, match="this model hears 30 s"),
    ):
        client.generate(chat(part("audio", audio_file(tone(440, 40, 16000), 16000))))


@pytest.mark.parametrize("model_type", ["qwen3_vl", "qwen2_5_vl", "internvl"])
def test_a_clip_of_one_frame_is_read(folder_of, model_type):
    still = picture(0, 64, 64)
    clips = [(video_file([still], 30), {}), (frame_list([still]), {}), (video_file([still] * 4, 2), {"num_frames": 1})]
    with serve_in_thread(model=str(folder_of(model_type)), device="cpu") as client:
        results = [client.generate(chat(part("video", clip)), max_tokens=0, media_options=own) for clip, own in clips]
    assert [len(result.media[0].grids) for result in results] == [1] * 3


def test_a_result_says_where_each_piece_is(qwen):
    clip = video_file([picture(seed, 64, 64) for seed in range(8)], 2)
    messages = chat("a", part("image", picture(0, 96, 64)), "b", part("video", clip))
    options = {"max_tokens": 0, "capture": Capture(0, "media"), "media_options": {"num_frames": 4}}
    result = qwen.generate(messages, **options)
    image, video = result.media
    assert (image.kind, image.grids, video.kind, len(video.grids)) == ("image", [(2, 3)], "video", 2)
    assert image.positions + video.positions == result.positions.tolist()
    assert result.media_grids[0] == (image.positions[0], 2, 3) and len(result.media_grids) == 3
    cut = qwen.generate(messages, truncate_prompt_tokens=len(result.prompt_token_ids) - 2, **options)
    assert cut.media[0].positions == [at - 2 for at in image.positions]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"max_pixels": 10**12}, "this model takes"),
        ({"size": {"longest_edge": 10**12}}, "size.longest_edge must be"),
        ({"patch_size": 1}, "'patch_size' is unknown.*max_pixels"),
        ({"split": True}, "'split' is unknown"),
        ({"fps": 1, "num_frames": 2}, "exclude each other"),
        ({"max_frames": 10**6}, "max_frames"),
    ],
)
def test_media_options_are_checked_and_bounded(qwen, options, words):
    with pytest.raises(RequestError, match=words):
        qwen.generate(chat(part("image", picture(0))), media_options=options)


def test_a_processors_own_option_reaches_it_from_the_command_line_and_http(qwen, tmp_path, capsys):
    (path := tmp_path / "a.png").write_bytes(image_file(picture(0, 256, 256)))
    with pytest.raises(SystemExit):
        flags = "--media-option", "size={longest_edge: 9216}", "--max-tokens", "1", "--connect", qwen.address
        main(["run", "Hm?", "--image", str(path), *flags])
    assert "in grids [(3, 3)]" in capsys.readouterr().out
    url = "data:;base64," + base64.b64encode(path.read_bytes()).decode()
    with gateway_for(qwen) as http:
        body = {"messages": chat(part("image_url", {"url": url})), "max_tokens": 1, "capture": {"layers": 0}}
        (choice,) = http.post("/v1/chat/completions", **body, media_options={"max_pixels": 9216})["choices"]
    assert choice["media"][0]["grids"] == [[3, 3]]


@pytest.mark.parametrize("kind", ["jsonl", "parquet", "folder"])
def test_a_harvest_takes_a_column_of_images(qwen, tmp_path, kind):
    files = [image_file(picture(0, 96, 64)), b"no image", image_file(picture(1, 64, 64))]
    for index, data in enumerate(files):
        (tmp_path / f"{index}.png").write_bytes(data)
    rows, source = (
        {"photo": ["0.png", "1.png", "2.png"], "text": ["One?", "Two?", ""], "label": [4, 5, 6]},
        tmp_path / f"in.{kind}",
    )
    if kind == "jsonl":
        source.write_text(
            "".join(json.dumps(dict(zip(rows, each, strict=True))) + "\n" for each in zip(*rows.values(), strict=True))
        )
    else:
        table = datasets.Dataset.from_dict(rows | {"photo": [{"bytes": each, "path": None} for each in files]})
        table = table.cast_column("photo", datasets.Image())
        table.to_parquet(source) if kind == "parquet" else table.save_to_disk(source)
    for out, flags, texts in ("both", [], (["One?"], [])), ("alone", ["--column", "photo"], ([], [])):
        with pytest.raises(SystemExit):
            flags += ["--layers", "2", "--positions", "media", "--image-column", "photo", "--connect", qwen.address]
            main(["harvest", str(source), "--out", str(tmp_path / out), *flags])
        states = load_states(tmp_path / out)
        assert "damaged" in states.failures[1] and states.skip_failed().columns["label"] == [4, 6]
        for row, data, text in zip(states.skip_failed(), files[::2], texts, strict=True):
            expected = qwen.generate(chat(part("image", data), *text), max_tokens=0, capture=Capture(2, "media"))
            assert row.prompt_token_ids == expected.prompt_token_ids
            assert_rows_match(row.hidden[2], expected.hidden[2])
