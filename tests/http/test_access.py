"""A page on another site can't use a server on loopback, unless the server names that site."""

import json
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest

from omni import LaunchError
from omni.config import ServerConfig
from omni.http.core.access import Access
from omni.http.core.errors import HttpError
from omni.http.gateway import Gateway
from tests.http.support import gateway_for
from tests.servers import wait_until

COMPLETIONS, BODY = "/v1/completions", {"prompt": "a", "max_tokens": 1}
FOREIGN = "https://other.example"


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """The origin of a page that is not the server's."""
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path_factory.mktemp("site"))
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield f"http://localhost:{server.server_port}"
        server.shutdown()


@pytest.fixture(scope="module")
def listing(fake_server, fake_zmq, site):
    fake_zmq.address = fake_server.address
    with gateway_for(fake_zmq, api_key="none", allowed_origins=[f"{site}/"], allowed_hosts=["LLM.example"]) as http:
        yield http


@pytest.mark.parametrize(
    ("path", "body", "headers", "flag"),
    [
        (COMPLETIONS, BODY, {"Origin": FOREIGN, "Content-Type": "text/plain"}, "origins"),
        (COMPLETIONS, BODY, {"Origin": "null"}, "origins"),
        (COMPLETIONS, BODY, {"Origin": "http://127.0.0.1:1"}, "origins"),
        (
            "/completion",
            BODY,
            {"Origin": FOREIGN, "Sec-Fetch-Site": "cross-site", "Sec-Fetch-Mode": "navigate"},
            "origins",
        ),
        ("/health", None, {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Mode": "no-cors"}, "origins"),
        ("/metrics", None, {"Sec-Fetch-Site": "same-site", "Sec-Fetch-Mode": "no-cors"}, "origins"),
        (COMPLETIONS, BODY, {"Host": "other.example:8000", "Origin": "http://other.example:8000"}, "hosts"),
        ("/v1/models", None, {"Host": "localhost.other.example", "Sec-Fetch-Site": "same-origin"}, "hosts"),
        ("/lens", None, {"Host": "127.0.0.1.other.example"}, "hosts"),
    ],
)
def test_another_site_is_refused_with_the_flag_that_would_allow_it(fake_http, fake_zmq, path, body, headers, flag):
    before = fake_zmq.stats().generated_tokens
    response = fake_http.respond(path, body, headers)
    assert response.status == 403
    assert f"--allowed-{flag}" in json.loads(response.text)["error"]["message"]
    assert fake_zmq.stats().generated_tokens == before


@pytest.mark.parametrize(
    ("path", "body", "headers"),
    [
        (COMPLETIONS, BODY, {"Content-Type": "text/plain"}),
        *((COMPLETIONS, BODY, {"Host": host}) for host in ("[::1]:80", "0.0.0.0:80", "host.docker.internal:80")),
        (COMPLETIONS, BODY, {"Host": "localhost:9000", "Origin": "http://localhost:9000"}),  # through a tunnel
        (COMPLETIONS, BODY, {"Origin": "https://proxy.example", "Sec-Fetch-Site": "same-origin"}),
        ("/lens", None, {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Mode": "navigate"}),
    ],
)
def test_programs_links_and_the_servers_own_pages_are_served(fake_http, path, body, headers):
    assert fake_http.respond(path, body, headers).status == 200


def test_in_a_browser_only_a_listed_site_can_call_the_server(browser, site, fake_server, fake_zmq, listing):
    call = """async ([url, options]) => {
        const reply = await fetch(url, {method: "POST", ...options});
        return [reply.status, reply.headers.get("x-request-id"), await reply.text()];
    }"""
    unasked = {"mode": "no-cors", "body": json.dumps(BODY)}  # a browser sends this with no preflight
    with browser.new_page() as page:
        page.goto(site)
        calls, tokens = fake_server.calls["other"], fake_zmq.stats().generated_tokens
        page.evaluate(call, [fake_server.url + COMPLETIONS, unasked])
        wait_until(lambda: fake_server.calls["other"] > calls, 5)
        assert fake_zmq.stats().generated_tokens == tokens
        url, body = listing.url + COMPLETIONS, json.dumps(BODY)
        status, request_id, text = page.evaluate(call, [url, {"headers": listing.headers, "body": body}])
        assert (status, request_id) == (200, json.loads(text)["id"])
        assert page.evaluate(call, [url, {"body": body}])[0] == 401


def test_lists_hold_even_behind_a_key(listing):
    headers = [{"Host": "llm.example:443"}, {"Host": "other.example"}, {"Origin": FOREIGN}]
    assert [listing.respond(COMPLETIONS, BODY, each).status for each in headers] == [200, 403, 403]


@pytest.mark.parametrize(
    "settings",
    [{"api_key": "key"}, {"host": "0.0.0.0", "insecure": True}, {"allowed_origins": ["*"], "allowed_hosts": ["*"]}],
)
def test_a_key_or_consent_leaves_names_and_origins_to_a_proxy(settings):
    request = "POST", COMPLETIONS, {"host": "llm.example", "origin": FOREIGN, "authorization": "Bearer key"}
    Access(ServerConfig(**settings)).check(*request, "192.0.2.1")
    with pytest.raises(HttpError, match="--allowed-hosts"):
        Access(ServerConfig(insecure=True)).check(*request, "192.0.2.1")  # still on loopback


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("allowed_origins", "app.example"),
        ("allowed_origins", "https://app.example/page"),
        ("allowed_origins", "null"),
        ("allowed_hosts", "https://llm.example"),
        ("allowed_hosts", "llm.example:8000"),
    ],
)
def test_an_entry_that_could_never_match_fails_the_launch(name, value):
    with pytest.raises(LaunchError, match=f"--{name.replace('_', '-')} '{value}'"):
        Gateway(ServerConfig(port=0, **{name: [value]}))
