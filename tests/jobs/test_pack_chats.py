"""Packing chats that a template shortens: nothing is lost unasked, and a long chat takes linear work."""

import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny import CHATML, chat, edit, slow, unpacked, write_rows
from trl_templates import text_of, write_model

from padwise import SafeTokenizer
from padwise.checkpoint.chat.template import ChatTemplate
from padwise.checkpoint.reading import read_checkpoint
from padwise.checkpoint.spec import build_spec
from padwise.encoding.record_encoder import RecordEncoder
from padwise.jobs.pack import pack
from padwise.jobs.workers import Processes
from padwise.records.options import ReadOptions
from padwise.records.source import Source

CALL = [{"type": "function", "function": {"name": "f", "arguments": {"x": 1}}}]


def long_chat(rounds):
    """Each round is a count of tool calls, and the words of reasoning in each of its turns."""
    messages = []
    for number, (calls, words) in enumerate(rounds):
        said = {"role": "assistant", **({"reasoning_content": "hm " * words + "so"} if words else {})}
        steps = [said | {"tool_calls": CALL}, {"role": "tool", "content": "1"}] * calls
        messages += [*chat(f"ask {number}"), *steps, said | {"content": f"reply {number}"}]
    return messages


def packed(folder, messages, max_length, overflow):
    checkpoint, output = read_checkpoint(folder), folder / "packed.parquet"
    rows = write_rows(folder / "rows.jsonl", [{"messages": messages}, {"messages": chat("a", "b")}])
    encoder, source = RecordEncoder(checkpoint, build_spec(checkpoint)), Source.of([str(rows)], ReadOptions())
    summary = pack(encoder, source, output, max_length, overflow=overflow, seed=0, site=Processes(1), overwrite=True)
    return unpacked(pyarrow.parquet.read_table(output), "input_ids", "labels"), summary.tally


@pytest.fixture(scope="module")
def model(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    edit(folder / "config.json", model_type="llama", architectures=["LlamaForCausalLM"], vocab_size=400)
    write_model(folder, text_of(request.param), None)
    return folder


@pytest.mark.thorough
@pytest.mark.parametrize("model", ["qwen3", "gptoss", "qwen3_5_think", "glm4_7"], indirect=True)
@settings(max_examples=3)
@given(
    rounds=st.lists(st.tuples(st.integers(0, 2), st.sampled_from([2, 0, 3, 90])), min_size=36, max_size=36),
    limit=st.integers(450, 900),
)
def test_the_file_holds_each_example_that_fits(model, rounds, limit):
    tok, messages = SafeTokenizer(model), long_chat(rounds)
    examples = [*tok.encode_turns(messages), tok.encode_chat(chat("a", "b"))]
    fitting = [(each.input_ids, each.labels) for each in examples if len(each.labels) <= limit]
    cut = [(each.input_ids[:limit], each.labels[:limit]) for each in examples if max(each.labels[:limit]) >= 0]
    assert packed(model, messages, limit, "drop")[0] == sorted(fitting)
    assert packed(model, messages, limit, "truncate")[0] == sorted(cut)


@pytest.mark.parametrize("model", ["qwen3"], indirect=True)
@pytest.mark.parametrize(
    "rounds", [[(0, 2)] * 200, slow([(0, 2), (0, 0)] * 100), slow([(200, 2), (0, 2)])], ids=["each", "some", "agent"]
)
def test_a_long_chat_is_rendered_only_a_few_times(model, rounds, monkeypatch):
    rendered, render = [], ChatTemplate.render

    def counting(template, messages, *args, **kwargs):
        rendered.append(len(messages))
        return render(template, messages, *args, **kwargs)

    monkeypatch.setattr(ChatTemplate, "render", counting)
    _, tally = packed(model, messages := long_chat(rounds), 200, "drop")
    assert len(messages) <= sum(rendered) < 15 * len(messages)
    assert tally.skipped_turns > 150


@pytest.mark.thorough
def test_what_a_template_drops_stops_the_run_unless_allowed(padwise, folder, tmp_path):
    edit(folder / "tokenizer_config.json", chat_template=CHATML.replace("messages", "messages if m.role != 'system'"))
    rows = [{"messages": chat("a", "b")}, {"messages": [{"role": "system", "content": "Be brief."}, *chat("a", "b")]}]
    command = ("pack", folder, write_rows(tmp_path / "a.jsonl", rows), "--max-length", 64, "-o", "out")
    status, _, messages = padwise(*command)
    assert (status, (tmp_path / "out").exists()) == (2, False)
    assert "row 2: the chat template leaves out system messages" in messages
    status, out, messages = padwise(*command, "--allow-dropped")
    assert (status, "leaves out system messages in 1 row" in messages) == (0, True)
    assert "padwise.unpad(model)" in out
    assert "data_collator=padwise.Collator(model)" in out
