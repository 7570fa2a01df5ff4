"""The page /talk when things go wrong. `tests/voice` holds a conversation on it with real models."""

import json
import signal
from contextlib import contextmanager

import psutil
import pytest
from playwright.sync_api import expect

from omni.config import ServerConfig
from omni.http.gateway import Gateway
from omni.pipeline import Pipeline
from tests.http.pages import NO_SERVER, SCREENS, WRONG_KEYS, fits_its_width, focused, status
from tests.http.support import gateway_for
from tests.pipeline.support import stage
from tests.realtime.support import talk_to
from tests.servers import wait_until

KEY = "open sesame"
# Keeps every track that the page is given. It can make the page wait, as for a user who hasn't answered yet.
WATCH_MICROPHONE = """{
    const devices = navigator.mediaDevices, open = devices.getUserMedia.bind(devices);
    Object.assign(window, {tracks: [], numAsked: 0});
    devices.getUserMedia = async (wanted) => {
        numAsked++;
        await window.answer;
        const stream = await open(wanted);
        tracks.push(...stream.getTracks());
        return stream;
    };
}"""
SESSION = {"model": "fed", "audio": {"input": {"transcription": {}}}}
HEARD = "conversation.item.input_audio_transcription"


@pytest.fixture(scope="module")
def pipeline():
    thinker = stage("thinker", "Generate", model="fake", backend="fake", max_tokens=8)
    with Pipeline([stage("ears", "Ears"), thinker, stage("voice", "Hum")]) as pipeline:
        yield pipeline


@pytest.fixture(scope="module")
def url(pipeline):
    with gateway_for(pipeline, api_key="", max_sessions=2) as http:
        yield http.url


@pytest.fixture(scope="module")
def browser(chromium):
    return chromium("--use-fake-device-for-media-stream")


@pytest.fixture(params=SCREENS)
def page(browser, request, url):
    with browser.new_context(permissions=["microphone"], **SCREENS[request.param]) as context:
        page, errors = context.new_page(), []
        page.on("pageerror", lambda error: errors.append(error))
        page.add_init_script(WATCH_MICROPHONE)
        page.goto(f"{url}/talk")
        yield page
        assert not errors
        assert fits_its_width(page)


@contextmanager
def own_gateway(page, pipeline, **settings):
    """Opens the page on a gateway that the test may harm, and yields its process."""
    with Gateway(ServerConfig(port=0, log_interval_s=0, **{"api_key": ""} | settings)) as gateway:
        gateway.connect(pipeline.address, pipeline.info())
        page.goto(f"{gateway.url}/talk")
        yield psutil.Process(gateway._child.pid)


def start(page, expected="Listening."):
    page.get_by_role("button", name="Start").click()
    expect(status(page)).to_contain_text(expected)


def has_ended_with(page, words):
    expect(status(page)).to_contain_text(words)
    expect(page.locator("#start")).to_have_text("Start")
    return page.evaluate("tracks.every(track => track.readyState === 'ended')")


def block_microphone(page):
    page.context.clear_permissions()
    page.context.grant_permissions([])  # which denies all the others


def fed_call(page):
    """Starts a call on a socket whose events the test sends."""
    sockets = []

    def feed(kind, **fields):
        sockets[-1].send(json.dumps({"type": kind, **fields}))

    def begin(socket):
        sockets.append(socket)
        feed("session.created", session=SESSION)

    page.route_web_socket("**/v1/realtime", begin)
    page.reload()
    start(page)
    return feed, sockets[0]


def say(feed, item_id, text):
    feed("conversation.item.added", item={"id": item_id, "role": "user"})
    feed(f"{HEARD}.delta", item_id=item_id, delta=text)
    feed(f"{HEARD}.completed", item_id=item_id, transcript=text)


def test_a_microphone_that_is_revoked_or_blocked_is_explained(page):
    start(page)
    block_microphone(page)
    assert has_ended_with(page, "no longer allowed")
    start(page, "The browser blocks the microphone. Allow it in this site's settings")
    page.context.grant_permissions(["microphone"])
    start(page)
    expect(status(page)).not_to_have_class("error")


def test_a_server_that_goes_silent_or_dies_is_explained(page, pipeline):
    page.clock.install()
    with own_gateway(page, pipeline) as process:
        start(page)
        process.suspend()
        try:
            wait_until(lambda: page.clock.fast_forward(20_000) or status(page).text_content() != "Listening.")
            assert has_ended_with(page, "The server has stopped answering")
        finally:
            process.resume()
        start(page)
        process.send_signal(signal.SIGKILL)
        assert has_ended_with(page, NO_SERVER)
    start(page, NO_SERVER)


def test_a_full_server_says_so(page, url):
    with talk_to(url), talk_to(url):
        start(page, "The server is full: 2 sessions are open (--max-sessions): try again")


def test_a_server_that_cannot_hear_gives_the_command_before_the_microphone_is_asked_for(page, fake_server):
    page.goto(f"{fake_server.url}/talk")
    start(page, "python launch.py --config configs/voice.yaml")
    assert page.evaluate("numAsked") == 0


def test_a_server_that_only_transcribes_gives_the_command_too():
    with Pipeline([stage("ears", "Ears")]) as ears, gateway_for(ears) as http:
        assert "can't answer: run `python launch.py" in http.respond("/talk/check").text


def test_a_key_is_trimmed_or_called_wrong_and_a_session_that_expires_says_so(page, pipeline):
    with own_gateway(page, pipeline, api_key=KEY, max_session_s=1):
        start(page, "This server needs its API key.")
        for key in WRONG_KEYS:
            assert focused(page) == "key"
            page.get_by_label("API key").fill(key)
            start(page, "That API key is wrong.")
        page.get_by_label("API key").fill(f" {KEY} ")
        page.keyboard.press("Enter")
        assert has_ended_with(page, "The conversation is over: a session may last 1 s")


def test_connecting_can_be_cancelled_and_a_late_yes_leaves_the_microphone_off(page):
    page.evaluate("void (window.answer = new Promise(resolve => window.allow = resolve))")
    start(page, "Connecting.")
    wait_until(lambda: page.evaluate("numAsked"))
    page.get_by_role("button", name="Stop").click()
    assert has_ended_with(page, "Stopped.")
    page.evaluate("allow()")
    wait_until(lambda: page.evaluate("tracks[0]?.readyState") == "ended")
    expect(status(page)).to_have_text("Stopped.")


def test_a_double_click_is_one_press_and_the_keyboard_keeps_its_place(page):
    button = page.locator("#start")
    button.dblclick(delay=50)
    expect(status(page)).to_have_text("Listening.")
    assert focused(page) == "start"
    button.dblclick(delay=50)
    assert has_ended_with(page, "Stopped.")
    page.get_by_label("Instructions").press("Enter")
    expect(status(page)).to_have_text("Listening.")
    assert focused(page) == "instructions"


def test_after_back_the_call_is_over(page, url):
    start(page)
    page.goto(f"{url}/docs")
    page.go_back()
    expect(page.locator("#start")).to_have_text("Start")
    expect(page.get_by_label("Instructions")).to_be_editable()


def test_the_transcript_outlasts_errors_and_an_error_does_not_outlast_the_next_turn(page):
    feed, socket = fed_call(page)
    say(feed, "a", "<b>Hello</b>")
    feed("error", error={"type": "server_error", "message": "ipc://a/b is gone"})
    expect(status(page)).to_contain_text(NO_SERVER)
    feed("input_audio_buffer.speech_started")
    expect(status(page)).to_have_text("Hearing you.")
    socket.close()
    assert has_ended_with(page, "The conversation is over: the connection was lost")
    start(page)
    assert page.locator("#log > *").all_text_contents()[0] == "<b>Hello</b>"
    expect(page.locator("#log p")).to_contain_text("A new conversation")


def test_a_turn_with_no_words_leaves_no_bubble(page):
    feed, _ = fed_call(page)
    say(feed, "a", " ")
    feed("conversation.item.added", item={"id": "b", "role": "assistant"})
    feed("response.output_item.done", item={"id": "b"})
    say(feed, "c", "Hello")
    feed("conversation.item.added", item={"id": "d", "role": "assistant"})
    expect(page.locator("#log div")).to_have_text(["Hello", ""])
    page.get_by_role("button", name="Stop").click()
    expect(page.locator("#log div")).to_have_text(["Hello"])


def test_the_log_follows_a_reply_until_the_user_scrolls_up(page):
    feed, _ = fed_call(page)
    log = page.get_by_role("log")
    say(feed, "a", "line\n" * 100)
    expect(log).to_contain_text("line")
    assert log.evaluate("log => log.scrollTop") > 1000
    page.set_viewport_size(page.viewport_size | {"height": 500})  # which moves the end, and is no scrolling
    say(feed, "c", "last")
    expect(log.get_by_text("last")).to_be_in_viewport()
    log.evaluate("log => log.scrollTo(0, 200)")
    say(feed, "b", "more")
    expect(log).to_contain_text("more")
    assert log.evaluate("log => log.scrollTop") == 200
