"""The live page and the API's page in Chromium, under a root path, with both keys set."""

import re
import threading
from contextlib import ExitStack, contextmanager, suppress

import pytest
from playwright.sync_api import expect, sync_playwright

from specrouter import SpecRouter
from specrouter.server import answering
from specrouter.server.access import Access
from specrouter.server.app import create_app
from tests.catalogue.serving import serving
from tests.live import eventually, free_port, program, serve_app, trip_the_guard

MARKUP = "<img src=x onerror=alert(1)>"
KEY = "ключ-voilà"  # Its last byte is white space in Latin-1.
PIN = {"chain": [MARKUP, "big"]}
PIN_NAME = f"{MARKUP} → big"
STALE = re.compile("stale")


class Site:
    """A server that can be stopped, and started again at the same address."""

    def __init__(self, router, state):
        access = Access(api_keys=("user",), admin_key=KEY, root_path="/llm")
        self.router, self.state = router, state
        self._app = create_app(router, access=access, state_file=state)
        self.port, self._serving = free_port(), ExitStack()
        self.url = f"http://127.0.0.1:{self.port}/llm"
        self.stop = self._serving.close

    def start(self):
        self.http = self._serving.enter_context(serve_app(self._app, self.port))
        self.http.headers.update({"authorization": f"Bearer {KEY}".encode()})

    def put(self, name, **changes):
        self.http.put(f"/admin/{name}", json=changes).raise_for_status()

    def get(self, name):
        return self.http.get(f"/admin/{name}").json()

    @contextmanager
    def stopped(self):
        self.stop()
        try:
            yield
        finally:
            self.start()

    @contextmanager
    def frozen(self):
        thaw = threading.Event()
        self.router.engine.call(lambda _: thaw.wait())
        try:
            yield
        finally:
            thaw.set()


@pytest.fixture(scope="module")
def site(folder, tmp_path_factory):
    scratch = tmp_path_factory.mktemp("site")
    (scratch / "p.toml").write_text(
        f'target.model = "{folder}/big"\n'
        f'drafters = [{{model = "{folder}/far"}}, {{name = "{MARKUP}", model = "{folder}/near"}}]'
    )
    with SpecRouter(scratch / "p.toml", threads=1) as router:
        site = Site(router, scratch / "admin.json")
        site.start()
        yield site
        site.stop()


@pytest.fixture(scope="module")
def window():
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=program("chromium")) as browser,
    ):
        expect.set_options(timeout=30_000)
        context = browser.new_context()
        context.clock.install()
        yield context


@pytest.fixture
def tab(window, site):
    """It must run no markup, break no rule of the page's policy, and ask no other server."""
    site.put("chain", speculation="auto")
    site.put("rollout", share=1, audit=0, guard=False)
    faults, urls = [], []
    with window.new_page() as tab:
        tab.on("pageerror", faults.append)
        tab.on("console", lambda line: "Security Policy" in line.text and faults.append(line.text))
        tab.on("request", lambda request: urls.append(request.url))
        yield tab
        assert (tab.locator("img").count(), faults) == (0, [])
    assert [url for url in urls if not url.startswith(site.url)] == []


@pytest.fixture
def page(tab, site):
    tab.goto(site.url)
    log_in(tab, KEY)
    expect(tab.locator("#pool")).to_be_visible()
    return tab


def log_in(tab, key):
    tab.get_by_label("key").fill(key)
    tab.keyboard.press("Enter")


def press(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def comes_to(page, selector, text):
    """Moves the page's clock on, a refresh at a time, until the text is there."""

    def has_it():
        page.clock.fast_forward(2000)
        with suppress(AssertionError):
            expect(page.locator(selector)).to_contain_text(text, timeout=250)
            return True

    eventually(has_it, 60)


def ask_also(page, **fields):
    """Adds to the race's requests. Returns a list that gathers them as the page sent them."""
    sent = []

    def add(route):
        sent.append(route.request.post_data_json)
        route.continue_(post_data=sent[-1] | fields)

    page.route("**/v1/chat/completions", add)
    return sent


def test_an_operator_can_watch_steer_and_race_a_pin(page, site):
    expect(page.locator("#pool text.name")).to_have_text(["ngram", "far", MARKUP, "big"])
    site.put("chain", speculation=PIN | {"lengths": [4]})
    comes_to(page, "#contender", f"{PIN_NAME} (pinned)")
    expect(page.locator("#pool rect.lit")).to_have_count(2)

    sent = ask_also(page, guided_choice=[MARKUP])  # The tiny model says this only when it must.
    page.get_by_label("Prompt").fill(MARKUP)
    press(page, "Race against off")
    expect(page.locator("#result")).to_contain_text(re.compile(r"Identical text, at [\d.]+× the"))
    expect(page.locator("pre")).to_have_text([MARKUP, MARKUP])
    assert [body["speculation"] for body in sent] == [PIN | {"lengths": [4]}, "off"]
    assert page.locator("#on-text .level-2").count() > page.locator("#off-text .level-2").count()
    comes_to(page, "#speed", ":")

    page.get_by_label("Chain to race").select_option(label="far → big")
    press(page, "Race against off")
    expect(page.locator("#result")).to_contain_text("Identical text")
    assert sent[2]["speculation"] == {"chain": ["far", "big"]}
    assert len({body["cache_salt"] for body in sent}) == 4  # No lane copies an earlier answer.

    page.get_by_label("Speculating").fill("5")
    press(page, "Apply")
    expect(page.locator("#edited")).to_be_empty()
    assert site.get("rollout")["share"] == 0.05
    press(page, "Turn speculation off")
    expect(page.locator("#zone")).to_have_text("standby")


def test_each_wrong_key_is_told_why_and_none_locks_the_tab_out(tab, site):
    tab.goto(site.url)
    expect(tab.locator("#zone")).to_have_text("locked")
    expect(tab.locator("#problem")).to_be_empty()
    for key, why in (("wrong", "not one of"), ("user", "an API key"), ("鍵🔑", "not one of")):
        log_in(tab, key)
        expect(tab.locator("#problem")).to_contain_text(why)
        expect(tab.locator("main")).to_be_hidden()
    tab.reload()
    log_in(tab, KEY)
    expect(tab.locator("#pool")).to_be_visible()
    expect(tab.locator("#problem")).to_be_empty()
    tab.reload()
    press(tab, "Forget the key")
    expect(tab.get_by_label("Admin key")).to_be_visible()


def test_a_stopped_server_dates_the_figures_and_only_the_lost_change_is_mentioned_afterwards(
    page, site
):
    with site.stopped():
        comes_to(page, "#problem", "The server cannot be reached. The figures below are from")
        expect(page.locator("main")).to_have_class(STALE)
        expect(page.locator("#zone")).to_have_text("offline")
        press(page, "Turn speculation off")
        press(page, "Race against off")
        for notice in ("#chain-notice", "#result"):
            expect(page.locator(notice)).to_contain_text("cannot be reached")
    comes_to(page, "#zone", re.compile("^(?!offline)"))
    expect(page.locator("#problem, #result")).to_have_text(["", ""])
    expect(page.locator("#chain-notice")).to_contain_text("the server does not have it")
    expect(page.locator("main")).not_to_have_class(STALE)
    expect(page.locator("#auto")).to_have_attribute("aria-pressed", "true")
    site.put("chain", speculation="off")  # As if the change had only been late.
    comes_to(page, "#chain-notice", re.compile("^$"))


@pytest.mark.parametrize(("admin_key", "why"), [(None, "/admin is closed"), ("new", "not one of")])
def test_a_restart_with_other_keys_takes_the_figures_away_and_says_why(page, site, admin_key, why):
    access = Access(api_keys=("user",), admin_key=admin_key, root_path="/llm")
    with site.stopped(), serve_app(create_app(site.router, access=access), site.port):
        comes_to(page, "#problem", why)
        expect(page.locator("main")).to_be_hidden()
        expect(page.get_by_label("Admin key")).to_be_visible(visible=bool(admin_key))


def test_a_frozen_server_and_a_proxys_error_page_are_shown(page, site):
    with site.frozen():
        comes_to(page, "#problem", "The server is not answering. The figures below are from")
        expect(page.locator("main")).to_have_class(STALE)
    comes_to(page, "#zone", re.compile("^(?!offline)"))
    expect(page.locator("#problem")).to_be_empty()
    page.route("**/admin/*", lambda route: route.fulfill(status=502, body="<h1>Bad Gateway</h1>"))
    comes_to(page, "#problem", "Something in front of the server answers 502")


def test_the_guard_is_named_and_an_edit_of_another_field_does_not_undo_it(page, site):
    page.get_by_label("Audited").fill("1")
    trip_the_guard(site.http)
    comes_to(page, "#alerts", "The guard has turned speculation off")
    for place in ("#reason", "#active"):
        comes_to(page, place, "the guard set the share to 0")
        expect(page.locator(place)).not_to_contain_text("operator")
    expect(page.get_by_label("Speculating")).to_have_value("0")
    press(page, "Apply")
    expect(page.locator("#edited")).to_be_empty()
    assert site.get("rollout").items() >= {"share": 0, "audit": 0.01}.items()


def test_at_a_share_of_0_the_saved_choice_shows_and_says_that_it_waits(page, site):
    site.put("rollout", share=0)
    comes_to(page, "#choice", "The planner chooses. That has no effect while the share is 0%")
    pin = page.locator("#candidates button[aria-label*='→']").first
    name = pin.get_attribute("aria-label")
    press(page, name)
    expect(page.locator("#choice")).to_contain_text("press Auto. That has no effect while")
    expect(page.locator("[aria-pressed=true]")).to_have_accessible_name(name)
    assert name == "Pin " + " → ".join(site.get("chain")["pin"]["chain"])
    press(page, "Auto")
    expect(page.locator("[aria-pressed=true]")).to_have_text("Auto")
    assert site.get("chain")["pin"] == "auto"


def test_a_double_click_is_one_press_and_pin_never_unpins(page, site):
    sent = []
    page.on("request", lambda request: request.method != "GET" and sent.append(request.method))
    name = page.locator("#candidates button[aria-label*='→']").first.get_attribute("aria-label")
    (pin := page.get_by_role("button", name=name, exact=True)).click()
    expect(pin).to_have_text("Pinned")
    pin.click()
    page.locator("#off").dblclick()
    comes_to(page, "#choice", "Speculation is turned off")
    assert sent == ["PUT", "PUT"]


def test_each_way_of_being_off_has_a_button_that_turns_speculation_on(page, site):
    site.put("chain", speculation="off")
    site.put("rollout", share=0)
    comes_to(page, "#auto", "Turn speculation on")
    press(page, "Turn speculation on")
    press(page, "Turn speculation on for 100%")
    expect(page.get_by_role("button", name="Turn speculation on")).to_have_count(0)
    assert site.get("chain")["speculation"] == "auto"


def test_a_running_chain_that_is_no_candidate_has_figures_and_is_explained(page, site):
    site.put("chain", speculation={"chain": ["archive", "big"]})
    comes_to(page, "#active", "archive is a lookup, with no model: it proposes text from earlier")
    row = page.locator("#candidates tr.lit td")
    expect(row).to_have_text(["archive → big", re.compile(r"^\d"), re.compile("×$"), "Pinned"])


def test_a_share_that_was_not_taken_goes_back_and_one_that_was_not_stored_says_so(page, site):
    share, notice = page.get_by_label("Speculating"), page.locator("#rollout-notice")
    for fail, said in (
        (lambda route: route.abort(), "The change was not confirmed"),
        (lambda route: route.continue_(post_data={"share": 7}), "Not changed: share: Input"),
    ):
        page.route(
            "**/admin/rollout",
            lambda route, _, fail=fail: (
                fail(route) if route.request.method == "PUT" else route.continue_()
            ),
        )
        share.fill("5")
        expect(page.locator("#edited")).to_have_text("Not applied yet. Now 100% speculate.")
        press(page, "Apply")
        expect(notice).to_contain_text(said)
        expect(share).to_have_value("100")
        page.unroute("**/admin/rollout")

    (lock := site.state.with_suffix(".lock")).unlink(missing_ok=True)
    lock.mkdir()
    try:
        share.fill("5")
        press(page, "Apply")
        expect(notice).to_contain_text("holds only until a restart")
        expect(share).to_have_value("5")
    finally:
        lock.rmdir()
    site.put("rollout", share=1)  # As a restart would.
    comes_to(page, "#rollout-notice", re.compile("^$"))
    expect(share).to_have_value("100")


def test_a_race_claims_nothing_with_speculation_off_and_keeps_no_old_speed(page, site):
    site.put("chain", speculation="off")
    comes_to(page, "#race-note", "Speculation is off")
    ask_also(page, max_tokens=8, ignore_eos=True)
    press(page, "Race against off")
    expect(page.locator("#result")).to_contain_text("Identical text. Nothing was drafted")
    expect(page.locator("#result")).not_to_contain_text("×")
    expect(page.locator("h3")).to_contain_text(["8 tokens in", "8 tokens in"])
    ask_also(page, temperature=-1)
    press(page, "Race against off")
    expect(page.locator("#result")).to_contain_text("The race did not finish: temperature")
    expect(page.locator("h3, pre")).to_have_text(["auto: unfinished", "", "", ""])


def test_a_race_that_waits_can_be_stopped_or_goes_on(page, held, monkeypatch):
    monkeypatch.setattr(answering, "KEEP_ALIVE_S", 0.01)  # The stream has comments in it.
    ask_also(page, max_tokens=8, ignore_eos=True, guided_regex="a+")
    press(page, "Race against off")
    expect(page.locator("#on-time")).to_contain_text("1 tokens")
    press(page, "Stop")
    expect(page.locator("#result")).to_have_text("The race did not finish: it was stopped.")
    press(page, "Race against off")
    expect(page.locator("#on-time")).to_contain_text("1 tokens")
    held.set()
    expect(page.locator("#result")).to_contain_text("Identical text")


def test_the_focus_stays_through_refreshes_a_new_ranking_and_its_own_button(page, site):
    name = page.locator("#candidates button").first.get_attribute("aria-label")
    (pin := page.get_by_role("button", name=name, exact=True)).focus()

    def reverse(route):
        report = site.get("chain")
        route.fulfill(json=report | {"candidates": report["candidates"][::-1]})

    page.route("**/admin/chain", reverse)
    comes_to(page, "#candidates tr:last-child", re.compile(f"^{re.escape(name[4:])}"))
    expect(pin).to_be_focused()
    page.unroute("**/admin/chain")
    for button in (page.locator("#off"), page.locator("#auto")):
        button.press("Enter")
        expect(button).to_have_attribute("aria-pressed", "true")
        expect(button).to_be_focused()


@pytest.mark.parametrize("width", [360, 1280])
def test_the_graph_is_legible_and_explained_at_any_width(page, width):
    page.set_viewport_size({"width": width, "height": 800})
    expect(page.locator("#pool-note")).to_contain_text(re.compile(r"acceptance.*\s+\d", re.S))

    def boxes():
        found = page.locator("#pool text").evaluate_all(
            "all => all.map((text) => text.getBoundingClientRect().toJSON())"
        )
        return all(box["left"] >= 0 and box["right"] <= width for box in found) and found

    texts = eventually(boxes, 30)
    assert len(texts) > 8 and min(box["height"] for box in texts) >= 12
    for i, a in enumerate(texts):
        for b in texts[:i]:
            across = min(a["right"], b["right"]) - max(a["left"], b["left"])
            assert min(across, min(a["bottom"], b["bottom"]) - max(a["top"], b["top"])) <= 0
    assert page.evaluate("document.documentElement.scrollWidth") <= width


def test_the_apis_page_asks_for_a_key_and_then_calls_with_it(tab, site):
    tab.goto(f"{site.url}/docs/")
    log_in(tab, "wrong")
    expect(tab.locator("#problem")).to_contain_text("not one of")
    expect(tab.locator("#api")).to_be_empty()
    log_in(tab, "user")
    tab.get_by_text("/tokenize", exact=True).click()
    press(tab, "Try it out")
    with tab.expect_response(f"{site.url}/tokenize") as called:
        press(tab, "Execute")
    assert called.value.json()["count"] > 0


def test_the_page_shows_what_is_loaded_and_lets_you_choose(window, folder, tmp_path):
    (tmp_path / "p.toml").write_text(f'name = "{MARKUP}"\ntarget.model = "{folder}/near"')
    with serving(folder / "big", tmp_path / "p.toml") as server, window.new_page() as page:
        page.goto(server.url)
        comes_to(page, "#model-list", f"big unloaded{MARKUP} unloaded")
        page.get_by_role("link", name=MARKUP).click()
        comes_to(page, "#reason", f"{MARKUP} has figures only while it is loaded")
        assert not server.loaded()
        page.click("#load")
        comes_to(page, "#model-list", f"big unloaded{MARKUP} loaded")
        page.click("#race")
        comes_to(page, "#result", "Identical text")
        page.click("#off")
        comes_to(page, "#zone", "standby")
        assert list(server.loaded()) == [MARKUP]
        assert not page.locator("img").count()
