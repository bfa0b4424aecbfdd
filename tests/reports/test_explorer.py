"""The report in a real browser. The tests skip without Chromium."""

import shutil

import numpy as np
import pytest
import torch

import modeling_locality as ml
from tests.support.families import EXAMPLES
from tests.support.models import LOCAT, scramble, tiny

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("blank_plots")]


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


def test_pointing_at_a_patch_draws_what_attention_maps_gives(browser, tmp_path):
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


def test_without_scripts_the_verdict_and_the_pictures_show(browser, tmp_path):
    page = browser.new_context(java_script_enabled=False).new_page()
    page.goto(ml.analyze(tiny(), torch.randn(2, 3, 16, 16)).save(tmp_path).as_uri())
    assert page.locator(".verdict").is_visible()
    assert page.get_by_alt_text("Sample photos").is_visible()
    assert not page.locator("#explorer").is_visible()
