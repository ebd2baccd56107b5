"""`ccr-serve`'s page, in real Chromium against a real server."""

import base64
import shutil

import numpy as np
import pytest

from ccr_bench.serve import running_server
from ccr_runtime import Editor
from ccr_runtime.photos import read_rgb
from ccr_runtime.photos.samples import PORTRAIT
from photo_support import difference, encoded, head, pair

CHROMIUM = shutil.which("chromium")
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="chromium is not on PATH")
playwright = pytest.importorskip("playwright.sync_api")
expect = playwright.expect


@pytest.fixture(scope="module")
def address(tiny_bundle):
    # With no cache every request goes as it would to a replica that has not seen the photo.
    with running_server(tiny_bundle, "--backend", "onnxruntime", "--cache-mb", "0") as (port, _):
        yield f"http://127.0.0.1:{port}/"


@pytest.fixture(scope="module")
def browser():
    with playwright.sync_playwright() as driver:
        expect.set_options(timeout=30_000)
        yield driver.chromium.launch(executable_path=CHROMIUM, args=["--disable-gpu", "--disable-quic"])


@pytest.fixture
def page(browser, address):
    page, faults = browser.new_page(), []
    page.on("pageerror", faults.append)
    page.on("console", lambda message: "Content Security" in message.text and faults.append(message.text))
    page.on(
        "request", lambda sent: sent.url.removeprefix("blob:").startswith(address) or faults.append(sent.url)
    )
    page.goto(address)
    expect(page.locator(".domain")).to_have_count(3)
    yield page
    page.close()
    assert not faults


def drop(page, selector, name, content):
    transfer = page.evaluate_handle(
        """([name, text]) => {
            const transfer = new DataTransfer();
            const bytes = Uint8Array.from(atob(text), (letter) => letter.charCodeAt(0));
            transfer.items.add(new File([bytes], name));
            return transfer;
        }""",
        [name, base64.b64encode(content).decode()],
    )
    page.dispatch_event(selector, "drop", {"dataTransfer": transfer})


def settled(page):
    expect(page.locator("#status")).to_contain_text("ms")
    expect(page.locator("#viewer")).to_have_attribute("aria-busy", "false")


def press_on(page, label, key="Enter"):
    """Reach a control with the Tab key alone."""
    for _ in range(60):
        page.keyboard.press("Tab")
        if label in page.evaluate("(document.activeElement.closest('label, button')?.textContent ?? '')"):
            return page.keyboard.press(key)
    pytest.fail(f"Tab never reaches {label}")


def test_the_sample_is_edited_and_downloaded_by_keyboard(page, tiny_bundle):
    press_on(page, "Use the sample")
    settled(page)
    for label, key in [
        ("blond", "Space"),
        ("Strength", "ArrowLeft"),
        ("Shuffle", "Enter"),
        ("Attention", "Enter"),
    ]:
        press_on(page, label, key)
    expect(page.locator("#map")).to_be_visible()
    with page.expect_download() as download:
        press_on(page, "Download")
    assert download.value.suggested_filename == "portrait-edited.jpg"
    with Editor(tiny_bundle, "onnxruntime") as editor:
        expected = editor.open(PORTRAIT).set("hair", "blond", seed=1, strength=0.95).result().encode()
    assert download.value.path().read_bytes() == expected

    page.get_by_role("button", name="Attention").first.click()
    settled(page)
    edited = page.locator("#stage").screenshot()
    press_on(page, "Original", "End")
    original = page.locator("#stage").screenshot()
    press_on(page, "Original", "Home")
    press_on(page, "Remove")
    settled(page)
    removed, original, edited = map(read_rgb, (page.locator("#stage").screenshot(), original, edited))
    assert difference(removed, original).mean() < 0.05 * difference(edited, original).mean()


def test_dropping_choosing_a_face_and_errors_at_phone_width(page, tiny_bundle):
    page.set_viewport_size({"width": 360, "height": 740})
    drop(page, "body", "notes.png", b"no picture")
    expect(page.get_by_role("alert")).to_contain_text("not a picture")
    drop(page, "body", "two.png", encoded(pair()))
    settled(page)
    page.get_by_role("button", name="Face 1").click()
    drop(page, ".domain >> nth=2", "<b>friend</b>.png", encoded(head()))
    expect(page.locator(".note").nth(2)).to_have_text("Style from <b>friend</b>.png")
    with page.expect_download() as download:
        page.get_by_role("button", name="Download").click()
    with Editor(tiny_bundle, "onnxruntime") as editor:
        expected = editor.open(pair(), face=1).set("glasses", reference=head()).render()
    assert np.array_equal(read_rgb(download.value.path()), expected)
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
