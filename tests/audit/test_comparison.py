"""A batch against the one that the template or the tokenizer would make, and against its sequences alone."""

import copy

import pytest
import torch
import transformers as hf
from batch_faults import ASK, CHOICES, END, FAULTS, SYSTEM, X, marked
from hub_models import SMOL
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny import chat, random_model, slow, thorough, write_chat_model, write_rows
from trl_templates import SYSTEM as A_SYSTEM
from trl_templates import TEMPLATES, TWO_ROUNDS, render, text_of, write_llama

from padwise import Collator, SafeTokenizer, check, check_batch, unpad
from padwise.checkpoint.reading import read_checkpoint


def serious(report):
    return [(finding.rule, finding.severity) for finding in report.findings if finding.severity != "note"]


def checked(batch, model, *task):
    """A bare model with random weights has no tokenizer to compare its ids with."""
    return check_batch(batch, model, *task, ignore=["unchecked-batch"] * isinstance(model, hf.PreTrainedModel))


@pytest.mark.parametrize("name", [thorough(name) if "placeholder" in name else name for name in FAULTS])
def test_a_fault_is_named(name):
    rule, severity, make = FAULTS[name]
    assert set(serious(checked(*make()))) == {(rule, severity)}


@pytest.mark.thorough
@pytest.mark.parametrize("name", [thorough(name) if "image" in name else name for name in CHOICES])
def test_a_choice_is_no_warning(name):
    assert serious(checked(*CHOICES[name]())) == []


def test_a_difference_is_drawn_and_counted():
    right, wrong = f"{SYSTEM}{ASK}«Seven.{END}»", f"{SYSTEM}{ASK.replace('<|im_end|>', '')}«Two.{END}»"
    report = check_batch(marked(wrong, right, wrong), SMOL)
    [finding] = report.findings
    assert finding.message == "<|im_end|> is missing where the chat template writes it. That is so in 2 of 3 rows."
    assert [place.row for place in finding.locations] == [1, 3]
    assert "prime" in finding.drawing[0]
    assert "3 sequences in 3 rows" in str(report)
    assert report.to_dict()["compared"]["references"] == {"the chat template": 3}


@pytest.fixture(scope="module")
def chat_model(tmp_path_factory):
    folder = write_chat_model(tmp_path_factory.mktemp("chat") / "model")
    return SafeTokenizer(folder), read_checkpoint(folder)


_TEXTS = st.lists(st.sampled_from(["user", "assistant", "\n", " ", "<|im_end|>", "é", "12"]), max_size=4).map("".join)


@pytest.mark.thorough
@settings(max_examples=40)
@given(st.lists(st.lists(st.tuples(_TEXTS, _TEXTS), min_size=1, max_size=2), min_size=1, max_size=3), st.booleans())
def test_what_padwise_builds_has_no_difference(chat_model, chats, on_left):
    tok, model = chat_model
    examples = [tok.encode_chat(chat(*(text for pair in rounds for text in pair))) for rounds in chats]
    report = check_batch(Collator(model, padding_side="left" if on_left else "right")(examples), model)
    has_empty_reply = any(not reply.strip() for rounds in chats for _, reply in rounds)
    assert [each for each in serious(report) if each[0] != "white-space-differs"] == [
        ("wrong-span-trained", "warning")
    ] * has_empty_reply


@pytest.mark.slow
@pytest.mark.parametrize("more", [{}, {"reasoning_content": "Add them."}])
def test_a_call_with_no_text_has_no_difference(more, tmp_path):
    model, tokenizer = write_llama(tmp_path, "inkling")
    call = {"type": "function", "function": {"name": "add", "arguments": {"a": 1}}}
    example = SafeTokenizer(tmp_path).encode_chat(
        [*chat("1 + 1?"), {"role": "assistant", "content": None, "tool_calls": [call]} | more]
    )
    batch = {"input_ids": [example.input_ids], "labels": [example.labels]}
    assert serious(check_batch(batch, model, tokenizer=tokenizer)) == []


@pytest.mark.thorough
@pytest.mark.parametrize("name", ["labels shifted twice", "only the prompt", "no ending in a chat", "joined chats"])
def test_a_tokenized_file_gets_the_same_checks(name, tmp_path):
    rule, severity, make = FAULTS[name]
    batch, _ = make()
    lengths = batch.pop("attention_mask").sum(1).tolist()
    rows = [{key: values[row, :length].tolist() for key, values in batch.items()} for row, length in enumerate(lengths)]
    report = check(SMOL, write_rows(tmp_path / "rows.jsonl", rows))
    [finding] = [each for each in report.findings if each.drawing]
    assert (finding.rule, finding.severity) == (rule, severity)
    assert (finding.locations[0].file, finding.locations[0].row) == (str(tmp_path / "rows.jsonl"), 1)


LEFT = {"input_ids": [[0, 7, 8, 9, 2], [1, 1, 0, 9, 2]], "attention_mask": [[1] * 5, [0, 0, 1, 1, 1]]}
RIGHT = {"input_ids": [[0, 7, 8, 9, 2], [0, 9, 2, 1, 1]], "attention_mask": [[1] * 5, [1, 1, 1, 0, 0]]}
PACKED = {"input_ids": [[0, 7, 2, 0, 9, 2]], "position_ids": [[0, 1, 2, 0, 1, 2]]}
CAUSAL, SCORER = hf.AutoModelForCausalLM, hf.AutoModelForSequenceClassification


@pytest.mark.thorough
@pytest.mark.parametrize("dtype", [torch.float32, slow(torch.bfloat16)])
@pytest.mark.parametrize(
    ("model_type", "auto_class", "batch", "task", "rows"),
    [
        ("llama", CAUSAL, LEFT, None, []),
        ("gpt2", CAUSAL, LEFT, None, [2]),
        ("gpt2", CAUSAL, LEFT, "generate", []),
        ("llama", CAUSAL, RIGHT, "generate", [2]),
        ("llama", CAUSAL, PACKED, None, [1]),
        ("llama", CAUSAL, PACKED | {"use_cache": False}, None, []),
        ("llama", SCORER, RIGHT, None, []),
        ("llama", SCORER, RIGHT | {"input_ids": [[0, 7, 8, 9, 2], [0, 9, 2, 2, 2]]}, None, [2]),
        ("bert", hf.AutoModelForQuestionAnswering, RIGHT, None, []),
        ("convbert", hf.AutoModel, RIGHT, None, [2]),  # whose convolutions read masked pads
        ("t5", hf.AutoModelForSeq2SeqLM, RIGHT | {"labels": [[7, 2], [2, X]]}, None, []),
        ("t5", hf.AutoModelForSeq2SeqLM, {"input_ids": RIGHT["input_ids"], "labels": [[7, 2], [2, X]]}, None, [2]),
    ],
)
def test_a_run_finds_the_rows_that_differ_from_alone(model_type, auto_class, batch, task, rows, dtype):
    sizes = {"convbert": {"embedding_size": 32}, "t5": {"d_ff": 48, "d_kv": 8, "decoder_start_token_id": 1}}
    model = random_model(model_type, auto_class, **sizes.get(model_type, {})).to(dtype).train()
    before = copy.deepcopy(model.state_dict())
    report = check_batch(batch, model, task, run=True)
    found = [finding for finding in report.findings if finding.rule == "differs-from-alone"]
    assert [place.row for finding in found for place in finding.locations] == rows
    assert report.compared.run_alone == 2
    assert model.training
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_a_run_takes_one_bare_row_and_columns_of_text():
    batch = {"input_ids": [0, 7, 2], "attention_mask": [1, 1, 1], "text": ["Hi"], "spans": [[1], [1, 2]]}
    assert check_batch(batch, random_model("llama", CAUSAL), run=True).compared.run_alone == 1


def test_a_run_finds_no_leak_after_unpad():
    model = random_model("lfm2", CAUSAL, num_key_value_heads=2, full_attn_idxs=[1])
    assert ("differs-from-alone", "error") in serious(check_batch(PACKED | {"use_cache": False}, model, run=True))
    assert serious(check_batch(PACKED, unpad(model), run=True, ignore="unchecked-batch")) == []


@pytest.mark.parametrize("names", [thorough(["glm5_2", "laguna"]), slow(TEMPLATES[::3])], ids=["some", "many"])
def test_what_a_real_template_writes_has_no_difference(names, tmp_path):
    for name in names:
        (folder := tmp_path / name).mkdir()
        model, tokenizer = write_llama(folder, name)
        chats = [each for each in (TWO_ROUNDS, [A_SYSTEM, *TWO_ROUNDS]) if render(text_of(name), each)]
        examples = list(map(SafeTokenizer(folder, allow_dropped=True).encode_chat, chats))
        assert serious(check_batch(Collator(folder)(examples), model, tokenizer=tokenizer)) == [], name
