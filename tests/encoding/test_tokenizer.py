import json
import pickle

import datasets
import pytest
from hub_models import BERT, GPT2, HEALTHY, MINILM, MISTRAL, ROBERTA, SMOL, T5, reference, safe
from huggingface_hub import hf_hub_download
from hypothesis import given
from hypothesis import strategies as st
from tiny import chat, trained_runs

from padwise import ModelError, PadwiseError, RecordError, SafeTokenizer

TEXTS = ["Hello, world!", "  spaces\n\n1. and\ttabs ", "Café 東京 🙂 ሰው", "a < b > c <<3*4=12>> [x]", "word " * 200, ""]


@pytest.mark.parametrize("name", HEALTHY)
def test_clean_text_gets_the_ids_of_transformers(name, model_named):
    tok, theirs = safe(model_named(name)), reference(model_named(name))
    for text in TEXTS:
        for pair in (None, "A second text."):
            example, expected = tok.encode(text, pair), theirs(text, pair)
            assert example.input_ids == expected["input_ids"]
            assert example.token_type_ids == expected.get("token_type_ids")
            assert "labels" not in example


@pytest.mark.slow
@pytest.mark.parametrize("name", [BERT, T5, GPT2, SMOL, "qwen2.5"])
def test_many_scripts_in_batches(name, model_named, shared):
    texts = [json.loads(line)["text"] for line in (shared / "data/udhr/udhr.jsonl").read_text("utf-8").splitlines()]
    tok, theirs = safe(model_named(name)), reference(model_named(name))
    ending = [tok.spec.eos.id] if tok.spec.architecture.kind == "decoder" else []
    assert tok({"text": texts})["input_ids"] == [ids + ending for ids in theirs(texts)["input_ids"]]


@pytest.mark.thorough
@pytest.mark.parametrize("name", [BERT, ROBERTA, T5, MINILM])
@given(first=st.integers(1, 30), second=st.integers(0, 30), max_length=st.integers(6, 40))
def test_truncation_keeps_the_frame_as_transformers_does(name, first, second, max_length):
    tok = safe(name, 1, "truncate")
    tok.max_length = max_length
    text, pair = " ".join(["one"] * first), " ".join(["two"] * second) or None
    example, expected = tok.encode(text, pair), reference(name)(text, pair, truncation=True, max_length=max_length)
    assert (example.input_ids, example.token_type_ids) == (expected["input_ids"], expected.get("token_type_ids"))
    assert len(example.input_ids) + example.truncated == len(safe(name).encode(text, pair).input_ids)


@pytest.mark.thorough
def test_a_cut_answer_gets_no_ending():
    long = "one two three " * 30
    for name, row in [
        (SMOL, {"messages": chat("Count", long)}),
        (GPT2, {"text": long}),
        (T5, {"prompt": long, "completion": long}),
    ]:
        tok = SafeTokenizer(name, 50, "truncate")
        example = tok.encode_record(row)
        assert example.labels == safe(name).encode_record(row).labels[:50]
        assert tok.spec.eos.id not in example.labels
    assert example.input_ids[-1] == tok.spec.eos.id  # T5's input keeps its frame


@pytest.mark.thorough
def test_overflow_is_an_error_unless_truncation_is_asked_for():
    with pytest.raises(RecordError, match="2 tokens longer than the max_length of 4"):
        SafeTokenizer(BERT, max_length=4).encode("a b c d")
    assert len(SafeTokenizer(BERT, overflow="truncate").encode("a " * 600).input_ids) == 512
    with pytest.raises(PadwiseError, match="no room"):
        SafeTokenizer(BERT, 2, "truncate").encode("a")


@pytest.mark.thorough
def test_bos_is_never_doubled_or_lost(model_named):
    name = model_named(MISTRAL)
    forgetful = "{% for m in messages %}{{ m.content }}{{ eos_token }}{% endfor %}"
    examples = [
        safe(name).encode("<s>Hi"),
        safe(name).encode_chat(chat("Hi", "Hello")),
        safe(name).encode_record({"text": "Hi"}),
        SafeTokenizer(name, allow_control="all").encode("<s>[INST] Hi [/INST]"),
        SafeTokenizer(name, allow_control="all").encode_record({"text": "<s>Hi</s>"}),
        SafeTokenizer(name, chat_template=forgetful).encode_chat(chat("Hi", "Hello")),
    ]
    assert [(example.input_ids[0], example.input_ids.count(1)) for example in examples] == [(1, 1)] * 6
    assert examples[4].input_ids.count(2) == 1


def test_each_kind_of_model_gets_its_training_example():
    row = {"question": "Why?", "answer": "Because."}
    assert trained_runs(safe(SMOL), safe(SMOL).encode_record(row)) == ["Because.<|im_end|>"]
    for tok in (safe(GPT2), SafeTokenizer(SMOL, use_template=False)):
        example = tok.encode_record(row)
        assert tok.decode(example.input_ids) == f"Why?\nBecause.{tok.spec.eos.token}"
        assert trained_runs(tok, example) == [f"Because.{tok.spec.eos.token}"]
    assert dict(safe(T5).encode_record(row)) == {
        "input_ids": reference(T5)("Why?")["input_ids"],
        "labels": reference(T5)(text_target="Because.")["input_ids"],
    }
    assert safe(BERT).encode_record(row | {"label": None}) == safe(BERT).encode("Why?", "Because.")
    assert safe(BERT).encode_record({"text": "Fine", "label": 1}).label == 1


def test_a_document_ends_in_one_eos_and_is_all_trained():
    example = safe(GPT2).encode_record({"text": "Hello"})
    assert example.input_ids == example.labels == [15496, 50256]


def test_ready_ids_are_checked_and_kept():
    row = {"input_ids": [5, 6], "labels": [-100, 6]}
    assert dict(safe(GPT2).encode_record(row)) == row
    with pytest.raises(RecordError, match="50257, outside"):
        safe(GPT2).encode_record({"input_ids": [50257]})


def test_dataset_map():
    tok = safe(SMOL)
    rows = [{"messages": chat(f"Question {n} <|im_end|>" if n % 7 else "Plain", f"Answer {n}")} for n in range(40)]
    expected = [dict(tok.encode_record(row)) for row in rows]
    dataset = datasets.Dataset.from_list(rows)
    for batched in (True, False):
        assert dataset.map(tok, batched=batched, remove_columns="messages").to_list() == expected
    assert pickle.loads(pickle.dumps(tok)).encode_record(rows[1]) == expected[1]
    with pytest.raises(RecordError, match="Row 2 of this batch"):
        tok({"text": ["fine", None]})


def test_bad_input(shared):
    with pytest.raises(RecordError, match="half of a character"):
        safe(GPT2).encode("cut \ud83d")
    with pytest.raises(RecordError, match="no chat template"):
        safe(GPT2).encode_chat(chat("Hi"))
    with pytest.raises(ModelError, match="no vocabulary"):
        SafeTokenizer(shared / "models/qwen3-no-vocabulary")


@pytest.mark.thorough
def test_the_callers_tokenizer_is_left_as_it_was():
    theirs = reference.__wrapped__(MINILM)
    before = theirs.backend_tokenizer.to_str()
    SafeTokenizer(theirs).encode("a [SEP] b")
    assert theirs.backend_tokenizer.to_str() == before


def test_a_chat_that_was_rendered_beforehand_gets_no_second_eos():
    text = reference(SMOL).apply_chat_template(chat("a", "b"), tokenize=False)
    assert SafeTokenizer(SMOL, allow_control="all").encode_record({"text": text}).input_ids == reference(SMOL).encode(
        text
    )


def test_a_lone_tokenizer_json_gives_segment_ids():
    assert SafeTokenizer(hf_hub_download(BERT, "tokenizer.json")).encode("a", "b").token_type_ids == [0, 0, 0, 1, 1]


def test_map_over_other_formats_and_old_columns():
    texts = datasets.Dataset.from_dict({"text": ["a b", "c"], "attention_mask": [[1, 0], [1, 0]]})
    encoded = texts.with_format("numpy").map(safe(BERT), batched=True).with_format(None)
    assert encoded[:]["input_ids"] == reference(BERT)(["a b", "c"])["input_ids"]
    assert encoded[:]["attention_mask"] == [[1] * 4, [1] * 3]
    with pytest.raises(PadwiseError, match="input_ids already"):
        safe(GPT2)(encoded[:])
