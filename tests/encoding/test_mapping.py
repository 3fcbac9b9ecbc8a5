"""However `datasets` calls a tokenizer, each turn is trained with its reasoning, or the call raises."""

import pytest
from datasets import Dataset
from tiny import CHATML, chat, read_rows
from trl_templates import text_of, write_model

from padwise import PadwiseError, PadwiseWarning, SafeTokenizer
from padwise.records.record import Exchange

LAST_THOUGHT = CHATML.replace(
    "{{ m.content }}", "{% if loop.last and m.reasoning_content %}({{ m.reasoning_content }}){% endif %}{{ m.content }}"
)
TRAINED = [f"(why {n})so {n}<|im_end|>" for n in (0, 0, 1, 2, 0, 1)]
SCORES = [0.1, 0.2, 0.2, 0.2, 0.3, 0.3]


def reasoned(turns):
    messages = chat(*(text for n in range(turns) for text in (f"ask {n}", f"so {n}")))
    return [each | {"reasoning_content": f"why {n // 2}" if n % 2 else None} for n, each in enumerate(messages)]


@pytest.fixture
def tok(folder):
    return SafeTokenizer(folder, chat_template=LAST_THOUGHT)


@pytest.fixture
def rows():
    return Dataset.from_dict({"messages": [reasoned(1), reasoned(3), reasoned(2)], "score": [0.1, 0.2, 0.3]})


@pytest.mark.thorough
@pytest.mark.parametrize("removed", [[], ["messages"]])
@pytest.mark.parametrize("form", [None, "numpy", "torch"])
@pytest.mark.parametrize("is_stream", [False, True])
def test_a_batched_map_trains_each_turn_with_its_reasoning(tok, rows, is_stream, form, removed):
    source = (rows.to_iterable_dataset() if is_stream else rows).with_format(form)
    mapped = list(source.map(tok, batched=True, batch_size=1, remove_columns=removed).with_format(None))
    assert [tok.decode(row["labels"]) for row in mapped] == TRAINED
    assert [float(row["score"]) for row in mapped] == (pytest.approx(SCORES) if is_stream else SCORES)
    assert {"messages" in row for row in mapped} == {not removed}


@pytest.mark.parametrize(
    "run",
    [
        lambda tok, rows: rows.map(tok),
        lambda tok, rows: rows.with_format("numpy").map(tok),
        lambda tok, rows: list(rows.to_iterable_dataset().map(tok)),
        lambda tok, rows: list(rows.to_iterable_dataset().map(lambda batch: tok(dict(batch)), batched=True)),
        lambda tok, rows: rows.with_transform(tok)[1],
        lambda tok, rows: rows.with_transform(tok).map(lambda batch: batch, batched=True),
        lambda tok, rows: tok(rows[:]),
        lambda tok, rows: tok.encode_record(rows[1]),
        lambda tok, rows: tok.encode_chat(rows[1]["messages"]),
    ],
)
def test_a_caller_that_takes_one_example_for_each_row_is_refused(tok, rows, run):
    with pytest.raises(PadwiseError, match=r"reasoning of earlier turns.*batched=True"):
        run(tok, rows)


def test_one_example_is_made_where_nothing_is_lost_or_the_loss_is_allowed(tok, rows, folder):
    assert tok.decode(rows.select([0]).map(tok)[0]["labels"]) == TRAINED[0]
    untrained = [each | {"weight": 0} for each in reasoned(2)[:2]]
    assert tok.decode(tok.encode_chat([*untrained, *reasoned(2)[2:]]).labels) == TRAINED[2]
    with pytest.warns(PadwiseWarning, match="reasoning of earlier turns"):
        example = SafeTokenizer(folder, chat_template=LAST_THOUGHT, allow_dropped=True).encode_chat(reasoned(2))
    assert tok.decode(example.labels) == f"so 0<|im_end|>{TRAINED[2]}"


def test_an_argument_that_a_format_rounded_is_refused(tok):
    call = {"type": "function", "function": {"name": "f", "arguments": {"x": 3.14159265358979}}}
    rows = Dataset.from_dict({"messages": [[*chat("Pi?"), {"role": "assistant", "tool_calls": [call]}]]})
    with pytest.raises(PadwiseError, match="rounded to 32 bits"):
        rows.with_format("torch").map(tok, batched=True)


def test_a_row_whose_earlier_turns_would_not_stop_is_split_or_refused(tmp_path):
    write_model(tmp_path, text_of("gptoss"), ["<|return|>", "<|call|>"])
    tok, rows = SafeTokenizer(tmp_path), Dataset.from_dict({"messages": [chat("a", "b", "c", "d")]})
    assert [tok.decode(labels)[-11:] for labels in rows.map(tok, batched=True)["labels"]] == [
        "b<|return|>",
        "d<|return|>",
    ]
    with pytest.raises(PadwiseError, match=r"their stop token.*batched=True"):
        rows.map(tok)


def test_a_cut_leaves_no_example_with_nothing_to_learn(folder):
    tok, messages = SafeTokenizer(folder, 100, "truncate", chat_template=LAST_THOUGHT), reasoned(40)
    uncut = SafeTokenizer(folder, chat_template=LAST_THOUGHT).encode_turns(messages)
    expected = [each.labels[:100] for each in uncut if max(each.labels[:100]) >= 0]
    assert 1 < len(expected) < 40
    assert [each.labels for each in tok.encode_turns(messages)] == expected
    assert Dataset.from_dict({"messages": [messages]}).map(tok, batched=True)[:]["labels"] == expected


@pytest.mark.parametrize("name", ["weight", "loss_scale"])
def test_a_weight_that_labels_cannot_express_is_refused_for_training(tok, name):
    messages = chat("a", "b", "c", "d")
    messages[1][name] = 0.5
    for encode in (tok.encode_chat, tok.encode_turns, lambda each: tok.encode_record({"messages": each})):
        with pytest.raises(PadwiseError, match=r"message 2 has the loss weight 0\.5"):
            encode(messages)
    prompts = (tok.encode_chat(each, add_generation_prompt=True) for each in (messages[:3], chat("a", "b", "c")))
    assert next(prompts) == next(prompts)


def test_an_answer_that_is_a_class_is_trained_as_its_name(tok, tmp_path):
    rows = Dataset.from_dict({"question": ["Wet?", "Dry?"], "answer": ["yes", "no"]}).class_encode_column("answer")
    for source in (rows, rows.with_format("numpy"), rows.to_iterable_dataset()):
        for batched in (True, False):
            mapped = source.map(tok, batched=batched).with_format(None)
            assert [tok.decode(row["labels"]) for row in mapped] == ["yes<|im_end|>", "no<|im_end|>"]
    rows.to_parquet(tmp_path / "a.parquet")
    for data in (rows, tmp_path / "a.parquet"):
        assert [row.record for row in read_rows(data)] == [
            Exchange("Wet?", "yes", None, "\n"),
            Exchange("Dry?", "no", None, "\n"),
        ]
