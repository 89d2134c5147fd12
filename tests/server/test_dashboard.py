import pytest
from playwright.sync_api import expect, sync_playwright

from specrouter import SpecRouter
from specrouter.server.access import Access
from specrouter.server.app import create_app
from tests.live import program, serve_app

MARKUP = "<img src=x onerror=alert(1)>"


@pytest.fixture
def page():
    path = program("chromium")
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=path) as browser,
    ):
        expect.set_options(timeout=30_000)
        yield browser.new_page()


def test_an_operator_can_watch_steer_and_race(page, folder, tmp_path):
    (tmp_path / "p.toml").write_text(
        f'target.model = "{folder}/big"\n'
        f'drafters = [{{name = "{MARKUP}", model = "{folder}/near"}}]'
    )
    faults, urls = [], []
    page.on("pageerror", faults.append)
    page.on("request", lambda request: urls.append(request.url))
    with (
        SpecRouter(tmp_path / "p.toml") as router,
        serve_app(create_app(router, access=Access(api_keys=("user",), admin_key="boss"))) as http,
    ):
        page.goto(str(http.base_url.join("/dashboard")))
        page.get_by_label("Admin key").fill("boss")
        expect(page.locator("#pool text")).to_have_count(0)
        page.get_by_role("button", name="Open").click()
        expect(page.locator("#pool text.name")).to_have_text(["ngram", MARKUP, "big"])

        page.get_by_role("button", name=f"Pin {MARKUP} → big", exact=True).click()
        expect(page.locator("#pool rect.lit")).to_have_count(2)
        assert router.chain()["active"]["chain"] == [MARKUP, "big"]

        def with_markup(route):  # The tiny model says this only when it must.
            route.continue_(
                post_data=route.request.post_data_json
                | {"guided_choice": [MARKUP], "speculation": choices.pop(0)}
            )

        choices = [{"chain": [MARKUP, "big"], "lengths": [4]}, "off"]
        page.route("**/v1/chat/completions", with_markup)
        page.get_by_label("Prompt").fill(MARKUP)
        page.get_by_role("button", name="Race").click()
        expect(page.locator("#result")).to_contain_text("Identical text")
        expect(page.locator("pre")).to_have_text([MARKUP, MARKUP])
        assert (
            page.locator("#auto-text .level-1").count()
            > page.locator("#off-text .level-1").count()
            == 0
        )
        expect(page.locator("#speed circle").first).to_be_visible()

        page.get_by_label("Speculating").fill("5")
        with page.expect_response(lambda response: response.request.method == "PUT"):
            page.get_by_role("button", name="Apply").click()
        assert (
            http.get("/admin/rollout", headers={"authorization": "Bearer boss"}).json()["share"]
            == 0.05
        )
        page.get_by_role("button", name="Turn speculation off").click()
        expect(page.locator("#zone")).to_have_text("standby")
        assert (page.locator("img").count(), faults) == (0, [])
        assert all(url.startswith(str(http.base_url)) for url in urls)
        page.close()
