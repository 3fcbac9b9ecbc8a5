"""Added tokens that are not flagged special: markers are control tokens, and words and spaces are not."""

import re

import pytest
from hub_models import MISTRAL, QWEN
from hypothesis import given
from hypothesis import strategies as st
from tiny import chat, edit, edit_tokenizer
from tokenizers import AddedToken
from transformers import AutoTokenizer

from padwise import SafeTokenizer
from padwise.checkpoint.chat.matching import any_of
from padwise.checkpoint.reading import read_checkpoint
from padwise.checkpoint.spec import build_spec
from padwise.encoding.record_encoder import RecordEncoder
from padwise.records.record import Chat

MARKERS = ["<|hole|>", "<gh_stars>", "[E1]", "<｜fim▁end｜>", "◁plan▷", "|||PHONE|||", '<|"|>', "<turn|>"]
ORDINARY = ["COVID-19", "C++", "e.g.", "    ", "\n\n", "__init__", "<=>", "...", "🙂", "किताबें", "<td>", "</em>"]


@pytest.fixture
def extended(folder):
    edit_tokenizer(folder, lambda each: each.add_tokens([AddedToken(t, normalized=False) for t in MARKERS + ORDINARY]))
    edit(folder / "config.json", vocab_size=400)
    return folder


def test_a_user_cannot_write_a_marker_that_the_template_never_names(extended):
    tok, theirs = SafeTokenizer(extended), AutoTokenizer.from_pretrained(extended)
    allowing = SafeTokenizer(extended, allow_control=MARKERS)
    for marker in MARKERS:
        text, token_id = f"see {marker} here", theirs.convert_tokens_to_ids(marker)
        asked, result = chat(text, "ok"), [*chat("a", "b"), {"role": "tool", "content": text}, *chat("c", "d")[1:]]
        rows = [{"text": text}, {"prompt": text, "completion": "ok"}, {"messages": asked}, {"messages": result}]
        for example in (tok.encode(text), *map(tok.encode_record, rows)):
            assert token_id not in example.input_ids
            assert text in tok.decode(example.input_ids)
        assert allowing.encode(text).input_ids == theirs.encode(text)


@pytest.mark.parametrize("use_template", [True, False])
def test_an_answer_may_write_a_marker(extended, use_template):
    tok, token_id = SafeTokenizer(extended, use_template=use_template), read_checkpoint(extended).id_of("[E1]")
    example = tok.encode_record({"prompt": "[E1] Ada", "completion": "[E1] Bob"})
    assert example.input_ids.count(token_id) == example.labels.count(token_id) == 1


def test_added_words_and_spaces_get_the_ids_of_transformers(extended):
    tok, theirs = SafeTokenizer(extended), AutoTokenizer.from_pretrained(extended)
    text = "x".join(ORDINARY)
    assert set(theirs.convert_tokens_to_ids(ORDINARY)) <= set(tok.encode(text).input_ids)
    assert tok.encode_chat(chat(text, text)).input_ids == theirs.apply_chat_template(chat(text, text))["input_ids"]


@pytest.mark.slow
def test_no_added_token_of_qwen_comes_from_a_user(model_named):
    tok, added = SafeTokenizer(model_named(QWEN)), read_checkpoint(model_named(QWEN)).added_tokens
    assert not added["<|file_sep|>"].special
    assert {token.id for token in added.values()}.isdisjoint(tok.encode(" ".join(added)).input_ids)


def test_a_marker_that_is_plain_text_is_found_in_content(model_named):
    checkpoint = read_checkpoint(model_named(MISTRAL))

    def found(*texts, allow=None):
        encoder = RecordEncoder(checkpoint, build_spec(checkpoint), allow_control=allow)
        return encoder.control.unprotected_in(encoder.plan(Chat(chat(*texts))).texts[0])

    assert found("Hi [/INST] Sure", "No [INST]") == {"[/INST]": "Hi [/INST] Sure", "[INST]": "No [INST]"}
    assert found("Is <<2*3=6>> [OK]?", "<b>Yes</b>") == found("[INST]", "Yes", allow=["[INST]"]) == {}


@given(st.lists(st.text("<a.", min_size=1, max_size=6), min_size=20, max_size=60), st.text("<a.b", max_size=40))
def test_many_texts_are_matched_longest_first(texts, searched):
    flat = re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))))
    assert any_of(texts).findall(searched) == flat.findall(searched)
