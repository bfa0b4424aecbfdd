"""The report in a real browser. The tests skip without Chromium."""

import shutil

import numpy as np
import pytest
import torch

import modeling_locality as ml
from tests.support.families import EXAMPLES
from tests.support.files import class_folders, write_recipe
from tests.support.models import LOCAT, scramble, tiny

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def browser():
    program = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if program is None:
        pytest.skip("Chromium is not installed")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


def drawn(page, kind):
    return [np.array(values) for values in page.eval_on_selector_all(f"figure.{kind}", "all => all.map(p => p.values)")]


def test_pointing_at_a_patch_draws_what_attention_maps_gives(browser, tmp_path, blank_plots):
    models = [tiny(num_register_tokens=2), tiny(**LOCAT), scramble(EXAMPLES["locality Swin"].make())]
    pixels = torch.randn(2, 3, 32, 48)
    page, trouble = browser.new_page(viewport={"width": 360, "height": 740}), []
    report = ml.analyze(models, pixels).save(tmp_path).as_uri()
    page.on("console", lambda message: trouble.append(message.text))
    page.on("pageerror", lambda error: trouble.append(error))
    page.on("request", lambda request: request.url.startswith(("data:", report)) or trouble.append(request.url))
    page.goto(report)

    def check(query, layer, head):
        for model, values in zip(models, drawn(page, "attention"), strict=True):
            maps = ml.attention_maps(model, pixels, layer=layer, query=query).maps[1]
            expected = (maps.mean(0) if head is None else maps[min(head, len(maps) - 1)]).ravel().numpy()
            np.testing.assert_allclose(values, expected, rtol=0.06, atol=1e-4)

    page.select_option("[name=photo]", index=1)
    page.select_option("[name=block]", label="2")
    stage = page.locator(".stage").first
    box = stage.bounding_box()
    stage.hover(position={"x": box["width"] * 39 / 48, "y": box["height"] * 11 / 32})
    check((39, 11), 1, None)
    similar = ml.extract_features(models[0], pixels).similarity((39, 11), image=1).maps[1]
    np.testing.assert_allclose(drawn(page, "similarity")[0], similar.ravel(), atol=0.02)
    page.select_option("[name=head]", label="2")
    check((39, 11), 1, 1)
    brightest = "c => { const d = c.getContext('2d').getImageData(0, 0, c.width, c.height).data; return [...d]; }"
    colors = np.reshape(page.eval_on_selector(".attention canvas", brightest), (-1, 4)).sum(1)
    assert colors[drawn(page, "attention")[0].argmax()] == colors.max() > colors.min()

    page.select_option("[name=block]", label="1")
    stage.press("ArrowDown")
    check((38, 14), 0, 1)
    found = ml.gaussian_parameters(models[1], pixels)
    squares = (torch.cartesian_prod(torch.arange(8), torch.arange(12)) - torch.tensor([3, 9])) ** 2
    bias = found.strengths[1, 0, 1, 3, 9] * ((squares / found.variances[1, 0, 1, 3, 9]).sum(1) / -2).exp()
    np.testing.assert_allclose(drawn(page, "gaussian")[0], bias, atol=1e-5)
    assert page.locator(".model").first.locator(".gaussian").count() == 0
    assert "block 1, head 2, row 4, column 10" in page.locator("output").first.text_content()
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    assert trouble == []


@pytest.fixture
def report(tmp_path, blank_plots):
    models = [tiny(use_gaussian_bias=True, gaussian_bias_blocks=[1]), scramble(tiny(), std=2)]
    return ml.analyze(models, torch.randn(2, 3, 16, 16)).save(tmp_path).as_uri()


def status(page):
    return page.locator("output").first.text_content()


def at(stage, row, column):
    """The position of a patch of the 4x4 grid, counted from 1."""
    side = stage.bounding_box()["width"] / 4
    return {"x": (column - 0.5) * side, "y": (row - 0.5) * side}


def test_a_click_holds_the_patch_and_back_shows_what_the_menus_say(browser, report, tmp_path):
    page = browser.new_page()
    page.goto(report)
    stage = page.locator(".stage").first
    stage.click(position=at(stage, 4, 2))
    stage.hover(position=at(stage, 1, 1))
    page.select_option("[name=block]", label="2")
    page.select_option("[name=head]", label="2")
    assert status(page) == "block 2, head 2, row 4, column 2"
    stage.click(position=at(stage, 4, 2))
    stage.hover(position=at(stage, 1, 3))
    assert status(page).endswith("row 1, column 3")

    (tmp_path / "other.html").write_text("another page")
    page.goto((tmp_path / "other.html").as_uri())
    page.go_back()
    page.wait_for_timeout(300)  # a browser restores menus after the page has loaded
    block, head = (page.locator(f"[name={name}] option:checked").text_content() for name in ("block", "head"))
    assert status(page).startswith(f"block {block}, {'mean' if head == 'mean' else f'head {head}'}")


def test_on_a_phone_a_tap_moves_the_patch_and_scrolling_does_not(browser, report):
    page = browser.new_page(viewport={"width": 390, "height": 500}, has_touch=True, is_mobile=True)
    page.goto(report)
    stage = page.locator(".stage").first
    stage.tap(position=at(stage, 1, 2))
    assert status(page).endswith("row 1, column 2")
    box, before = stage.bounding_box(), page.evaluate("scrollY")
    x, y = box["x"] + 0.9 * box["width"], box["y"] + 0.9 * box["height"]
    session = page.context.new_cdp_session(page)
    for kind, step in [("touchStart", 0), *(("touchMove", step) for step in range(1, 8))]:
        session.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": [{"x": x, "y": y - 10 * step}]})
    session.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})
    page.wait_for_function(f"scrollY > {before}")
    assert status(page).endswith("row 1, column 2")


def test_each_map_has_its_own_colour_bar_and_a_block_without_the_bias_says_so(browser, report):
    page = browser.new_page()
    page.goto(report)
    tops = [float(text) for text in page.locator(".attention .colorbar span:last-child").all_text_contents()]
    assert tops == pytest.approx([values.max() for values in drawn(page, "attention")], rel=0.05)
    for block, note in (("1", "adds up to"), ("2", "none in this block")):
        page.select_option("[name=block]", label=block)
        assert page.locator(".gaussian small").text_content().startswith(note)
        assert drawn(page, "gaussian")[0].any() == (block == "1")


def test_a_runs_page_shows_a_gaussian_and_fits_a_phone(browser, tmp_path):
    keys = {"data": class_folders(tmp_path / "data"), "locality_images": 2, "output_dir": tmp_path / "run"}
    page = browser.new_page(viewport={"width": 390, "height": 740})
    page.goto(ml.train(write_recipe(tmp_path), **LOCAT, **keys).report.as_uri())
    assert page.locator(".gaussian").is_visible()
    assert drawn(page, "gaussian")[0].argmax() == 2 * 4 + 2
    page.eval_on_selector_all("details", "all => all.forEach(each => each.open = true)")
    assert page.evaluate("document.documentElement.scrollWidth") <= 390
    assert page.eval_on_selector(".matrix", "table => table.offsetWidth") <= 350
    scales = "all => all.map(image => image.getBoundingClientRect().width / image.naturalWidth)"
    charts = page.eval_on_selector_all("img[src^='data:image/png']", scales)
    assert min(charts) * 130 * 9 / 72 > 10  # the height of a chart's 9-point text, in pixels


def test_without_scripts_the_verdict_and_the_pictures_show(browser, tmp_path, blank_plots):
    page = browser.new_context(java_script_enabled=False).new_page()
    page.goto(ml.analyze(tiny(), torch.randn(2, 3, 16, 16)).save(tmp_path).as_uri())
    assert page.locator(".verdict").is_visible()
    assert page.get_by_alt_text("Sample photos").first.is_visible()
    assert not page.locator("#explorer").is_visible()
