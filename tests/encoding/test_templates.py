"""Assistant-only labels for every real template that TRL ships, with its generation markers removed."""

import re

import pytest
from tiny import chat, slow, trained_runs
from transformers import AutoTokenizer
from trl_templates import (
    MARKER,
    SYSTEM,
    TEMPLATES,
    TWO_ROUNDS,
    cases,
    own_ends,
    reference_ends,
    render,
    text_of,
    write_model,
)

from padwise import SafeTokenizer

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


@pytest.mark.slow
def test_trl_ships_its_templates():
    assert len(TEMPLATES) > 190
    assert sum(reference_ends(name) is not None for name in TEMPLATES) > 180


@pytest.mark.parametrize("stop_ids", ["known", slow("unknown")])
@pytest.mark.parametrize("name", cases(TEMPLATES))
def test_trains_the_replies_and_their_ends(name, stop_ids, tmp_path):
    template = text_of(name)
    ends = own_ends(name)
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


@pytest.mark.thorough
@pytest.mark.parametrize("name", cases([name for name in TEMPLATES if not name.endswith("_training")]))
def test_reasoning_tools_and_forged_markers(name, tmp_path):
    template = text_of(name)
    tok = write_model(tmp_path, template, None)
    controls = {token.id for token in tok.spec.markers}

    thinking = chat(
        "FIRST question?", "<think>\nwhy\n</think>\n\nInitial ANSWER", "SECOND", "<think>\nso\n</think>\n\nWORDS"
    )
    first, last = trained_runs(
        tok, SafeTokenizer(tmp_path, allow_control="all", allow_dropped=True).encode_chat(thinking)
    )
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
