import json
import re
import shutil
from dataclasses import replace
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
from hub_models import BERT, GPT2
from hypothesis import given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt
from playwright.sync_api import sync_playwright
from tiny import EOS, chat, edit, write_chat_model, write_rows

from padwise import check
from padwise.audit.finding import Finding, Location, Skipped
from padwise.audit.measure.release.comparison import Comparison, ReleaseChange
from padwise.audit.measure.run.stopping import Stopping
from padwise.audit.report.annotations import as_annotations
from padwise.audit.rules.registry import RULES
from padwise.wording import printable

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


@pytest.mark.thorough
def test_html_shows_loss_by_script(page):
    page.set_content(check(BERT, [{"text": "ሰላም there"}]).to_html())
    assert page.get_by_role("row", name="Ethiopic").inner_text().split() == ["Ethiopic", "3", "(100%)"]


PIECES = [
    *("<|im_end|>", "@octocat", "#12", "GH-12", "a@b.co", "www.a.co", "http://a.co", "[a](b)", "![a](b)", ":cat:"),
    *("<b>", "&amp;", "`", "```", "|", "\\", "*", "_", "~~", "$", "# ", "- ", "1. ", " ", "  ", "\n", "\r", "word"),
    *("::error::", "##[error]", "%0A", ",", "x" * 95),
]
HOSTILE = st.lists(st.sampled_from(PIECES), min_size=1, max_size=8).map("".join).filter(str.strip)


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    return check(write_chat_model(tmp_path_factory.mktemp("formats") / "model"))


def quoting(report, text):
    """With the text wherever a user's can stand."""
    finding = Finding("bad-record", "error", text, text, (Location(text, None, 1, 1, text),), 1, drawing=(text,))
    return replace(report, model=text, findings=[finding], skipped=[Skipped("double-bos", text)])


def places(log):
    found = [each["locations"][0]["physicalLocation"] for each in log["runs"][0]["results"]]
    return [(place["artifactLocation"]["uri"], place["region"]["startLine"]) for place in found]


def test_sarif_points_at_lines_from_the_repositorys_root(folder, tmp_path, monkeypatch):
    (tmp_path / ".git").mkdir()
    monkeypatch.chdir(folder)
    Path("generation_config.json").write_text(f'{{\n"a": {{"eos_token_id": "}}"}},\n"eos_token_id": {EOS}\n}}')
    Path("../my rows.jsonl").write_text('{"text": "a"}\n\n{"text": "[x](y) {0} <s>"}\n')
    log = check(".", "../my rows.jsonl", ignore=["padding-waste"]).to_sarif()
    (run,) = log["runs"]
    assert [each["level"] for each in run["results"]] == ["error", "warning"]
    assert [each["ruleId"] for each in run["results"]] == [rule["id"] for rule in run["tool"]["driver"]["rules"]]
    assert places(log) == [("model/generation_config.json", 3), ("my%20rows.jsonl", 3)]
    assert run["results"][1]["message"]["text"].endswith(r"row 2: \[x\](y) {{0}} <s>")


def test_sarif_points_at_the_tokenizer_that_was_given(folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    edit(write_chat_model(tmp_path / "other") / "tokenizer_config.json", pad_token=None)
    assert {uri for uri, _ in places(check("model", tokenizer="other").to_sarif())} == {"other/tokenizer_config.json"}


@pytest.mark.thorough
def test_sarif_of_a_hub_model():
    assert places(check(GPT2).to_sarif())[0][0].startswith(f"external/{GPT2}/")


@pytest.mark.thorough
def test_sarif_has_what_github_requires_for_every_rule_and_kind_of_place(report, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    files = [
        "<stdin>",
        "s3://key:secret@bucket/a b.jsonl",
        "hf://datasets/a/b",
        "/elsewhere/a",
        "../a",
        "c:\\a",
        "\udc80",
    ]
    rows = tuple(Location(file, None, row, row) for row in range(1, 100) for file in files)
    findings = [Finding(rule.name, "error", "m", "r", rows, len(rows)) for rule in RULES]
    findings += [
        Finding("bad-record", "note", "m", "r"),
        Finding("double-bos", "error", "m", "r", (Location(row=1),), 1),
    ]
    log = replace(report, findings=findings).to_sarif()
    (run,) = log["runs"]
    assert len(findings) * len(files) < len(run["results"]) <= 5000
    for rule in run["tool"]["driver"]["rules"]:
        assert 0 < len(rule["fullDescription"]["text"]) <= 1000
        assert rule["help"]["text"]
    for uri, line in places(log):
        assert (urlsplit(uri).scheme, line >= 1) == ("", True)
        assert re.fullmatch(r"external(/(?!\.\.)[\w.%~-]+)+", uri)
    assert len({each["partialFingerprints"]["primaryLocationLineHash"] for each in run["results"]}) == len(
        run["results"]
    )
    assert "secret" not in json.dumps(log)


def commands_in(log):
    """As the Actions runner reads a log: a line that starts with ::, or else has ##[ anywhere."""
    for line in re.split("[\r\n]", log):
        if command := re.match(r"\s*::(\S*?)(?: (.*?))?::(.*)", line):
            properties = dict(each.split("=", 1) for each in (command[2] or "").split(",") if "=" in each)
            yield command[1], {key: unquote(value) for key, value in properties.items()}, unquote(command[3])
        elif "##[" in line:
            yield line


def test_annotations_point_at_lines(folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = write_rows(tmp_path / "a, b::%0A.jsonl", [{"text": "a"}, {"text": "<s> b"}, {"text": "<s> c"}])
    report = check("model", rows.name, ignore=["padding-waste"])
    assert [each[:2] for each in commands_in(as_annotations(report, report._paths))] == [
        ("warning", {"file": rows.name, "line": line, "title": "padwise control-text-in-data"}) for line in "23"
    ]


@settings(max_examples=25)
@given(HOSTILE)
def test_users_text_starts_no_command(report, text):
    ((command, properties, message),) = commands_in(as_annotations(quoting(report, text), report._paths))
    assert (command, properties) == ("error", {"title": "padwise bad-record"})
    assert message.startswith(printable(text))


@settings(max_examples=100)
@given(HOSTILE)
def test_users_text_stays_text_in_markdown(report, text):
    def parsed(text):
        against = Comparison(text, (ReleaseChange(text, text, None),))
        blocks = (
            MarkdownIt()
            .enable(["table", "strikethrough"])
            .parse(replace(quoting(report, text), against=against).to_markdown())
        )
        inline = [each for block in blocks for each in block.children or ()]
        return [each.type for each in (*blocks, *inline) if each.type not in ("text", "code_inline")], inline

    structure, inline = parsed(text)
    assert structure == parsed("word")[0]
    assert printable(text) in [each.content for each in inline if each.type == "code_inline"]
    assert not re.search(
        r"[@#$|<]|www\.|://|GH-|:cat:", " ".join(each.content for each in inline if each.type == "text")
    )


def test_markdown_has_each_part_and_fits_a_comment(folder, tmp_path):
    edit(write_chat_model(tmp_path / "base") / "tokenizer_config.json", padding_side="left")
    report = check(folder, [{"input_ids": [9, 10, EOS], "labels": [9, 10, -100]}], against=tmp_path / "base")
    page = report.to_markdown()
    assert "**Error** `eos-not-trained`" in page
    assert "\n".join(report.findings[0].drawing) in page
    assert "- `padding_side`: `left` → `right`" in page
    assert "the model was not run" in page.partition("### Not checked")[2]
    long = replace(report, findings=report.findings * 500).to_markdown()
    assert len(long) < 65_536
    assert "more findings" in long


def test_an_incomplete_check_is_no_clean_pass_in_any_format(report):
    report = replace(report, findings=[], complete=False)
    assert not report.to_sarif()["runs"][0]["invocations"][0]["executionSuccessful"]
    assert [each[0] for each in commands_in(as_annotations(report, report._paths))] == ["warning"]
    assert "**The check is incomplete.**" in report.to_markdown()


def test_markdown_says_whether_the_model_stops(report):
    page = replace(report, stopping=Stopping("<|im_end|>", 8, False, -0.61, -0.6, 5, 3, -13.7)).to_markdown()
    assert "`<|im_end|>` after 8 built-in replies.\n\n- This model: -0.6\n- Its base: -13.7" in page
