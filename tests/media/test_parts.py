import base64
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
from PIL import Image

from omni import RequestError
from omni.client.media import with_media_bytes
from omni.config import ServerConfig
from omni.media.audio import prompt_audio
from omni.media.image import decode_image
from omni.media.parts import fetch, read_media
from tests.media.files import audio_file, chat, image_file, part, picture, tone

CONFIG = ServerConfig()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.paths.append(self.path)
        _, redirects, target = self.path.partition("/to/")
        self.send_response(302 if redirects else 404 if self.path == "/missing" else 200)
        self.send_header("Location", target)
        self.send_header("Content-Length", "4000" if self.path in ("/slow", "/short") else "2000")
        self.end_headers()
        with suppress(ConnectionError):
            self.wfile.write(b"x" * 2000)
            for _ in range(100 if self.path == "/slow" else 0):
                self.wfile.write(b"x")
                time.sleep(0.02)

    def log_message(self, *_):
        pass


@pytest.fixture
def start_site():
    servers = []

    def start():
        server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        server.paths, server.host = [], f"127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        servers.append(server)
        return server

    yield start
    for server in servers:
        server.shutdown()
        server.server_close()


def test_every_form_of_part_gives_its_bytes():
    text = base64.b64encode(b"\xff\x00abc").decode()
    prompt = chat(
        part("image_url", {"url": f"data:image/png;base64,{text}", "detail": "auto"}),
        "between",
        part("input_audio", {"data": text, "format": "wav"}),
        part("video_url", "data:video/mp4,%FF%00abc"),
        part("audio", b"\xff\x00abc"),
    )
    assert read_media(prompt, CONFIG) == [(kind, b"\xff\x00abc") for kind in ("image", "audio", "video", "audio")]


def test_prompt_audio_skips_other_parts():
    samples = tone(440, 0.1, 16000)
    prompt = chat("hear", part("image", b"?"), part("audio", audio_file(samples, 16000)))
    np.testing.assert_array_equal(prompt_audio(prompt, 16000, CONFIG), [samples])


@pytest.mark.parametrize("detail", ["low", "high", "original"])
def test_an_images_detail_is_a_hint(detail):
    assert read_media(chat(part("image_url", {"url": "data:,abc", "detail": detail})), CONFIG) == [("image", b"abc")]


@pytest.mark.parametrize(
    ("parts", "cause"),
    [
        ([part("image", b"")] * 33, "33 images.*--max-media-items"),
        ([{"type": "image_url"}], 'needs "image_url"'),
        ([part("input_audio", {"data": "a"})], "not valid base64"),
        ([part("image_url", {"url": "data:,", "detail": "fine"})], "detail 'fine' is unknown"),
    ],
)
def test_malformed_part_is_refused(parts, cause):
    with pytest.raises(ValueError, match=cause):
        read_media(chat(*parts), CONFIG)


def test_server_reads_no_local_path(tmp_path):
    (path := tmp_path / "a.png").write_bytes(image_file(picture(0)))
    for each in (part("image", str(path)), part("image_url", {"url": path.as_uri()})):
        with pytest.raises(ValueError, match="reads no local file"):
            read_media(with_media_bytes(chat(each), read_files=False), CONFIG)


def test_only_allowed_hosts_are_contacted_even_through_a_redirect(start_site):
    allowed, other = start_site(), start_site()
    config = ServerConfig(allowed_media_hosts=[allowed.host])
    assert fetch(f"http://{allowed.host}/to/http://{allowed.host}/file", config) == b"x" * 2000
    for url in (f"http://{other.host}/", f"http://{allowed.host}/to/http://{other.host}/"):
        with pytest.raises(ValueError, match="--allowed-media-hosts"):
            fetch(url, config)
    with pytest.raises(ValueError, match="user name"):
        fetch(f"http://{allowed.host}@{other.host}/", config)
    assert other.paths == []


@pytest.mark.parametrize(
    ("path", "max_mb", "cause"),
    [("file", 0.001, "larger than"), ("slow", 1, "0.5 s|timed out"), ("short", 1, "short"), ("missing", 1, "404")],
)
def test_download_is_bounded(start_site, path, max_mb, cause):
    config = ServerConfig(allowed_media_hosts=["127.0.0.1"], max_message_mb=max_mb)
    with pytest.raises(ValueError, match=cause):
        fetch(f"http://{start_site().host}/{path}", config, timeout_s=0.5)


def test_client_sends_paths_and_images_as_bytes(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    (path := tmp_path / "a.jpg").write_bytes(image_file(picture(0).convert("CMYK"), "JPEG", exif=exif))
    with Image.open(path) as opened:
        prompt = chat(*(part("image", source) for source in (path, str(path), path.read_bytes(), opened)))
        sent = read_media(with_media_bytes(prompt, read_files=True), CONFIG)
    images = [decode_image(media.data, CONFIG) for media in sent]
    assert [image.size for image in images] == [(32, 48)] * 4
    assert len({image.tobytes() for image in images}) == 1
    with pytest.raises(RequestError, match=r"can't read the audio.*none\.wav"):
        with_media_bytes(chat(part("audio", tmp_path / "none.wav")), read_files=True)
