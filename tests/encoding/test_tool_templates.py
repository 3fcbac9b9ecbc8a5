"""Tool calls and reasoning under every template that TRL ships, against what transformers renders."""

import json
import re
import warnings
from itertools import groupby, product

import datasets
import pytest
from tiny import chat, read_rows, slow
from transformers import AutoTokenizer
from transformers.utils.chat_template_utils import _compile_jinja_template
from trl_templates import MARKER, TEMPLATES, cases, text_of, write_model

from padwise import TemplateError

pytestmark = pytest.mark.filterwarnings("ignore::padwise.PadwiseWarning")


def tool(name, parameter, kind):
    schema = {
        "type": "object",
        "properties": {parameter: {"type": kind, "description": "It."}},
        "required": [parameter],
    }
    return {"type": "function", "function": {"name": name, "description": f"Does {name}.", "parameters": schema}}


def call(number, name, reasoning, **arguments):
    function = {"name": name, "arguments": json.dumps(arguments, separators=(",", ":"))}
    calls = [{"id": f"call0000{number}", "type": "function", "function": function}]
    return [
        {"role": "assistant", "content": None, "reasoning_content": reasoning, "tool_calls": calls},
        {"role": "tool", "tool_call_id": f"call0000{number}", "content": f"Result {number}"},
    ]


def reply(text, reasoning):
    return {"role": "assistant", "content": text, "reasoning_content": reasoning}


OWN = {
    "messages": [
        *chat("When does the ferry go?"),
        *call(1, "timetable", "Look it up.", port="Tromsø"),
        *call(2, "wait", "It is late,\nso wait.", minutes=12),
        reply("At noon.", "Now I know."),
        *chat("And back?"),
        *call(3, "timetable", "The other way.", port="Bodø"),
        reply("At six.", "That settles it."),
    ],
    "tools": [tool("timetable", "port", "string"), tool("wait", "minutes", "integer")],
}


def with_arguments(row, convert):
    row = json.loads(json.dumps(row))
    for each in (each for message in row["messages"] for each in message.get("tool_calls", ())):
        each["function"]["arguments"] = convert(json.loads(each["function"]["arguments"]))
    return row


def without_reasoning(row):
    return {**row, "messages": [{k: v for k, v in m.items() if k != "reasoning_content"} for m in row["messages"]]}


class Reference:
    """transformers, given the first clean form of a chat in which the template writes its calls whole."""

    def __init__(self, folder):
        self.tokenizer = AutoTokenizer.from_pretrained(folder)
        forms = product((dict, lambda value: json.dumps(value, ensure_ascii=False)), (..., "", None))
        markers = {form: self.markers_under(form) for form in forms}
        self.form = max(markers, key=markers.get) if any(markers.values()) else None

    def markers_under(self, form):
        self.form = form
        try:
            text = self.render(without_reasoning(OWN), 4).partition("ferry")[2]
        except Exception:
            return 0
        is_written = "Tromsø" in text and "Result 1" in text and not re.search("None|{'port'", text)
        return is_written and len(MARKER.findall(text.partition("Tromsø")[2].partition("Result 1")[0]))

    def render(self, row, count=None, is_prompt=False):
        convert, blank = self.form
        messages = with_arguments(row, convert)["messages"][:count]
        for message in messages:
            if message["content"] is None:
                message["content"] = blank
            if "reasoning_content" in message:  # as transformers itself does, from 5.27
                message["thinking"] = message["reasoning_content"]
        messages = [{key: value for key, value in message.items() if value is not ...} for message in messages]
        template = _compile_jinja_template(self.tokenizer.chat_template)
        return template.render(
            messages=messages, tools=row["tools"], add_generation_prompt=is_prompt, **self.tokenizer.special_tokens_map
        )


NAMES = [name for name in TEMPLATES if "tool_calls" in text_of(name)]
on_each_template = pytest.mark.parametrize("pair", cases(NAMES), indirect=True)
on_real_chats_too = pytest.mark.parametrize(
    ("pair", "rows"),
    [
        *((name, "own") if name in cases(NAMES) else slow(name, "own") for name in NAMES),
        *(slow(name, "gsm8k") for name in NAMES if not name.endswith("_training")),
    ],
    indirect=True,
)


@pytest.fixture
def rows(request):
    if request.param == "own":
        return [OWN]
    lines = (request.getfixturevalue("shared") / "data/gsm8k/tool_chats.jsonl").read_text("utf-8").splitlines()
    share = NAMES.index(request.node.callspec.params["pair"]) % 10  # each template takes another tenth of the chats
    return list(map(json.loads, lines[share::10]))


@pytest.fixture
def pair(request, tmp_path):
    tok = write_model(tmp_path, text_of(request.param), None)
    reference = Reference(tmp_path)
    if reference.form is None:
        pytest.skip("the template writes no call and result, in any form")
    return tok, reference


@pytest.mark.thorough
@on_real_chats_too
def test_every_way_to_store_a_call_gives_the_ids_of_transformers(pair, rows, tmp_path):
    tok, reference = pair
    objects = [with_arguments(row, dict) for row in rows]
    datasets.Dataset.from_list(objects).to_parquet(tmp_path / "a.parquet")
    stored = [row.record for row in read_rows(tmp_path / "a.parquet")]
    examples = list(map(tok.encode_record, rows))
    assert list(map(tok.encode_record, objects)) == examples
    assert [tok.encode_chat(record.messages, record.tools) for record in stored] == examples

    for row, example in zip(rows, examples, strict=True):
        expected = reference.render(row)
        if expected == reference.render(without_reasoning(row)):  # where padwise may write it inline
            example = tok.encode_record(without_reasoning(row))  # noqa: PLW2901
        ids = reference.tokenizer.encode(expected, add_special_tokens=False)
        assert example.input_ids[: len(ids)] == ids
        assert len(example.input_ids) - len(ids) <= 1  # the ending, where the template leaves the last turn open


def turns_in(tok, example):
    """Each trained run, with all that stands before it."""
    at = 0
    for is_trained, run in groupby(example.labels, lambda label: label != -100):
        length = len(list(run))
        if is_trained:
            yield tok.decode(example.input_ids[:at]), tok.decode(example.input_ids[at : at + length])
        at += length


@on_real_chats_too
def test_each_turn_is_trained_once_after_what_a_server_would_give(pair, rows):
    tok, reference = pair
    for row in rows:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            examples = tok.encode_turns(row["messages"], row["tools"])
        turns = [turn for example in examples for turn in turns_in(tok, example)]
        replies = [(i, message) for i, message in enumerate(row["messages"]) if message["role"] == "assistant"]
        assert len(turns) == len(replies)

        lost, is_all_written = False, True
        for (index, message), (context, trained) in zip(replies, turns, strict=True):
            thought, alone = message["reasoning_content"].strip(), reference.render(row, index + 1)
            assert (message["content"] or message["tool_calls"][0]["function"]["name"]) in trained
            assert re.search(f"({MARKER.pattern})$", trained)
            prompt = reference.render(row, index, is_prompt=True)
            thoughtless = [*row["messages"][:index], {**message, "reasoning_content": "?"}]
            is_written = alone != reference.render({**row, "messages": thoughtless})
            lost |= thought not in trained
            is_all_written &= is_written
            if is_written:
                assert thought in trained
                assert prompt.startswith(context)
                assert len(prompt) - len(context) < 40  # a prompt may open reasoning that this turn does not have
        is_said = any("reasoning" in str(warning.message) for warning in caught)
        assert lost <= is_said <= (not is_all_written)


def trained_text(tok, examples):
    return "\0".join(tok.decode(example.labels) for example in examples)


@pytest.mark.thorough
@on_each_template
def test_text_beside_calls_and_excluded_neighbours(pair):
    tok, _ = pair
    asking, result = call(1, "timetable", "THOUGHT1", port="PORT")
    asking["content"] = "BESIDE"
    messages = [
        *chat("QUESTION"),
        asking,
        result,
        reply("FIRST", "THOUGHT2"),
        *chat("AGAIN"),
        reply("LAST", "THOUGHT3"),
    ]
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            examples = tok.encode_turns(messages, OWN["tools"])
    except TemplateError as error:
        if "the chat template raised" not in str(error):
            raise
        pytest.skip("the template takes either a text or a call, and says so")
    trained, said = trained_text(tok, examples), " ".join(str(warning.message) for warning in caught)
    pieces = {"PORT": "tool calls", "BESIDE": "beside", "FIRST": "?", "LAST": "?"}
    for piece, loss in (pieces | {f"THOUGHT{n}": "reasoning" for n in (1, 2, 3)}).items():
        assert trained.count(piece) == 1 or (piece not in trained and loss in said)
    assert not re.search("QUESTION|Result|AGAIN", trained)

    trained = trained_text(tok, tok.encode_turns([messages[0], asking | {"weight": 0}, *messages[2:4]], OWN["tools"]))
    assert re.findall("PORT|BESIDE|FIRST", trained) == ["FIRST"]
