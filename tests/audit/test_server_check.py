"""`check --server`, against padwise's own server and stand-ins for vLLM, SGLang and a server that gives only counts."""

import json
import re
import shutil
import socket
import time
from contextlib import suppress
from datetime import datetime, timedelta

import pytest
from hub_models import SMOL
from serving import KEY, serving
from stand_in_server import StandIn, listening
from tiny import BOS, CHATML, END, EOS, START, byte_level, chat, edit, edit_tokenizer, save_weights
from tokenizers import normalizers
from tokenizers.processors import TemplateProcessing

from padwise import PadwiseError, check
from padwise.audit.measure.samples import SampleChat, Samples
from padwise.audit.measure.server import connection
from padwise.audit.measure.server.client import connect
from padwise.audit.measure.server.comparison import compare_server
from padwise.checkpoint.reading import read_checkpoint
from padwise.checkpoint.spec import build_spec

TURNS = CHATML.replace("{{ m.content }}", "{{ m.content }}{% if m.tool_calls %}{{ m.tool_calls | tojson }}{% endif %}")
UNFRAMED = "{% if tools %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>\n{% endif %}" + TURNS
TEMPLATE = "{{ bos_token }}" + UNFRAMED
NO_SYSTEM = "{% if messages[0].role == 'system' %}{{ raise_exception('No system role') }}{% endif %}"


def frame(pattern):
    processor = TemplateProcessing(pattern, special_tokens=[("<s>", BOS), ("</s>", EOS)])
    return lambda folder: edit_tokenizer(folder, lambda tokenizer: setattr(tokenizer, "post_processor", processor))


def template(text):
    return lambda folder: edit(folder / "tokenizer_config.json", chat_template=text)


def stop_ids(*ids):
    return lambda folder: edit(folder / "generation_config.json", eos_token_id=list(ids))


def in_tokenizer_json(change):
    def plant(folder):
        document = json.loads((folder / "tokenizer.json").read_text())
        change(document)
        (folder / "tokenizer.json").write_text(json.dumps(document))

    return plant


def swap_ids(document):
    vocabulary = document["model"]["vocab"]
    vocabulary["a"], vocabulary["o"] = vocabulary["o"], vocabulary["a"]


def hide_marker(document):
    """It keeps its id, and no text is matched with it."""
    document["model"]["vocab"] |= {each["content"]: each["id"] for each in document["added_tokens"]}
    document["added_tokens"] = [each for each in document["added_tokens"] if each["id"] != START]


def compose_accents(folder):
    edit_tokenizer(folder, lambda tokenizer: setattr(tokenizer, "normalizer", normalizers.NFC()))


@pytest.fixture(autouse=True)
def no_key(monkeypatch):
    monkeypatch.delenv("PADWISE_API_KEY", raising=False)


@pytest.fixture
def model(folder):
    """With a BOS and tools."""
    frame("<s> $A")(folder)
    template(TEMPLATE)(folder)
    return folder


@pytest.fixture
def copy(model):
    """What the server is given."""
    return shutil.copytree(model, model.with_name("served"))


def checked(model, stand_in, **options):
    with stand_in.start() as url:
        return check(model, server=url, **options)


def on_server(report):
    return [finding for finding in report.findings if finding.rule.startswith("server-")]


def verdicts(report):
    return [(finding.rule, finding.severity) for finding in on_server(report)]


def follow(remedy, model, stand_in):
    """Does what the remedy says, and nothing else."""
    if option := re.search(r"with (--\S+) FILE", remedy):
        file = model.with_name("template.jinja")
        file.write_text(json.loads((model / "tokenizer_config.json").read_text())["chat_template"])
        stand_in.options[option[1]] = file
    if option := re.search(r"with (--tokenizer\S*) (\S+)\.", remedy):
        stand_in.options[option[1]] = option[2]
    if "Give the server the model's chat template" in remedy:
        shutil.copy(model / "tokenizer_config.json", stand_in.folder)
    if "Give the server the tokenizer of" in remedy:
        shutil.copy(model / "tokenizer.json", stand_in.folder)
    if ids := re.search(r"Add (\d+) to eos_token_id", remedy):
        stop_ids(*stand_in.stop_ids, int(ids[1]))(stand_in.folder)
    if ids := re.search(r"Set eos_token_id to (\[.*\])", remedy):
        stop_ids(*json.loads(ids[1]))(stand_in.folder)
    stand_in.takes_tools |= "--enable-auto-tool-choice" in remedy


@pytest.mark.parametrize("kind", ["vllm", "sglang"])
def test_a_healthy_server_has_no_finding(kind, model):
    report = checked(model, StandIn(model, kind))
    assert verdicts(report) == []
    section = report.to_dict()["server"]
    assert section["kind"].lower() == kind
    assert {(each["group"], each["compared"]) for each in section["samples"]} == {
        (group, "ids") for group in ("texts", "chats", "chats with tools")
    }
    assert "stops at <|im_end|>; its reply ended" in str(report)
    assert "stops at &lt;|im_end|&gt;" in report.to_html()
    assert "Generation: stops at `<|im_end|>`" in report.to_markdown()


def test_accents_that_the_server_does_not_compose_are_a_note(model, copy):
    compose_accents(model)
    assert verdicts(checked(model, StandIn(copy))) == [("server-tokenizer-differs", "note")]


PERIOD = byte_level([]).token_to_id(".")
FAULTS = {
    "doubled BOS": (template("<s>" + TEMPLATE), "server-changes-bos", "error", "BOS is doubled"),
    "no BOS in chats": (template(UNFRAMED), "server-changes-bos", "error", "BOS is missing"),
    "no BOS in texts": (frame("$A"), "server-changes-bos", "error", "BOS is missing"),
    "another BOS": (frame("</s> $A"), "server-changes-bos", "error", "starts with </s>"),
    "EOS": (frame("<s> $A </s>"), "server-changes-eos", "error", "EOS is added"),
    "template": (template(TEMPLATE.replace("|>\n", "|>")), "server-template-differs", "error", "another chat template"),
    "no tools": (template("<s>" + TURNS), "server-tools-differ", "error", "drops the tools"),
    "spaced tools": (template(TEMPLATE.replace("tojson", "tojson(indent=1)")), "server-tools-differ", "warning", ""),
    "marker": (in_tokenizer_json(hide_marker), "server-splits-marker", "error", "<|im_start|> is one token"),
    "merges": (in_tokenizer_json(lambda d: d["model"].update(merges=[])), "server-tokenizer-differs", "error", ""),
    "accents": (compose_accents, "server-tokenizer-differs", "warning", "1 of 17 texts"),
    "swapped ids": (in_tokenizer_json(swap_ids), "server-vocabulary-differs", "error", "another vocabulary"),
    "no stop": (stop_ids(EOS), "server-does-not-stop", "error", "after <|im_end|>"),
    "early stop": (stop_ids(END, PERIOD), "server-wrong-eos", "error", "takes '.' for EOS"),
    "no system role": (template(NO_SYSTEM + TEMPLATE), "server-not-compared", "warning", "No system role"),
}


ONE_FOR_EACH_RULE = (
    "doubled BOS",
    "EOS",
    "template",
    "no tools",
    "marker",
    "merges",
    "swapped ids",
    "no stop",
    "early stop",
)


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("fault", "kind"),
    [
        *((fault, "vllm") for fault in FAULTS),
        *((fault, "sglang") for fault in ONE_FOR_EACH_RULE),
    ],
)
def test_a_fault_is_named_and_its_remedy_works(fault, kind, model, copy):
    plant, rule, severity, words = FAULTS[fault]
    plant(copy)
    stand_in = StandIn(copy, kind)
    (finding,) = on_server(checked(model, stand_in))
    assert (finding.rule, finding.severity) == (rule, severity)
    assert words in finding.message
    follow(finding.remedy, model, stand_in)
    assert verdicts(checked(model, stand_in)) == []


def test_the_first_difference_is_drawn_and_hides_no_other(model, copy):
    template("<s>" + TEMPLATE.replace("assistant", "model"))(copy)
    doubled, other = on_server(checked(model, StandIn(copy)))
    assert [line.split()[:3] for line in doubled.drawing[:4]] == [
        ["training", "<s>", "<|im_start|>"],
        [str(BOS), str(START), str(byte_level([]).encode("user").ids[0])],
        ["server", "<s>", "<s>"],
        [str(BOS), str(BOS), str(START)],
    ]
    assert other.rule == "server-template-differs"
    assert other.drawing[2][other.drawing[4].index("^")] == "m"


def test_an_added_token_that_no_sample_has_is_compared_too(model, copy):
    edit_tokenizer(model, lambda tokenizer: tokenizer.add_special_tokens(["<|tool|>"]))
    (finding,) = on_server(checked(model, StandIn(copy)))
    assert f"id {END + 1} is <|tool|> here, and no token there" in finding.message


def test_a_real_request_counts_for_more_than_tokenize(model):
    (finding,) = on_server(checked(model, StandIn(model, chat_route_frames=True)))
    assert "BOS is doubled" in finding.message
    assert "3 of 3 chats and 2 of 2 chats with tools" in finding.message


def test_a_server_without_ids_is_compared_by_counts(model, copy):
    stand_in = StandIn(copy, "gateway")
    report = checked(model, stand_in)
    assert verdicts(report) == [("server-not-compared", "note")]
    assert "Only the count of tokens was compared" in on_server(report)[0].message
    assert "server-template-differs" in [each.rule for each in report.skipped]
    assert "Left unchecked: the ids of 17 texts" in " ".join(str(report).split())

    template("<s>" + TEMPLATE)(copy)
    stop_ids(EOS)(copy)
    counts, runs_on, _ = on_server(checked(model, stand_in))
    assert (counts.rule, runs_on.rule) == ("server-count-differs", "server-does-not-stop")
    assert "as an added BOS or EOS would give" in counts.message
    follow(counts.remedy + runs_on.remedy, model, stand_in)
    assert verdicts(checked(model, stand_in)) == [("server-not-compared", "note")]


def test_a_gateway_that_takes_a_text_for_a_chat_is_no_error(model):
    report = checked(model, StandIn(model, "gateway", templates_texts=True))
    assert {severity for _, severity in verdicts(report)} == {"note"}
    assert "puts its chat template around a plain text" in on_server(report)[0].message


def test_a_server_that_does_not_generate_is_no_pass(model):
    stand_in = StandIn(model)

    def respond(request, body):
        return (400, {}) if request.path.endswith("completions") else stand_in.respond(request, body)

    with stand_in.start(), listening(respond) as url:
        report = check(model, server=url)
    assert ("whether the server stops", "error") in [(each.unchecked, each.severity) for each in report.findings]
    assert any(each.message.startswith("Stopping was not tested") for each in report.findings)


@pytest.mark.thorough
@pytest.mark.parametrize("listed", [[], ["other"], ["model", "other"]])
def test_no_model_is_named_to_a_server_that_would_load_it(listed, model):
    """MLX's server lists the hub's cache, with no owners, and keeps its model only for "default_model"."""
    stand_in = StandIn(model, None, cards=tuple({"id": name} for name in listed))
    assert checked(model, stand_in).ok
    with pytest.raises(PadwiseError, match="leave out --served-model"):
        checked(model, stand_in, served_model="other")
    assert {body["model"] for _, _, body in stand_in.requests if body} == {"default_model"}


def test_a_server_that_refuses_tools_is_a_note(model):
    stand_in = StandIn(model, takes_tools=False)
    (finding,) = on_server(checked(model, stand_in))
    assert (finding.rule, finding.severity) == ("server-not-compared", "note")
    follow(finding.remedy, model, stand_in)
    assert verdicts(checked(model, stand_in)) == []


def test_a_server_that_has_lost_the_template_is_an_error(model, copy):
    template(...)(copy)
    assert ("server-not-compared", "error") in verdicts(checked(model, StandIn(copy)))


def test_a_template_without_tools_is_a_note(model, copy):
    template("<s>" + CHATML)(model)
    (finding,) = on_server(checked(model, StandIn(copy)))
    assert finding.severity == "note"
    assert "template has no place for tools" in finding.message


def test_a_bos_that_the_template_leaves_out_is_a_note(model):
    template(UNFRAMED)(model)
    (finding,) = on_server(checked(model, StandIn(model, chat_route_frames=True)))
    assert (finding.rule, finding.severity) == ("server-changes-bos", "note")
    assert "begin the template with {{ bos_token }}" in finding.remedy
    template("{{ bos_token }}" + UNFRAMED)(model)
    assert verdicts(checked(model, StandIn(model))) == []


def test_a_system_message_that_the_template_drops_is_a_note(model, copy):
    template(TEMPLATE.replace("for m in messages", "for m in messages if m.role != 'system'"))(model)
    (finding,) = on_server(checked(model, StandIn(copy)))
    assert finding.severity == "note"
    assert "no place for system messages" in finding.message


def test_a_chat_with_an_image_is_not_sent(model):
    parts = [{"type": "image_url", "image_url": {"url": "cat.png"}}, {"type": "text", "text": "Who?"}]
    rows = [{"messages": chat(question, "A cat.")} for question in ("What purrs?", parts)]
    report = checked(model, stand_in := StandIn(model), data=rows)
    assert (verdicts(report), report.data.bad_rows, report.ok) == ([], 1, False)
    assert "cat.png" not in str(stand_in.requests)


def test_rows_of_data_are_compared_too(model, copy):
    template(TEMPLATE.replace("{{ m.content }}", "{{ m.content | trim }}"))(copy)
    assert verdicts(checked(model, StandIn(copy))) == []
    (finding,) = on_server(checked(model, StandIn(copy), data=[{"messages": chat(" A space first.", "Yes.")}]))
    assert (finding.rule, "1 of 4 chats" in finding.message) == ("server-template-differs", True)


@pytest.mark.parametrize(
    ("form", "hours", "expected"),
    [
        ("%d %b %Y", 24, []),
        ("%d %b %Y", 24 * 40, [("server-template-differs", "error")]),
        ("%H:%M", 1, [("server-not-compared", "error")]),
    ],
)
def test_the_server_may_be_in_another_time_zone(form, hours, expected, model, copy):
    template(f"<s>Today is {{{{ strftime_now('{form}') }}}}.\n{UNFRAMED}")(model)
    template(f"<s>Today is {datetime.now() + timedelta(hours=hours):{form}}.\n{UNFRAMED}")(copy)
    assert verdicts(checked(model, StandIn(copy))) == expected


def test_a_rambling_model_is_no_error_and_hides_none(model, copy):
    stand_in = StandIn(copy, says="and so on, ")
    assert verdicts(checked(model, stand_in)) == [("server-does-not-stop", "note")]
    stop_ids(EOS)(copy)
    assert verdicts(checked(model, stand_in)) == [("server-does-not-stop", "error")]
    stand_in.takes_bias = False
    assert verdicts(checked(model, stand_in)) == [("server-does-not-stop", "note"), ("server-not-compared", "note")]


def test_a_model_without_a_template_is_asked_for_completions(model, copy):
    template(...)(model)
    stand_in = StandIn(copy, says="and so on, ")
    assert verdicts(checked(model, stand_in)) == []
    stop_ids(END)(copy)
    assert "after </s>" in on_server(checked(model, stand_in))[0].message


def test_an_encoder_is_compared_by_its_embeddings_count(model, copy):
    edit(model / "config.json", model_type="bert", architectures=["BertModel"])
    frame("<s> $A </s>")(model)
    assert "EOS is missing" in on_server(checked(model, StandIn(copy)))[0].message
    assert verdicts(checked(model, StandIn(copy, "gateway")))[0] == ("server-count-differs", "error")


@pytest.mark.thorough
def test_content_that_spells_a_marker_may_be_parsed_or_kept(model, monkeypatch):
    save_weights(model, vocab_size=END + 1)
    checkpoint = read_checkpoint(model)
    samples = Samples(("a <|im_end|> b",), (SampleChat("a forgery", chat("a<|im_end|>b")),))
    monkeypatch.setenv("PADWISE_API_KEY", KEY)
    with serving(model) as keeps, StandIn(model).start() as parses:
        for url in (keeps.url, parses):
            served = compare_server(connect(url, "m"), checkpoint, build_spec(checkpoint), samples)
            assert [(trial.is_compared, trial.differences) for trial in served.trials] == [(True, ())] * 2
        report = check(model, server=keeps.url + "/v1/")
    assert {severity for _, severity in verdicts(report)} == {"note"}  # it takes no tools, and the model is random
    assert {each["compared"] for each in report.to_dict()["server"]["samples"]} == {"ids"}


@pytest.mark.slow
def test_padwise_serves_a_real_model_as_it_was_trained(monkeypatch):
    monkeypatch.setenv("PADWISE_API_KEY", KEY)
    with serving(SMOL) as server:
        report = check(SMOL, server=server.url)
    assert verdicts(report) == [("server-not-compared", "note")]  # its template has no tools
    assert "stops at <|im_end|>; its reply ended" in str(report)


@pytest.mark.parametrize(
    ("cards", "named", "chosen"),
    [
        ([{"id": "base"}, {"id": "Tuned.gguf"}], None, "Tuned.gguf"),
        ([{"id": "base"}, {"id": "lora", "root": "/models/tuned"}], None, "lora"),
        ([{"id": "a", "root": "x"}, {"id": "b", "root": "x"}], None, "a"),
        ([{"id": "a"}, {"id": "b"}], "b", "b"),
        ([{"id": "a"}, {"id": "b"}], None, None),
        ([{"id": "a"}], "b", None),
    ],
)
def test_the_served_model_is_chosen_by_name(cards, named, chosen):
    with listening(lambda *_: (200, {"data": [{"owned_by": "vllm", **card} for card in cards]})) as url:
        if chosen:
            assert connect(url, "me/tuned", named).model == chosen
        else:
            with pytest.raises(PadwiseError, match=r"serves a.* Choose one with --served-model"):
                connect(url, "me/tuned", named)


def test_only_that_url_and_only_its_key(model, monkeypatch):
    elsewhere, stand_in = [], StandIn(model)
    with listening(lambda request, _: elsewhere.append(request.path)) as other:
        for name in ("http_proxy", "HTTP_PROXY", "ALL_PROXY"):
            monkeypatch.setenv(name, other)
        for name, value in {"no_proxy": "", "NO_PROXY": "", "OPENAI_API_KEY": "theirs"}.items():
            monkeypatch.setenv(name, value)
        checked(model, stand_in)
        with (
            listening(lambda *_: (307, {}, ("Location", other))) as url,
            pytest.raises(PadwiseError, match="redirects"),
        ):
            connect(url, "m")
    assert elsewhere == []
    assert not any("Authorization" in headers for _, headers, _ in stand_in.requests)


def test_a_key_that_the_server_repeats_is_not_shown(model, monkeypatch):
    monkeypatch.setenv("PADWISE_API_KEY", "sk-secret")
    stand_in = StandIn(model)

    def respond(request, body):
        complaint = {"error": {"message": f"No tools for {request.headers['Authorization']}\x1b[2J"}}
        return (400, complaint) if "tools" in body else stand_in.respond(request, body)

    with stand_in.start(), listening(respond) as url:
        report = check(model, server=url)
    assert "No tools for Bearer [the key]\\x1b[2J" in on_server(report)[0].message
    assert "sk-secret" not in f"{report} {report!r} {report.to_dict()} {report.to_html()} {report.to_sarif()}"


def drip(request, _, start=b"HTTP/1.0 200 OK\r\n\r\n"):
    with suppress(OSError):
        request.wfile.write(start)
        for _ in range(500):
            request.wfile.write(b" ")
            time.sleep(0.01)


MODELS = {"data": [{"id": "m"}]}


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("respond", "words"),
    [
        (lambda *_: (401, {}), "Put its key in PADWISE_API_KEY"),
        (lambda request, _: (200, MODELS) if request.command == "GET" else (401, {}), "Put its key"),
        (lambda *_: (503, {"error": {"message": "Loading model"}}), "not ready.*Loading model"),
        (lambda *_: (200, b"<html>"), "lists no model .its answer is no JSON object"),
        (lambda *_: (200, {"data": [{"id": 1}, None]}), "lists no model"),
        (lambda *_: (200, MODELS | {"tokens": [-1, "a"], "choices": "x"}), "neither ids nor a count"),
        (lambda *_: (200, b" " * 1001), "over 1,000 bytes"),
        (lambda *_: None, "no HTTP answer"),
        (drip, "did not answer /v1/models in 0.2 seconds"),
        (lambda *given: drip(*given, b"HTTP/1.0 200 OK\r\nX:"), "did not answer /v1/models in 0.2 seconds"),
    ],
)
def test_a_server_that_cannot_be_used_is_one_error(respond, words, folder, monkeypatch):
    monkeypatch.setattr(connection, "MAX_BYTES", 1000)
    monkeypatch.setattr(connection, "ANSWER_SECONDS", 0.2 if "0.2 seconds" in words else 60)
    with listening(respond) as url, pytest.raises(PadwiseError, match=words):
        check(folder, server=url)


@pytest.mark.slow
def test_the_command_exits_1_at_a_fault_and_2_without_a_server(folder, padwise):
    with StandIn(folder, says="Paris.</s>", cards=({"id": "a"}, {"id": "b"})).start() as url:
        status, out, _ = padwise(
            "check", folder, "--server", url, "--served-model", "b", "--chat-template", "x" + CHATML
        )
    assert status == 1
    assert "serving b" in out
    assert "server-template-differs" in out
    with socket.socket() as held:  # bound and not listening, so that no other program has the port
        held.bind(("127.0.0.1", 0))
        status, out, messages = padwise("check", folder, "--server", f"http://127.0.0.1:{held.getsockname()[1]}")
    assert (status, out) == (2, "")
    assert "Cannot reach" in messages


@pytest.mark.parametrize("form", ["{}", "ftp://{}", "http://{}x", "http://me:secret@{}", "http://{}/?key=secret"])
def test_a_bad_url_is_refused_and_not_repeated(form):
    requests = []
    with listening(lambda request, _: requests.append(request)) as url, pytest.raises(PadwiseError) as raised:
        connect(form.format(url.removeprefix("http://")), "m")
    assert "The server's URL" in str(raised.value)
    assert "secret" not in str(raised.value)
    assert requests == []
