import struct
import zlib
from io import BytesIO

import av
import numpy as np
import pytest
from PIL import Image

from omni.client.media import with_media_bytes
from omni.config import ServerConfig
from omni.media.audio import check_total_length, decode_audio, prompt_audio
from omni.media.image import decode_image
from omni.media.parts import read_media
from tests.media.files import audio_file, chat, decode_video, frame_list, image_file, part, picture, tone, video_file

CONFIG = ServerConfig()
SOUND_FORMATS = [
    ("wav", "pcm_s16le", 48000, "stereo"),
    ("wav", "pcm_s16le", 8000, "mono"),
    ("mp3", "mp3", 44100, "stereo"),
    ("flac", "flac", 22050, "mono"),
    ("ogg", "libopus", 48000, "stereo"),
    ("webm", "libopus", 48000, "mono"),
    ("ipod", "aac", 44100, "stereo"),
]


def test_a_tag_that_is_not_utf_8_does_no_harm():
    file = audio_file(np.linspace(-1, 1, 1600, dtype=np.float32), 16000)
    assert b"Lavf" in file  # the encoder's tag
    latin_1 = file.replace(b"Lavf", "café".encode("latin-1"))
    np.testing.assert_array_equal(decode_audio(latin_1, 16000, CONFIG), decode_audio(file, 16000, CONFIG))


def test_exif_rotation_is_applied():
    image, exif = picture(0), Image.Exif()
    exif[0x0112] = 6  # to be shown turned clockwise
    shown = decode_image(image_file(image, "JPEG", exif=exif, quality=100, subsampling=0), CONFIG)
    np.testing.assert_allclose(np.asarray(shown, float), np.rot90(image, -1), atol=5)


def as_sent(source, kind="image"):
    """The bytes that the server reads, once the Python client has sent this."""
    return read_media(with_media_bytes(chat(part(kind, source)), read_files=False), CONFIG)[0].data


def exif_with(*tags):
    """Each tag is its number, type, count and value."""
    entries = b"".join(struct.pack("<HHI4s", *tag) for tag in tags)
    return b"Exif\0\0II*\0" + struct.pack("<IH", 8, len(tags)) + entries + bytes(4)


CLOCKWISE = (0x0112, 3, 1, b"\6")


@pytest.mark.filterwarnings("ignore::UserWarning")  # Pillow's, on the damage
@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize(
    ("exif", "turns"),
    [
        (b"Exif\0\0no header", 0),
        (b"Exif\0\0II*\0", 0),
        (exif_with(CLOCKWISE, (0x011A, 2, 3, b"72"), (0x0128, 3, 1, b"\2")), -1),
        (exif_with(CLOCKWISE, (0x011A, 7, 1, b"7"), (0x0128, 3, 1, b"\2")), -1),
        (exif_with((0x010F, 11, 1, b"\0\0\x80?"), CLOCKWISE), -1),
        (exif_with((0x0112, 2, 2, b"6")), -1),
        (exif_with((0x0112, 2, 3, b"up")), 0),
        (exif_with(CLOCKWISE, (0x8769, 4, 1, b"\xff\xff")), -1),
    ],
    ids=["header", "cut", "text", "bytes", "float", "text-turn", "word-turn", "pointer"],
)
def test_good_pixels_are_shown_whatever_is_wrong_with_the_exif_data(format, exif, turns):
    file = image_file(picture(0), format, exif=exif, quality=100, subsampling=0, lossless=True)
    np.testing.assert_allclose(np.asarray(decode_image(file, CONFIG), float), np.rot90(picture(0), turns), atol=5)


@pytest.mark.parametrize(
    ("exif", "size"), [(b"Exif\0\0none", (48, 32)), (exif_with(CLOCKWISE, (0x011A, 2, 3, b"72")), (32, 48))]
)
def test_a_pil_image_with_bad_exif_data_is_sent_upright(exif, size):
    image = Image.open(BytesIO(image_file(picture(0), "JPEG", exif=exif, dpi=(72, 72))))
    assert decode_image(as_sent(image), CONFIG).size == size


@pytest.mark.parametrize(("dtype", "white"), [("f4", 1), ("f4", 255), ("i4", 255), ("i4", 65535), (">u2", 65535)])
def test_deep_pixels_give_the_picture_that_8_bits_do(dtype, white):
    grey = picture(0).convert("L")
    deep = Image.fromarray((np.asarray(grey, float) * (white / 255)).astype(dtype))
    for file in (image_file(deep, "TIFF"), as_sent(deep)):
        np.testing.assert_array_equal(decode_image(file, CONFIG), grey.convert("RGB"))


@pytest.mark.parametrize("value", [np.nan, -1000, 1e4])
def test_floats_with_no_known_white_are_refused(value):
    with pytest.raises(ValueError, match="scale them to run from 0 to 1 or from 0 to 255"):
        decode_image(image_file(Image.new("F", (2, 2), value), "TIFF"), CONFIG)


@pytest.mark.parametrize("options", [{}, {"tile_size": 64}], ids=["whole", "tiled"])
def test_heic_is_turned_once(options):
    image, exif = picture(0, 192, 128), Image.Exif()
    exif[0x0112] = 6
    file = image_file(image, "HEIF", exif=exif.tobytes(), quality=90, **options)
    assert (b"grid" in file) == bool(options) and b"irot" in file  # as a phone writes it
    assert np.abs(np.asarray(decode_image(file, CONFIG), float) - np.rot90(image, -1)).mean() < 4
    with pytest.raises(ValueError, match="truncated"):
        decode_image(file[:-100], CONFIG)


def palette_image():
    image = Image.new("P", (2, 2), 1)
    image.putpalette([0, 0, 0, 10, 20, 30])
    return image


@pytest.mark.parametrize(
    ("file", "colour"),
    [
        (image_file(Image.new("RGBA", (2, 2), (0, 0, 0, 0))), (255, 255, 255)),
        (image_file(Image.new("RGBA", (2, 2), (255, 0, 0, 51))), (255, 204, 204)),
        (image_file(Image.new("LA", (2, 2), (0, 51))), (204, 204, 204)),
        (image_file(palette_image()), (10, 20, 30)),
        (image_file(palette_image(), transparency=1), (255, 255, 255)),
        (image_file(Image.new("L", (2, 2), 77)), (77, 77, 77)),
        (image_file(Image.new("I;16", (2, 2), 0x4000)), (64, 64, 64)),
        (image_file(Image.new("CMYK", (2, 2), (255, 0, 0, 0)), "JPEG"), (0, 255, 255)),
    ],
    ids=["clear", "faint", "grey-alpha", "palette", "clear-palette", "grey", "16-bit", "cmyk"],
)
def test_every_mode_is_shown_on_white(file, colour):
    assert decode_image(file, CONFIG).getpixel((0, 0)) == colour


def png_claiming(width, height):
    file = image_file(picture(0))
    header = b"IHDR" + struct.pack(">II", width, height) + file[24:29]
    return file[:12] + header + struct.pack(">I", zlib.crc32(header)) + file[33:]


@pytest.mark.parametrize(
    ("file", "cause"),
    [
        (image_file(picture(0))[:-200], "truncated"),
        (image_file(picture(0), "JPEG")[:-50], "truncated"),
        (png_claiming(50_000, 50_000), "too many pixels"),
        (png_claiming(9_000, 9_000), "9000 x 9000 pixels.*--max-image-pixels"),
        (b"", "none of PNG"),
        (image_file(picture(0), "EPS"), "none of PNG"),
    ],
    ids=["cut-png", "cut-jpeg", "huge", "large", "empty", "postscript"],
)
def test_bad_image_is_refused_with_its_cause(file, cause):
    with pytest.raises(ValueError, match=cause):
        decode_image(file, CONFIG)


@pytest.mark.parametrize(("format", "codec", "rate", "layout"), SOUND_FORMATS)
def test_sound_keeps_its_pitch_level_and_length(format, codec, rate, layout):
    samples = decode_audio(audio_file(tone(440, 1, rate), rate, format, codec, layout), 16000, CONFIG)
    assert samples.dtype == np.float32
    assert len(samples) == pytest.approx(16000, abs=500)
    assert np.abs(np.fft.rfft(samples, 16000)).argmax() == 440
    assert samples[2000:14000].std() == pytest.approx(0.5 / 2**0.5, rel=0.07)


@pytest.mark.parametrize(
    ("format", "codec"), [("wav", "pcm_s16le"), ("flac", "flac"), ("webm", "libopus"), ("ipod", "aac")]
)
def test_truncated_sound_is_refused(format, codec):
    file = audio_file(tone(440, 3, 48000), 48000, format, codec)
    with pytest.raises(ValueError, match="truncated"):
        decode_audio(file[: len(file) // 2], 16000, CONFIG)


def test_bad_sound_is_refused_with_its_cause():
    with pytest.raises(ValueError, match="longer than 1 s"):
        decode_audio(audio_file(tone(440, 2, 8000), 8000), 16000, ServerConfig(max_media_s=1))
    with pytest.raises(ValueError, match="NaN"):
        decode_audio(audio_file(np.full(800, np.nan, np.float32), 8000), 8000, CONFIG)
    with pytest.raises(ValueError, match="no sound track"):
        decode_audio(video_file([picture(0)], 1), 16000, CONFIG)
    with pytest.raises(ValueError, match="can't be decoded"):
        decode_audio(b"", 16000, CONFIG)


def test_a_slow_sample_rate_is_refused_before_it_is_resampled(monkeypatch):
    file = audio_file(np.zeros(4000, np.float32), 1, codec="pcm_u8")
    monkeypatch.setattr(av, "AudioResampler", lambda *_, **__: None)
    with pytest.raises(ValueError, match=r"longer than 0\.5 s"):
        decode_audio(file, 16000, ServerConfig(max_media_s=0.5))


def test_the_length_limit_is_on_all_of_a_requests_sounds():
    file, config = audio_file(tone(440, 1, 8000), 8000), ServerConfig(max_media_s=2)
    assert list(map(len, prompt_audio(chat(*[part("audio", file)] * 2), 16000, config))) == [16000] * 2
    with pytest.raises(ValueError, match="in all, is longer than 2 s"):
        prompt_audio(chat(*[part("audio", file)] * 3), 16000, config)
    check_total_length([file] * 2, config)
    with pytest.raises(ValueError, match="in all, is longer than 2 s"):
        check_total_length([file] * 3, config)


def test_playlist_cannot_name_a_local_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "private.wav").write_bytes(audio_file(tone(440, 1, 8000), 8000))
    with pytest.raises(ValueError, match="can't be decoded"):
        decode_audio(b"ffconcat version 1.0\nfile private.wav\n", 16000, CONFIG)


def bars(count):
    """Frame i has i white columns."""
    return [Image.fromarray(np.tile(np.arange(48) < index, (32, 1))).convert("RGB") for index in range(count)]


@pytest.mark.parametrize(("format", "codec"), [("mp4", "mpeg4"), ("mp4", "h264"), ("webm", "vp8")])
@pytest.mark.parametrize(
    ("fps", "max_frames", "expected"), [(1, 8, [5, 15, 25, 35]), (5, 2, [10, 30]), (99, 64, range(40))]
)
def test_video_is_sampled_evenly(format, codec, fps, max_frames, expected):
    frames = decode_video(video_file(bars(40), 10, format, codec), fps, max_frames, CONFIG)
    assert [(np.asarray(frame)[16, :, 0] > 127).sum() for frame in frames] == list(expected)


@pytest.mark.parametrize("mirror", [False, True])
@pytest.mark.parametrize("turns", range(4))
def test_video_is_turned_and_mirrored_as_its_display_matrix_says(turns, mirror):
    (frame,) = decode_video(video_file([picture(0)], 1, rotation=90 * turns, mirror=mirror), 1, 1, CONFIG)
    expected = np.rot90(picture(0), turns)[:, :: -1 if mirror else 1]
    assert np.abs(np.asarray(frame, float) - expected).mean() < 8


def test_wide_pixels_are_made_square():
    (frame,) = decode_video(video_file([picture(0)], 1, rotation=90, pixel_shape=2), 1, 1, CONFIG)
    assert frame.size == (32, 96)


def test_a_list_of_frames_is_a_video_at_one_frame_a_second():
    data = as_sent(frame_list(bars(40)), "video")
    for fps, expected in (1, range(40)), (0.1, [5, 15, 25, 35]):
        assert [(np.asarray(each)[16, :, 0] > 127).sum() for each in decode_video(data, fps, 64, CONFIG)] == [*expected]
    with pytest.raises(ValueError, match="longer than 39 s"):
        list(decode_video(data, 1, 64, ServerConfig(max_media_s=39)))
    with pytest.raises(ValueError, match="frame 40 of the video"):
        list(decode_video(data + b",AAAA", 1, 64, CONFIG))


def test_bad_video_is_refused_with_its_cause():
    file = video_file([picture(seed) for seed in range(40)], 10, "webm", "vp8")
    for data, config, cause in [
        (file, ServerConfig(max_media_s=3), "longer than 3 s"),
        (file, ServerConfig(max_image_pixels=1000), "48 x 32 pixels"),
        (file[: len(file) // 2], CONFIG, "truncated"),
        (audio_file(tone(440, 1, 8000), 8000), CONFIG, "no picture"),
    ]:
        with pytest.raises(ValueError, match=cause):
            list(decode_video(data, 1, 8, config))


@pytest.mark.parametrize("name", ["film.mp4", "film.mkv"])
@pytest.mark.parametrize("sound_seconds", [3, 5])
def test_a_film_with_sound_is_read_whole_and_refused_when_cut(tmp_path, sound_seconds, name):
    with av.open(path := tmp_path / name, "w", options={"movflags": "faststart"}) as container:
        video = container.add_stream("mpeg4", 10, width=48, height=32)
        sound = container.add_stream("aac", 16000, layout="mono")
        frame = av.AudioFrame.from_ndarray(tone(440, sound_seconds, 16000)[None], "fltp", "mono")
        frame.sample_rate, frame.pts = 16000, 0
        for image in bars(40):
            container.mux(video.encode(av.VideoFrame.from_image(image)))
        container.mux([*video.encode(), *sound.encode(frame), *sound.encode()])
    file = path.read_bytes()
    assert len(list(decode_video(file, 1, 8, CONFIG))) == 4
    assert len(decode_audio(file, 16000, CONFIG)) == pytest.approx(16000 * sound_seconds, abs=1100)
    with av.open(path) as container:  # between two packets, where no decoder notices
        cut = file[: next(packet.pos for packet in container.demux(video=0) if packet.pts * packet.time_base >= 2)]
    with pytest.raises(ValueError, match="truncated: it declares"):
        list(decode_video(cut, 1, 8, CONFIG))
    with pytest.raises(ValueError, match="truncated: it declares"):
        decode_audio(cut, 16000, CONFIG)
