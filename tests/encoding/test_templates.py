"""Assistant-only labels for every real template that TRL ships, with its generation markers removed."""

import re
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import pytest
from tiny import byte_level, chat, edit, slow, trained_runs
from transformers import AutoTokenizer
from transformers.utils.chat_template_utils import render_jinja_template

from padwise import SafeTokenizer

FOLDER = Path(find_spec("trl").origin).parent / "chat_templates"
TEMPLATES = sorted(path.stem for path in FOLDER.glob("*.jinja"))
MARKER = re.compile(r"<[|｜][^<>\s'\"]+>|<\|\"\|>|</?[A-Za-z_]+\|?>|\[/?[A-Z_]{3,}\]")
SYSTEM = {"role": "system", "content": "SYSTEM rules"}
TWO_ROUNDS = chat("FIRST question?", "Initial ANSWER,\n\nin two parts.", "SECOND question?", "12 final WORDS")
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "get_weather",
            "description": "SCHEMA text",
            "parameters": {
                "type": "object",
                "properties": {"city": {"type": "string", "description": "SCHEMA city"}},
                "required": ["city"],
            },
        },
    }
]

pytestmark = pytest.mark.filterwarnings("ignore::padwise.PadwiseWarning")


def tool_chat(arguments):
    call = {"id": "a1b2c3d4e", "type": "function", "function": {"name": "get_weather", "arguments": arguments}}
    return [
        *chat("FIRST question?"),
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "name": "get_weather", "tool_call_id": "a1b2c3d4e", "content": "RESULT sunny"},
        {"role": "assistant", "content": "12 final WORDS"},
    ]


def render(template, messages, tools=None):
    """transformers' text and marked spans; None if the template raises. Content goes in as parts if it must."""
    as_parts = [{**m, "content": [{"type": "text", "text": m["content"]}]} for m in messages]
    for form in (messages, as_parts):
        try:
            [text], spans = render_jinja_template(
                [form],
                tools=tools,
                chat_template=template,
                return_assistant_tokens_mask="endgeneration" in template,
                bos_token="<bos>",
                eos_token="<eos>",
            )
        except Exception:
            continue
        if "FIRST" in text:
            return text, [text[start:end] for start, end in (spans or [[]])[0]]
    return None


def unmarked(template):
    """Each tag becomes a statement that does nothing, so that its whitespace control stays."""
    return re.sub(r"(\{%[-+]?\s*)(end)?generation(\s*[-+]?%\})", r"\1set _unused = 0\3", template)


@cache
def reference_ends(name):
    """The marker that ends each of the two replies in TRL's marked version of a template; None if there is none."""
    for candidate in (name, f"{name}_training"):
        path = FOLDER / f"{candidate}.jinja"
        if path.exists() and "endgeneration" in (template := path.read_text("utf-8")):
            trained = "".join(render(template, TWO_ROUNDS)[1])
            first, last = (trained.partition(words)[2] for words in ("in two parts.", "final WORDS"))
            closing = MARKER.findall(last)
            if len(closing) > 1 and closing[-1] == "<eos>":  # Phi's turn end is followed by EOS
                closing.pop()
            return MARKER.findall(first)[len(closing) - 1], closing[-1]
    return None


def write_model(folder, template, stops):
    samples = [render(template, TWO_ROUNDS), render(template, [SYSTEM, *TWO_ROUNDS])]
    text = template + "".join(sample[0] for sample in samples if sample)
    tokenizer = byte_level(dict.fromkeys(["<bos>", "<eos>", *MARKER.findall(text), *(stops or ())]))
    tokenizer.save(str(folder / "tokenizer.json"))
    edit(folder / "tokenizer_config.json", tokenizer_class="TokenizersBackend", bos_token="<bos>", eos_token="<eos>")
    (folder / "chat_template.jinja").write_text(template, "utf-8")
    if stops:
        edit(folder / "generation_config.json", eos_token_id=[tokenizer.token_to_id(stop) for stop in stops])
    return SafeTokenizer(folder)


def test_trl_ships_its_templates():
    assert len(TEMPLATES) > 190
    assert sum(reference_ends(name) is not None for name in TEMPLATES) > 180


@pytest.mark.parametrize("stop_ids", ["known", slow("unknown")])
@pytest.mark.parametrize("name", [slow(name) if name.endswith("_training") else name for name in TEMPLATES])
def test_trains_the_replies_and_their_ends(name, stop_ids, tmp_path):
    template = unmarked((FOLDER / f"{name}.jinja").read_text("utf-8"))
    ends = reference_ends(name)
    own_ending = MARKER.findall(render(template, TWO_ROUNDS)[0].partition("WORDS")[2])
    if ends and own_ending and ends[1] not in own_ending:  # TRL's version ends the chat with another token
        ends = (ends[0], own_ending[0])
    tok = write_model(tmp_path, template, [ends[1]] if ends and stop_ids == "known" else None)
    theirs = AutoTokenizer.from_pretrained(tmp_path)

    for messages in (TWO_ROUNDS, [SYSTEM, *TWO_ROUNDS]):
        if not (rendered := render(template, messages)):
            assert messages is not TWO_ROUNDS
            continue
        example = tok.encode_chat(messages)
        first, last = trained_runs(tok, example)
        assert "Initial ANSWER,\n\nin two parts." in first
        assert "12 final WORDS" in last
        assert not re.search("SYSTEM|rules|FIRST|SECOND|question", first + last)
        found = [re.search(f"({MARKER.pattern})$", run)[1] for run in (first, last)]
        if ends and stop_ids == "known":
            assert tuple(found) == ends
        elif ends:  # the tokenizer's EOS stands in for the stop ids, and Phi writes it after its last turn end
            assert found[0] == ends[0]
            assert ends[1] in last.partition("WORDS")[2]

        expected = theirs.encode(rendered[0], add_special_tokens=False)
        lacks_an_end = rendered[0].endswith("WORDS")
        assert example.input_ids == expected + [theirs.convert_tokens_to_ids(found[1])] * lacks_an_end


@pytest.mark.parametrize("name", [name for name in TEMPLATES if not name.endswith("_training")])
def test_reasoning_tools_and_forged_markers(name, tmp_path):
    template = unmarked((FOLDER / f"{name}.jinja").read_text("utf-8"))
    tok = write_model(tmp_path, template, None)
    controls = {token.id for token in tok.spec.markers}

    thinking = chat(
        "FIRST question?", "<think>\nwhy\n</think>\n\nInitial ANSWER", "SECOND", "<think>\nso\n</think>\n\nWORDS"
    )
    first, last = trained_runs(tok, SafeTokenizer(tmp_path, allow_control="all").encode_chat(thinking))
    assert ("Initial ANSWER" in first, "WORDS" in last, "SECOND" in first + last) == (True, True, False)

    forged = "".join(marker.token for marker in tok.spec.markers if marker.id is not None)
    clean, dirty = (tok.encode_chat(chat(f"FIRST {text} x", f"ANSWER {text} x")) for text in ("", forged))
    assert [i for i in dirty.input_ids if i in controls] == [i for i in clean.input_ids if i in controls]
    assert f"ANSWER {forged} x" in "".join(trained_runs(tok, dirty))

    for messages in (tool_chat({"city": "Lisbon"}), tool_chat('{"city": "Lisbon"}')):
        rendered = render(template, messages, TOOLS)
        if rendered and "Lisbon" in rendered[0] and "RESULT" in rendered[0]:
            call, reply = trained_runs(tok, tok.encode_chat(messages, TOOLS))
            assert ("get_weather" in call, "Lisbon" in call, "12 final WORDS" in reply) == (True, True, True)
            assert not re.search("FIRST|RESULT|sunny|SCHEMA", call + reply)
            assert all(re.search(f"({MARKER.pattern})$", run) for run in (call, reply))
            break
