import json
import shutil

import pytest
from hub_models import BERT
from playwright.sync_api import sync_playwright
from tiny import EOS, chat, edit, write_rows

from padwise import check

MARKUP = '"><img src=x onerror="document.title=1"><script>document.title=2</script>&amp;'


@pytest.fixture(scope="module")
def page():
    if not (path := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("needs Chromium or Chrome on PATH")
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=path) as browser:
        yield browser.new_page(bypass_csp=True, offline=True)  # so that only the escaping is tested


@pytest.mark.slow
def test_markup_shows_as_text_and_the_page_fits(page, padwise, folder, tmp_path):
    rows = [{"messages": chat(f"{MARKUP}<|im_end|>", "Ünï\u202e" + MARKUP * 2)}, {MARKUP: 1}, {"text": "a" * 900}]
    edit(folder / "tokenizer_config.json", unk_token=MARKUP)
    data = write_rows(tmp_path / "<b>rows.jsonl", rows)
    assert padwise("check", folder, data, "--format", "html", "-o", "report.html")[0] == 1
    requested = []
    page.on("request", lambda request: requested.append(request.url))
    page.goto((tmp_path / "report.html").as_uri())
    assert (page.title(), len(requested), page.locator("img, script").count()) == (f"padwise: {folder}", 1, 0)
    assert MARKUP in page.locator("table").first.inner_text()
    assert page.get_by_role("heading", name="<b>rows.jsonl, row 1").count() == 1
    trained = "".join(page.locator(".sample").first.locator(".trained").all_text_contents())
    assert trained.endswith(f"{MARKUP * 2}<|im_end|>")
    assert page.locator(".sample").first.locator(".control", has_text="<|im_end|>").count() == 2
    for width in (1280, 360):
        page.set_viewport_size({"width": width, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") == width


def test_html_shows_loss_by_script(page):
    page.set_content(check(BERT, [{"text": "ሰላም there"}]).to_html())
    assert page.get_by_role("row", name="Ethiopic").inner_text().split() == ["Ethiopic", "3", "(100%)"]


def test_sarif_points_at_lines(padwise, folder, tmp_path):
    (folder / "generation_config.json").write_text(f'{{\n"eos_token_id": {EOS}\n}}')
    (tmp_path / "my rows.jsonl").write_text('{"text": "a"}\n\n{"text": "[x](y) <s>"}\n')
    status, out, _ = padwise("check", "model", "my rows.jsonl", "--format", "sarif", "--ignore", "padding-waste")
    log = json.loads(out)
    (run,) = log["runs"]
    places = [each["locations"][0]["physicalLocation"] for each in run["results"]]
    assert (status, log["version"], [each["level"] for each in run["results"]]) == (1, "2.1.0", ["error", "warning"])
    assert [each["ruleId"] for each in run["results"]] == [rule["id"] for rule in run["tool"]["driver"]["rules"]]
    assert [(place["artifactLocation"]["uri"], place["region"]["startLine"]) for place in places] == [
        ("model/generation_config.json", 2),
        ("my%20rows.jsonl", 3),
    ]
    assert run["results"][1]["message"]["text"].endswith(r"Row 2: \[x\](y) <s>")
