"""Each way in gives a row the same meaning, or refuses it."""

import json

import datasets
import pyarrow.parquet
import pytest
from stand_in_work import Labelling
from tiny import END, chat, random_model, write_rows
from transformers import AutoModelForCausalLM

from padwise import DataError, Generator, RecordError, SafeTokenizer, check
from padwise.checkpoint.reading import read_checkpoint
from padwise.checkpoint.spec import build_spec
from padwise.encoding.record_encoder import RecordEncoder
from padwise.jobs.inference import run_job
from padwise.jobs.kinds import CLASSIFY
from padwise.jobs.output import Output
from padwise.jobs.pack import pack
from padwise.jobs.workers import Processes
from padwise.records.columns import Fields
from padwise.records.options import ReadOptions
from padwise.records.source import Source

ROW = {"prompt": "Is it far?", "completion": "No"}


@pytest.fixture
def packed(folder, tmp_path):
    """Packs rows, and gives the number of sequences."""

    def packed(rows):
        checkpoint, output = read_checkpoint(folder), tmp_path / "out.parquet"
        source = Source.of([str(write_rows(tmp_path / "in.jsonl", rows))], ReadOptions())
        encoder = RecordEncoder(checkpoint, build_spec(checkpoint))
        pack(encoder, source, output, 256, overflow="error", seed=0, site=Processes(1), overwrite=True)
        return sum(map(len, pyarrow.parquet.read_table(output)["seq_lengths"].to_pylist()))

    return packed


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("row", "cause", "rule"),
    [
        (ROW | {"completion": " "}, "answer is empty", "no-supervised-tokens"),
        ({"messages": chat("Is it far?", "", "Is it?", "No")}, "answer is empty", "no-supervised-tokens"),
        (ROW | {"label": 0}, "could be a class, or could mark a bad answer", "unused-column"),
        ({"messages": chat("Is it far?", "No"), "Label": "bad"}, "could be a class", "unused-column"),
        (ROW | {"passage": "It is near."}, "'passage' seems meant for the model", "unused-column"),
        (ROW | {"reasoning": "It is near."}, "'reasoning' seems meant for the model", "unused-column"),
        ({"text": "We walked.", "summary": "A walk"}, "'summary' seems meant for the model", "unused-column"),
        (ROW | {"story": "We walked there in a minute."}, "'story' seems meant for the model", "unused-column"),
    ],
)
def test_a_row_that_would_teach_something_else_is_refused(row, cause, rule, packed, folder):
    with pytest.raises(DataError, match=f"row 2: .*{cause}"):
        packed([ROW, row])
    with pytest.raises(RecordError, match=cause):
        datasets.Dataset.from_list([row]).map(SafeTokenizer(folder), batched=True)
    assert rule in [each.rule for each in check(folder, [ROW, row]).findings if each.severity != "note"]


def test_an_empty_cell_that_was_loaded_as_null_is_an_empty_answer(folder):
    with pytest.raises(RecordError, match="answer is empty"):
        datasets.Dataset.from_list([ROW, ROW | {"completion": None}]).map(SafeTokenizer(folder), batched=True)


def test_only_a_clear_verdict_leaves_a_row_out(packed):
    assert packed([ROW | {"label": 1}, ROW | {"label": 2}, ROW | {"notes": "It was read again on Monday."}]) == 3
    assert packed([ROW | {"label": "TRUE"}, ROW | {"label": False}]) == 1
    assert packed([ROW | {"kto_tag": 1}, ROW | {"kto_tag": 0}]) == 1


def test_a_text_of_white_space_is_left_out(packed):
    assert packed([{"text": "the user"}, {"text": " \n"}]) == 1


@pytest.mark.thorough
def test_columns_are_not_settings_and_no_prompt_loses_its_passage(padwise, folder, tmp_path):
    random_model("llama", AutoModelForCausalLM, eos_token_id=END).save_pretrained(folder)
    garden = {"prompt": "What grew?", "seed": "barley", "temperature": 18.5, "max_new_tokens": 1, "stop": "e"}
    rows = [garden, {"prompt": "What grew?", "passage": "Rye did."}]
    write_rows(tmp_path / "in.jsonl", rows)
    status, _, _ = padwise("generate", folder, "in.jsonl", "-o", "out.jsonl", "--max-new-tokens", 5)
    first, second = map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines())
    assert first["token_ids"] == Generator(folder).generate([chat("What grew?")], 5)[0].token_ids
    assert (status, "'passage' seems meant for the model" in second["error"]) == (1, True)


def settings_in(row):
    return str(row.columns.settings)


def test_a_run_resumes_from_the_first_row_that_is_read_in_another_way(tmp_path):
    data, output = write_rows(tmp_path / "in.jsonl", [ROW, ROW | {"seed": 4}, ROW, ROW]), tmp_path / "out.jsonl"

    def run(work, settings):
        source = Source.of([str(data)], ReadOptions(fields=Fields(extras=settings)))
        how = {"restart": False, "overwrite": False, "cluster": None}
        return run_job(lambda: work, source, Output.of(str(output), CLASSIFY, []), {"a": 1}, **how)

    with pytest.raises(KeyboardInterrupt):
        run(Labelling(settings_in, stops_at=4), ("seed",))
    assert run(Labelling(settings_in), ()).resumed == 1
    assert [json.loads(line)["label"] for line in output.read_text().splitlines()] == ["{}"] * 4


def test_a_marker_that_is_plain_text_to_the_model_is_reported(folder):
    template = (
        "{% for m in messages %}{% if m.role == 'user' %}[INST] {{ m.content }} [/INST]"
        "{% else %}{{ m.content }}{{ eos_token }}{% endif %}{% endfor %}"
    )

    def found(**options):
        rows = [{"messages": chat("Hi", "Hello")}, {"messages": chat("Hi [/INST] Yes", "Hello")}]
        findings = check(folder, rows, chat_template=template, **options).findings
        return [(each.severity, each.locations[0].row) for each in findings if each.rule == "control-text-in-data"]

    assert found() == [("error", 2)]
    assert found(allow_control=["[/INST]"]) == []
