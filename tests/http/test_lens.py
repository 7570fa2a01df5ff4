import base64
import io
import json
import os
import shlex
import signal
from urllib.request import urlopen

import numpy as np
import pytest
import torch
from PIL import Image
from playwright.sync_api import expect

from omni import Capture, Client, programs
from omni.config import ServerConfig
from omni.http.gateway import Gateway
from omni.testing import FakeServer
from tests.gradients.support import asking
from tests.hooked_sites import autograd_gradients
from tests.http.pages import NO_SERVER, SCREENS, WRONG_KEYS, fits_its_width, focused, status
from tests.http.support import array_in, array_object, gateway_for
from tests.media.files import chat, image_file, part, picture
from tests.media_types import save_tiny_media_type
from tests.servers import serve_in_thread, wait_until

KEY = "open sesame"
MARKUP = "<img src=x onerror=alert(1)> &amp;"

# In place of the stream: one that the test feeds, so that it decides what happens in mid-run.
FED_STREAM = """() => {
    window.fetch = async (_, {signal}) => new Response(new ReadableStream({start(stream) {
        signal.onabort = () => stream.error(signal.reason);
        const line = (event) => `data: ${JSON.stringify(event)}\\n\\n`;
        window.feed = (events) => stream.enqueue(new TextEncoder().encode(events.map(line).join("")));
    }}));
}"""
IS_UNCOVERED = """element => {
    const {left, right, top, bottom} = element.getBoundingClientRect();
    const points = [[left + 12, top + 3], [right - 12, bottom - 3]];
    return points.every(point => element.contains(document.elementFromPoint(...point)));
}"""


@pytest.fixture
def page(browser):
    with browser.new_page() as page:
        errors = []
        page.on("pageerror", lambda error: errors.append(error))
        yield page
    assert not errors


@pytest.fixture(scope="module", params=SCREENS)
def tab(browser, request):
    with browser.new_page(**SCREENS[request.param]) as page:
        page.is_phone = request.param == "phone"
        yield page


@pytest.fixture
def screen(tab, fake_server):
    """The lens at each width."""
    errors = []
    tab.on("pageerror", lambda error: errors.append(error))
    tab.goto(f"{fake_server.url}/lens")
    yield tab
    tab.unroute_all(behavior="ignoreErrors")
    assert not errors
    assert fits_its_width(tab)


@pytest.fixture(scope="module")
def smollm_url(smollm):
    with gateway_for(smollm, api_key="", log_interval_s=0) as http:
        yield http.url


@pytest.fixture(scope="module")
def locked():
    with FakeServer(api_key=KEY) as server:
        yield server


@pytest.fixture(scope="module")
def seeing(tmp_path_factory):
    """A client and a gateway of a model that reads images, and an image's path."""
    folder = tmp_path_factory.mktemp("seeing")
    (path := folder / "photo.png").write_bytes(image_file(picture(0, 96, 64)))
    model = str(save_tiny_media_type("qwen3_vl", folder / "model"))
    with serve_in_thread(model=model, device="cpu", gradient_memory_mb=1) as client, gateway_for(client) as http:
        yield client, http, path


def run(page, prompt, max_tokens):
    page.get_by_label("New tokens").fill(str(max_tokens))
    page.get_by_label("Prompt").fill(prompt)
    page.get_by_label("Prompt").press("Enter")


def unlock(page, server):
    page.goto(f"{server.url}/lens")
    expect(page.get_by_role("status")).to_have_text("This server needs its API key.")
    page.get_by_label("API key").fill(KEY)


def choose_image(page, path):
    expect(page.get_by_label("Image")).to_be_visible()
    page.get_by_label("Image").set_input_files(path)


def point_at_weight(page, row, column, action="hover"):
    getattr(page.locator("canvas"), action)(position={"x": 26 * column + 13, "y": 26 * row + 13})


def hold_replies(page, path):
    """The requests to this path wait in the list until the test lets each go."""
    held = []
    page.route(f"**{path}", lambda route: held.append(route))
    return held


def wait_for(page, condition):
    wait_until(lambda: page.evaluate("true") and condition())  # Playwright takes events only during a call


def cells(page):
    """`[layers, tokens]`, from layer 0 up."""
    texts = "rows => rows.map(row => [...row.querySelectorAll('td')].map(cell => cell.textContent))"
    return page.locator("tbody tr").evaluate_all(texts)[::-1]


def column(token, guess="x", **fields):
    return {"token": token, "generated": True, "cells": [{"norm": 1, "top": [[guess, 0.5]] * 5}] * 40} | fields


def feed(page, *columns):
    total = page.locator("thead th").count() + len(columns)
    page.evaluate("events => feed(events)", list(columns))
    expect(page.locator("thead th")).to_have_count(total)


def begin_fed_run(page, *columns):
    page.evaluate(FED_STREAM)
    run(page, "a", 8)
    feed(page, {"model": "fed", "layers": list(range(40)), "has_tokens": True}, *columns)


def stop(page):
    page.get_by_role("button", name="Stop").click()
    expect(page.get_by_role("status")).to_have_text("Stopped.")


def cell(page, layer, position):
    return page.locator("tbody tr").nth(-1 - layer).locator("td").nth(position)


def scrolled(page):
    return page.locator("#scroller").evaluate("element => element.scrollLeft")


def test_the_map_shows_what_transformers_predicts_from_each_layer(page, smollm, smollm_url, smollm_reference):
    page.goto(f"{smollm_url}/lens")
    page.evaluate("""() => {
        window.widths = new Set();
        const note = () => widths.add(document.querySelectorAll("thead th").length);
        new MutationObserver(note).observe(document.querySelector("thead"), {childList: true, subtree: true});
    }""")
    run(page, "The capital of France is", 6)
    expect(page.get_by_role("status")).to_have_text("11 tokens by 31 layers.")
    assert page.evaluate("widths.size") > 1, "the map came all at once"

    token_ids = smollm.tokenize("The capital of France is")
    token_ids += smollm_reference.greedy(token_ids, 6)
    states, model = smollm_reference.states(token_ids), smollm_reference.model
    with torch.no_grad():
        layers = torch.from_numpy(np.stack([states[layer] for layer in range(31)]))
        top = model.lm_head(model.model.norm(layers)).softmax(dim=-1).max(dim=-1)

    def shown(ids):
        names = (each.decode(errors="backslashreplace") for each in smollm.token_bytes(ids))
        return [name.translate(str.maketrans(" \n\t", "·↵⇥")) for name in names]

    assert page.locator("thead th").all_text_contents() == ["layer", *shown(token_ids)]
    expected = np.array([shown(row) for row in top.indices.tolist()])
    is_whole = np.char.find(expected, "\\x") < 0  # pieces of characters have a test of their own
    assert np.array(cells(page))[is_whole].tolist() == expected[is_whole].tolist()
    page.locator("tbody tr").first.locator("td").nth(4).hover()
    page.locator("table").press("ArrowDown")
    expect(page.locator("#where")).to_have_text("Layer 29, after “·is”")
    percent = float(page.locator("#top li span").nth(1).text_content().removesuffix("%"))
    assert percent == pytest.approx(100 * top.values[29, 4].item(), abs=0.1)
    page.get_by_label("Norm").check()
    np.testing.assert_allclose(np.array(cells(page), float), layers.norm(dim=-1), rtol=0.006)


def test_with_a_key_and_no_weights_it_shows_norms_and_markup_stays_text(page, locked):
    urls = []
    page.on("request", lambda request: urls.append(request.url))
    unlock(page, locked)
    run(page, MARKUP, 0)
    expect(page.get_by_role("status")).to_contain_text("only norms")
    with Client(locked.address, api_key=KEY) as client:
        hidden = client.generate(MARKUP, max_tokens=0, capture=Capture("all")).hidden
    np.testing.assert_allclose(np.array(cells(page), float), np.linalg.norm(list(hidden.values()), axis=2), rtol=0.006)
    assert "".join(page.locator("thead th").all_text_contents()[1:]) == MARKUP.replace(" ", "·")
    assert page.get_by_label("Top token").is_disabled()
    assert all(url.startswith(f"{locked.url}/") for url in urls)


def test_a_token_that_is_markup_stays_text(page, locked):
    column = f'{{"token": "{MARKUP}", "generated": false, "cells": [{{"norm": 1, "top": [["{MARKUP}", 1]]}}]}}'
    events = f'{{"model": "{MARKUP}", "layers": [0], "has_tokens": true}}', column, '{"finish_reason": "stop"}'
    page.route("**/lens/stream", lambda route: route.fulfill(body="".join(f"data: {each}\n\n" for each in events)))
    page.goto(f"{locked.url}/lens")
    run(page, "a", 0)
    expect(page.locator("#top")).to_contain_text("<img")
    assert page.locator("img").count() == 0


def test_markup_stays_text_in_the_attribution_view(screen):
    begin_fed_run(screen, column(MARKUP), column(MARKUP, generated=False), column(MARKUP, generated=False))
    stop(screen)
    reply = {"logprob": -1, "effects": array_object(np.ones((40, 2), np.float32))}
    screen.evaluate("reply => { window.fetch = async () => Response.json(reply); }", reply)
    screen.get_by_label("Attribution").check()
    screen.get_by_label("Explain").select_option(index=1)
    for selector in "#verdict", "#target", "#where", "#top":
        expect(screen.locator(selector)).to_contain_text("<img")
    assert screen.locator("img").count() == 0


def test_a_refusal_is_shown_in_the_servers_words(page, locked):
    unlock(page, locked)
    run(page, "a" * 300, 0)
    expect(page.get_by_role("status")).to_contain_text("the prompt has 300 tokens, and the lens shows 256")


def open_attention(page, url, prompt="one two three one two"):
    page.goto(f"{url}/lens")
    run(page, prompt, 0)
    expect(status(page)).to_contain_text("tokens by")
    page.get_by_role("radio", name="Attention").check()
    expect(page.locator("#where")).to_have_text("Block 0, mean of its heads")


def test_a_cell_of_attention_is_marked_and_described_and_stays_pinned(screen, smollm, smollm_url):
    expected = smollm.attention("one two three one two", [11])[11]
    open_attention(screen, smollm_url)
    screen.get_by_label("Block").select_option("11")
    screen.get_by_label("Head").select_option("4")
    where, about = screen.locator("#where"), screen.locator("#about")
    expect(where).to_have_text("Block 11, head 4")
    red = "([x, y]) => document.querySelector('canvas').getContext('2d').getImageData(x, y, 1, 1).data[0]"
    assert np.argmin([screen.evaluate(red, [column, 4]) for column in range(5)]) == expected[4, 4].argmax()

    point_at_weight(screen, 3, 1, "tap" if screen.is_phone else "click")
    expect(about).to_contain_text(f"“3:·one” gives “1:·two” {expected[4, 3, 1]:.1%}")
    assert screen.locator("#top span").first.text_content().startswith(f"{expected[4, 3].argmax()}:")
    mark, grid = screen.locator("#mark").bounding_box(), screen.locator("canvas").bounding_box()
    assert (mark["x"] - grid["x"], mark["y"] - grid["y"]) == pytest.approx((26, 3 * 26))
    assert screen.locator(".name.chosen").all_text_contents() == ["·two", "·one"]

    screen.get_by_label("Head").select_option("2")
    expect(where).to_have_text("Block 11, head 2")
    point_at_weight(screen, 4, 4)
    expect(about).to_contain_text(f"“3:·one” gives “1:·two” {expected[2, 3, 1]:.1%}")
    screen.locator("#attention").press("ArrowRight")
    expect(about).to_contain_text(f"“3:·one” gives “2:·three” {expected[2, 3, 2]:.1%}")
    screen.keyboard.press("Escape")
    point_at_weight(screen, 4, 4)
    expect(about).to_contain_text(f"“4:·two” gives “4:·two” {expected[2, 4, 4]:.1%}")


def test_the_names_of_a_large_pattern_stay_beside_its_cells(screen, tiny_http):
    open_attention(screen, tiny_http.url, "abc" * 20)
    screen.locator("#attention").focus()
    for _ in range(50):
        screen.keyboard.press("ArrowRight")
    assert scrolled(screen) > 300 and screen.locator("#scroller").evaluate("each => each.scrollTop") > 300
    key, query = (screen.locator(f"#{side} .chosen").bounding_box() for side in ("keys", "queries"))
    mark, frame = screen.locator("#mark").bounding_box(), screen.locator("#scroller").bounding_box()
    assert (key["x"], query["y"]) == pytest.approx((mark["x"], mark["y"]), abs=1)
    assert (query["x"], key["y"]) == pytest.approx((frame["x"], frame["y"]), abs=2)
    assert query["x"] + query["width"] <= mark["x"] and key["y"] + key["height"] <= mark["y"]


def test_the_map_and_the_attention_each_keep_their_own_place(screen, tiny_http):
    screen.goto(f"{tiny_http.url}/lens")
    run(screen, "abc" * 20, 1)
    expect(status(screen)).to_contain_text("tokens by")
    end_of_map = scrolled(screen)
    screen.get_by_role("radio", name="Attention").check()
    assert scrolled(screen) == 0 < end_of_map
    screen.get_by_label("Top token").check()
    assert scrolled(screen) == end_of_map


def test_a_late_reply_never_shows_under_another_block_or_view(screen, smollm_url):
    open_attention(screen, smollm_url)
    held, where = hold_replies(screen, "/lens/attention"), screen.locator("#where")
    screen.get_by_label("Block").select_option("5")
    point_at_weight(screen, 3, 1)
    assert where.text_content() == "Point at a cell" and not screen.locator("#top li").count()
    assert not screen.evaluate("pattern.getContext('2d').getImageData(0, 0, 5, 5).data.some(Boolean)")
    wait_for(screen, lambda: held)
    with screen.expect_event("requestfailed"):
        screen.get_by_label("Top token").check()
    held[0].continue_()
    assert where.text_content() == "Layer 30, after “·two”"


@pytest.mark.parametrize("view", ["Attention", "Attribution"])
def test_a_run_is_not_explained_by_another_model(screen, smollm_url, tiny_http, view):
    screen.goto(f"{smollm_url}/lens")
    run(screen, "1 2", 0)
    expect(status(screen)).to_contain_text("by 31 layers")

    def answer_as_the_other(route):  # as after a restart on the same port
        reply = tiny_http.respond(route.request.url.removeprefix(smollm_url), route.request.post_data_json)
        route.fulfill(status=reply.status, body=reply.text)

    screen.route("**/lens/*", answer_as_the_other)
    screen.get_by_role("radio", name=view).check()
    expect(screen.locator("#verdict")).to_contain_text("weights have changed since this run")
    assert not screen.locator("#top li").count()


def expected_effects(reference, token_ids):
    """The last token's probability, and its logarithm's gradient times each state before it, by autograd."""
    *prompt, token_id = token_ids
    logprobs = []

    def logprob(seen):
        logprobs.append(seen["logits"][-1].log_softmax(dim=-1)[token_id])
        return logprobs[0]

    gradients, states = autograd_gradients(reference.model, prompt, logprob), reference.states(prompt)
    sites = [*(f"resid_pre.{block}" for block in range(30)), "resid_post.29"]
    effects = [(gradients[site] * states[layer]).sum(axis=1) for layer, site in enumerate(sites)]
    return logprobs[0].exp().item(), np.array(effects)


def test_the_attribution_view_shows_autograds_gradient_times_state(screen, smollm, smollm_url, smollm_reference):
    token_ids = smollm.tokenize("The capital of France is")
    token_ids += smollm_reference.greedy(token_ids, 2)
    verdict = screen.locator("#verdict")

    def check(position, name):
        probability, expected = expected_effects(smollm_reference, token_ids[: position + 1])
        expect(verdict).to_contain_text(f"gave “{name}” a probability of")
        assert float(verdict.text_content().split()[-1].strip("%.")) == pytest.approx(100 * probability, rel=0.006)
        shown, largest = np.array(cells(screen)), np.abs(expected).max()
        np.testing.assert_allclose(shown[:, :position].astype(float), expected, atol=0.006 * largest)  # three digits
        assert (shown[:, position:] == "").all()
        assert float(screen.locator("#high").text_content()) == pytest.approx(largest, rel=0.006)
        expect(screen.locator("th.target")).to_have_text(name)
        return expected

    screen.goto(f"{smollm_url}/lens")
    run(screen, "The capital of France is", 2)
    expect(screen.get_by_role("status")).to_have_text("7 tokens by 31 layers.")
    screen.get_by_label("Attribution").check()
    expected = check(5, "·Paris")
    hue = "box => getComputedStyle(box).backgroundColor.split(' ')[2]"
    extremes = (np.unravel_index(index, expected.shape) for index in (expected.argmax(), expected.argmin()))
    assert [cell(screen, *map(int, place)).evaluate(hue) for place in extremes] == ["255)", "25)"]

    screen.get_by_label("Explain").press("ArrowUp")
    check(4, "·is")
    cell(screen, 29, 1).click()
    screen.keyboard.press("ArrowRight")
    screen.keyboard.press("Enter")
    expect(screen.locator("th.target")).to_have_text("·of")
    screen.locator("thead th", has_text="France").click()
    expected = check(3, "·France")
    expect(screen.locator("#where")).to_have_text("Layer 29, at “·of”")
    assert screen.locator("#top span").first.text_content().startswith(f"{np.abs(expected[29]).argmax()}:")
    screen.get_by_label("Top token").check()
    assert cells(screen)[30][4] == "·Paris"


def test_a_server_without_gradients_says_so_and_keeps_its_other_views(screen):
    screen.get_by_label("Attribution").check()
    run(screen, "ab", 0)
    expect(screen.locator("#verdict")).to_contain_text("this server offers no gradients")
    assert set(np.ravel(cells(screen))) == {""}
    screen.get_by_label("Norm").check()
    expect(screen.locator("#verdict")).to_be_hidden()
    assert np.array(cells(screen), float).all()


def test_a_refused_attribution_is_shown_in_the_servers_words(page, seeing):
    _, http, _ = seeing
    page.goto(f"{http.url}/lens")
    page.get_by_label("Attribution").check()
    run(page, "a" * 200, 0)
    expect(page.locator("#verdict")).to_contain_text("the limit is 1 (--gradient-memory-mb)")
    page.get_by_label("Explain").select_option("2:a")
    expect(page.locator("#verdict")).to_contain_text("gave “a” a probability")
    assert "ids 0 to" in http.refusal("/lens/attribution", {"token_ids": [1, -1]})
    assert "the lens shows 512" in http.refusal("/lens/attribution", {"token_ids": [1] * 513})


def test_an_images_patches_show_what_the_chosen_layer_predicts_there(page, seeing):
    client, http, path = seeing
    result = client.generate(chat(part("image", path), "Hm?"), max_tokens=0, capture=Capture(4, "media"))
    page.goto(f"{http.url}/lens")
    choose_image(page, path)
    page.get_by_label("Norm").check()
    run(page, "Hm?", 0)
    expect(page.get_by_role("status")).to_contain_text("tokens by 5 layers")
    patches = page.locator("#patches div")
    np.testing.assert_allclose(
        list(map(float, patches.all_text_contents())), np.linalg.norm(result.hidden[4], axis=1), rtol=0.006
    )
    first, fourth = (patches.nth(index).bounding_box() for index in (0, 3))
    assert fourth["x"] == first["x"] and fourth["y"] > first["y"]  # three to a line
    patches.nth(4).hover()
    expect(page.locator("#about")).to_contain_text(f"Position {result.positions[4]},")


def test_an_images_patches_show_what_each_did_for_a_token_of_the_reply(page, seeing):
    client, http, path = seeing
    prompt = chat(part("image", path), "Hm?")
    reply = client.generate(prompt, max_tokens=3)
    position = len(reply.prompt_token_ids) + 2

    def logprob(sites):
        sites["metric"] = np.log(programs.softmax(sites["logits"])[:, reply.token_ids[2]])

    result = client.generate(prompt, max_tokens=3, **asking(1, [position - 1], logprob, positions="media"))
    page.goto(f"{http.url}/lens")
    choose_image(page, path)
    run(page, "Hm?", 3)
    expect(page.get_by_role("status")).to_contain_text("tokens by 5 layers")
    page.get_by_label("Prompt").fill("The attribution is of the run, and not of this")
    page.get_by_label("Attribution").check()
    expect(page.locator("#verdict")).to_contain_text("a probability of")
    with page.expect_response("**/lens/attribution") as asked:
        page.get_by_label("Explain").select_option(index=position - 1)
    expect(page.locator("#verdict")).to_contain_text("a probability of")
    cell(page, 1, 0).click()
    expected, shown = (result.gradients[1] * result.hidden[1]).sum(axis=1), page.locator("#patches span")
    np.testing.assert_allclose(array_in(asked.value.json()["effects"])[1, result.positions], expected, rtol=1e-3)
    assert shown.all_text_contents() == [cells(page)[1][at] for at in result.positions]
    body = asked.value.request.post_data_json
    body["token_ids"][-2] += 1
    assert "isn't the one in token_ids" in http.refusal("/lens/attribution", body)


def test_an_image_is_offered_only_where_it_works_and_can_be_removed(screen, seeing):
    expect(screen.locator("#model")).to_have_text("fake")
    expect(screen.get_by_label("Image")).to_be_hidden()
    _, http, path = seeing
    place_of_run = screen.locator("#run").bounding_box()["x"]
    screen.goto(f"{http.url}/lens")
    choose_image(screen, path)
    assert screen.locator("#run").bounding_box()["x"] == place_of_run
    screen.get_by_role("button", name="Remove").press("Enter")
    assert focused(screen) == "image"
    run(screen, "Hm?", 0)
    expect(status(screen)).to_have_text("3 tokens by 5 layers.")
    expect(screen.locator("#picture")).to_be_hidden()


def test_the_labels_on_a_tall_white_picture_are_whole_dark_and_explained(screen, seeing, tmp_path):
    Image.new("RGB", (160, 448), "white").save(path := tmp_path / "tall.png")
    screen.goto(f"{seeing[1].url}/lens")
    choose_image(screen, path)
    screen.evaluate(FED_STREAM)
    run(screen, "a", 0)
    wait_for(screen, lambda: screen.evaluate("'feed' in window"))
    media = [{"grids": [[14, 5]], "positions": list(range(70))}]
    heading = {"model": "fed", "layers": list(range(40)), "has_tokens": True, "media": media}
    feed(screen, heading, *[column("a", " international", generated=False)] * 70)
    stop(screen)
    expect(screen.locator("figcaption")).to_contain_text("label of its cell in layer 39")
    labels = screen.locator("#patches span")
    assert labels.all_text_contents() == ["·international"] * 70
    is_inside = """label => {
        const [own, patch] = [label, label.parentElement].map(each => each.getBoundingClientRect());
        return own.width <= patch.width && own.height <= patch.height && label.scrollWidth <= own.width + 1;
    }"""
    assert labels.evaluate_all(f"labels => labels.every({is_inside})")
    picture = screen.locator("#patches").bounding_box()
    assert picture["width"] / picture["height"] == pytest.approx(160 / 448, rel=0.01)
    shades = np.array(Image.open(io.BytesIO(labels.last.screenshot())).convert("L"))
    assert np.median(shades) < 100 and shades.max() > 200


def test_stop_works_with_an_empty_prompt_and_keeps_the_focus(screen):
    begin_fed_run(screen, column("a"))
    screen.get_by_label("Prompt").fill("")
    screen.get_by_label("New tokens").press("Enter")  # in a field, it means Run and never Stop
    expect(status(screen)).to_have_text("Running…")
    screen.get_by_role("button", name="Stop").press("Enter")
    expect(status(screen)).to_have_text("Stopped.")
    assert focused(screen) == "run"


def test_a_double_click_or_a_held_key_is_one_press(screen):
    held, button = hold_replies(screen, "/lens/stream"), screen.locator("#run")
    button.dblclick(delay=50)
    assert (button.text_content(), status(screen).text_content()) == ("Stop", "Running…")
    button.dblclick(delay=50)
    assert (button.text_content(), status(screen).text_content()) == ("Run", "Stopped.")
    for _ in range(4):
        screen.keyboard.down("Enter")
    screen.keyboard.up("Enter")
    assert button.text_content() == "Stop"
    wait_for(screen, lambda: len(held) == 2)


def test_after_back_the_view_and_its_legend_agree(screen, fake_server):
    screen.get_by_label("Attribution").check()
    screen.goto(f"{fake_server.url}/docs")
    screen.go_back()
    expect(screen.get_by_label("Attribution")).to_be_checked()
    expect(screen.locator("#low")).to_contain_text("gradient")
    assert "linear estimate" in screen.locator(".notes").inner_text()


def test_a_key_is_trimmed_or_called_wrong(screen, locked):
    unlock(screen, locked)
    for key in WRONG_KEYS:
        screen.get_by_label("API key").fill(key)
        with screen.expect_response("**/lens/stream"):
            run(screen, "a", 0)
        expect(status(screen)).to_have_text("That API key is wrong.")
        assert focused(screen) == "key"
    screen.get_by_label("API key").fill(f" {KEY}\xa0")
    run(screen, "a", 0)
    expect(status(screen)).to_contain_text("1 tokens by")


def test_nothing_of_the_old_run_remains(screen):
    begin_fed_run(screen, column("old", "older"), column("b"))
    cell(screen, 39, 0).click()
    stop(screen)
    expect(screen.locator("#details")).to_contain_text("after “old”")
    begin_fed_run(screen, column("new"))
    assert "old" not in screen.locator("main").text_content().replace("Bold", "")
    expect(screen.locator("#where")).to_have_text("Point at a cell")
    cell(screen, 38, 0).hover()  # the old pin is gone too
    expect(screen.locator("#where")).to_have_text("Layer 38, after “new”")


def test_the_arrow_keys_move_the_selection_after_stop(screen):
    begin_fed_run(screen, column("a"), column("b"))
    stop(screen)
    screen.keyboard.press("ArrowDown")
    screen.keyboard.press("ArrowLeft")
    expect(screen.locator("#where")).to_have_text("Layer 38, after “a”")


def test_a_real_tokenizers_pieces_show_their_characters(screen, smollm, smollm_url):
    pieces = smollm.token_bytes(smollm.tokenize("🦜鑫"))
    assert b"".join(pieces[:3]).decode() == "🦜" and len(pieces) > 4
    screen.goto(f"{smollm_url}/lens")
    run(screen, "🦜鑫", 0)
    expect(screen.get_by_role("status")).to_contain_text("by 31 layers")
    rest = len(pieces) - 3
    names = [f"🦜[{number}/3]" for number in (1, 2, 3)] + [f"鑫[{number + 1}/{rest}]" for number in range(rest)]
    assert screen.locator("thead th.piece").all_text_contents() == names
    assert "\\x" not in screen.locator("main").text_content()


def test_a_generated_character_is_named_once_its_last_piece_comes(screen):
    pieces = {"first": [0x20, 0xE4, 0xBD], "last": [0xA0, 0x21], "other": [0x9C]}
    begin_fed_run(screen, column("a", "first", pieces=pieces), column("first", "other", pieces=pieces))
    assert screen.locator("thead th").all_text_contents()[1:] == ["a", "·[part]"]
    cell(screen, 39, 0).click()
    expect(screen.locator("#top span").first).to_have_text("·[part] 20 e4 bd")
    feed(screen, column("last", pieces=pieces))
    assert screen.locator("thead th").all_text_contents()[1:] == ["a", "·你[1/2]", "你[2/2]!"]
    assert cells(screen)[0] == ["·你[1/2]", "作[2/2]", "x"]


def test_a_refused_prompt_clears_the_map(screen):
    run(screen, "abc", 0)
    expect(screen.locator("#where")).to_contain_text("after “c”")
    run(screen, "a" * 300, 0)
    expect(screen.get_by_role("status")).to_contain_text("the prompt has 300 tokens")
    assert screen.locator("th, td").count() == 0
    expect(screen.locator("#where")).to_have_text("Point at a cell")
    expect(screen.locator("#high")).to_have_text("")


def test_a_tap_shows_the_details_and_a_swipe_only_scrolls(screen):
    begin_fed_run(screen, *(column(f"t{index}", generated=False) for index in range(30)))
    stop(screen)
    (cell(screen, 37, 1).tap if screen.is_phone else cell(screen, 37, 1).click)()
    expect(screen.locator("#where")).to_have_text("Layer 37, after “t1”")
    assert screen.locator("#details").evaluate(IS_UNCOVERED) and cell(screen, 37, 1).evaluate(IS_UNCOVERED)
    screen.keyboard.press("Escape")  # or the pin alone would keep the selection
    box, device = cell(screen, 38, 2).bounding_box(), screen.context.new_cdp_session(screen)
    for step, kind in enumerate(["touchStart", *["touchMove"] * 5]):
        point = {"x": box["x"] + 40 - 30 * step, "y": box["y"] + 10}
        device.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": [point]})
    device.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})
    wait_until(lambda: scrolled(screen) > 50)
    expect(screen.locator("#where")).to_have_text("Layer 37, after “t1”")


def test_the_keys_keep_the_cell_in_view_and_a_key_or_click_pins_it(screen):
    begin_fed_run(screen, *(column(f"t{index}") for index in range(20)))
    stop(screen)
    where = screen.locator("#where")
    for key, count in (("ArrowDown", 39), ("ArrowUp", 34), ("ArrowLeft", 15)):
        for _ in range(count):
            screen.keyboard.press(key)
        assert screen.locator("td.chosen").evaluate(IS_UNCOVERED), key
    cell(screen, 30, 5).hover()
    expect(where).to_have_text("Layer 34, after “t4”")
    cell(screen, 31, 5).click()
    cell(screen, 30, 5).hover()
    expect(where).to_have_text("Layer 31, after “t5”")
    cell(screen, 31, 5).click()
    cell(screen, 30, 5).hover()
    expect(where).to_have_text("Layer 30, after “t5”")


def test_the_map_follows_a_run_until_the_user_scrolls(screen):
    begin_fed_run(screen, *[column("a")] * 30)
    assert scrolled(screen) > 1000
    screen.locator("#scroller").evaluate("element => element.scrollTo(200, 100)")
    page_top = screen.evaluate("scrollTo(0, 150), scrollY")
    feed(screen, column("b"), column("c"))
    screen.evaluate("feed([{finish_reason: 'length'}])")
    expect(screen.get_by_role("status")).to_have_text("32 tokens by 40 layers.")
    assert screen.locator("#scroller").evaluate("map => [map.scrollLeft, map.scrollTop, scrollY]") == [
        200,
        100,
        page_top,
    ]


def test_each_view_has_its_own_notes(screen):
    notes = screen.locator(".notes")
    assert "LM head" in notes.inner_text() and "L2 norm" not in notes.inner_text()
    screen.get_by_label("Norm").check()
    assert "L2 norm" in notes.inner_text() and "LM head" not in notes.inner_text()


def test_a_server_that_dies_in_mid_run_is_explained(screen, smollm):
    with Gateway(ServerConfig(port=0, api_key="", log_interval_s=0)) as gateway:
        gateway.connect(smollm.address, smollm.info())
        screen.goto(f"{gateway.url}/lens")
        run(screen, "1, 2, 3,", 256)
        expect(screen.locator("td").first).to_be_attached()
        os.kill(gateway._child.pid, signal.SIGKILL)
        expect(screen.get_by_role("status")).to_contain_text(NO_SERVER)
    expect(screen.locator("#where")).to_contain_text("Layer 30")  # what did come can still be read
    run(screen, "a", 0)
    expect(screen.locator("td")).to_have_count(0)
    expect(screen.get_by_role("status")).to_contain_text(NO_SERVER)


def test_a_lost_model_is_explained_without_its_socket(screen):
    begin_fed_run(screen, column("a"))
    screen.evaluate("event => feed([event])", {"error": {"type": "server_error", "message": "ipc://a/b is gone"}})
    expect(screen.get_by_role("status")).to_have_text(f"{NO_SERVER}, then try again.")


def test_a_long_token_is_readable_in_full(screen):
    begin_fed_run(screen, column(" internationalization", "=" * 70), column("a", " responsibilities"))
    cell(screen, 39, 0).click()
    assert cells(screen)[-1] == ["=" * 70, "·responsibilities"]
    cut = (
        "boxes => boxes.filter(box => box.scrollWidth > box.clientWidth || box.scrollHeight > box.clientHeight).length"
    )
    assert screen.locator("th, td, #where, #top li").evaluate_all(cut) == 0


def test_the_root_leads_to_the_pages_without_a_key(screen, locked):
    for link, path, words in (("Lens", "lens", "Lens"), ("Talk", "talk", "Talk"), ("Routes", "docs", "routes")):
        screen.goto(locked.url)
        screen.get_by_role("link", name=link).click()
        expect(screen.locator("h1")).to_contain_text(words)
        assert screen.url == f"{locked.url}/{path}"
    chat = screen.locator("section", has_text="POST /v1/chat/completions")
    chat.locator("summary", has_text="Body").click()
    expect(chat.locator("tr", has_text="top_logprobs")).to_contain_text("integer (≥ 0, ≤")
    chat.get_by_role("link", name="Capture").click()
    expect(screen.locator("section:target")).to_contain_text("include_last")


def test_the_routes_page_teaches_a_capture_with_a_command_that_works(screen, fake_server):
    screen.goto(f"{fake_server.url}/docs")
    command, reply, reading = screen.locator("section", has_text="Capture a layer").locator("pre").all_text_contents()
    _, url, _, body = shlex.split(command)
    with urlopen(url, body.encode()) as response:
        names = {"reply": json.load(response), "np": np, "base64": base64}
    exec(reading, names)
    assert len(names["rows"]) == len(names["reply"]["choices"][0]["hidden_states"]["positions"]) > 0
    assert '"hidden_states"' in reply
    screen.get_by_role("link", name="capture", exact=True).click()
    expect(screen.locator("section:target")).to_contain_text('"last_prompt"')
    expect(screen.locator("section:target")).to_contain_text('"bfloat16"')
    assert fits_its_width(screen)
    screen.get_by_role("link", name="Home").click()
    assert screen.url == f"{fake_server.url}/"
