"""The `openai` client uses tools through a tiny model that is trained here to call them."""

import json

import openai
import pyarrow.parquet
import pytest
import torch
from serving import serving
from tiny import chat, write_rows
from tool_replies import call, functions, tool
from trl_templates import write_llama

from padwise import Collator, Generator, SafeTokenizer

pytestmark = pytest.mark.thorough

TOOLS = [tool("add", a="integer", b="string")]
ASK = chat("Add them.")
CALLS = [call("add", 1, a=2, b="3"), call("add", 2, a=4, b="é")]
CALLING = {"role": "assistant", "content": "Wait.", "reasoning_content": "Use it.", "tool_calls": CALLS}
ANSWER = {"role": "assistant", "content": "It is five.", "reasoning_content": "Got it."}


def results(calls):
    return [{"role": "tool", "tool_call_id": each["id"], "content": "5"} for each in calls]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("agent")
    model, tokenizer = write_llama(folder, "qwen3_8", hidden_size=64, num_hidden_layers=2, initializer_range=0.05)
    tok = SafeTokenizer(folder)
    batch = Collator(model)([tok.encode_chat([*ASK, CALLING, *results(CALLS), ANSWER], TOOLS)])
    optimizer = torch.optim.Adam(model.parameters(), 5e-3)
    for _ in range(400):
        if (loss := model(**batch).loss) < 0.005:
            break
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(folder)
    return folder, tokenizer


@pytest.fixture(scope="module")
def server(trained):
    with serving(trained[0]) as server:
        yield server


def ask(server, messages, *, stream=False, tools=TOOLS, **options):
    options = {"model": "m", "messages": messages, "tools": tools, "max_tokens": 300, "temperature": 0} | options
    if not stream:
        return server.client.chat.completions.create(**options).choices[0]
    state = openai.lib.streaming.chat.ChatCompletionStreamState()
    for chunk in server.client.chat.completions.create(**options, stream=True):
        state.handle_chunk(chunk)
    return state.current_completion_snapshot.choices[0]


def called(choice):
    calls = choice.message.tool_calls or ()
    return [{"name": each.function.name, "arguments": json.loads(each.function.arguments)} for each in calls]


@pytest.mark.parametrize("stream", [False, True])
def test_the_client_completes_a_tool_loop(server, stream):
    first = ask(server, ASK, stream=stream)
    assert (first.finish_reason, called(first)) == ("tool_calls", functions(CALLING))
    assert (first.message.content, first.message.reasoning_content, first.message.reasoning) == (
        "Wait.",
        "Use it.",
        "Use it.",
    )

    calls = [each.model_dump() for each in first.message.tool_calls]
    assert len({each["id"] for each in calls}) == 2
    last = ask(server, [*ASK, first.message, *results(calls)], stream=stream)
    assert (last.finish_reason, last.message.content, last.message.tool_calls) == ("stop", "It is five.", None)
    assert last.message.reasoning_content == "Got it."


def test_reasoning_streams_before_the_reply_ends(server):
    chunks = server.client.chat.completions.create(model="m", messages=ASK, tools=TOOLS, temperature=0, stream=True)
    pieces = [getattr(chunk.choices[0].delta, "reasoning_content", "") for chunk in chunks]
    assert len(list(filter(None, pieces))) > 2


@pytest.mark.parametrize("stream", [False, True])
def test_a_call_that_is_cut_off_or_not_wanted_stays_text(server, stream):
    cut = ask(server, ASK, stream=stream, max_tokens=40)
    assert (cut.finish_reason, called(cut)) == ("length", [])
    assert cut.message.content.startswith("Wait.\n\n<tool_call>\n<function=add>")
    unwanted = ask(server, ASK, stream=stream, tool_choice="none")
    assert (unwanted.finish_reason, called(unwanted)) == ("stop", [])
    assert unwanted.message.content.count("<function=add>") == 2


def test_one_call_at_a_time_and_a_stop_string(server):
    assert called(ask(server, ASK, parallel_tool_calls=False)) == functions(CALLING)[:1]
    assert called(ask(server, ASK, stop="</tool_call>")) == functions(CALLING)[:1]
    assert ask(server, ASK, stop="it.").message.reasoning_content == "Use "


def test_a_last_message_is_continued_as_transformers_does(server, trained):
    messages = [*ASK, CALLING, *results(CALLS), {**ANSWER, "content": "It is"}]
    expected = trained[1].apply_chat_template(messages, TOOLS, continue_final_message=True)["input_ids"]
    wire = json.loads(json.dumps(messages))
    for flags in ({}, {"continue_final_message": True, "add_generation_prompt": False}):
        body = {"messages": wire, "tools": TOOLS, "temperature": 0, "return_token_ids": True} | flags
        answer = server.http.post("/v1/chat/completions", json=body).json()
        assert answer["prompt_token_ids"] == expected
        assert answer["choices"][0]["message"] == {"role": "assistant", "content": " five.", "refusal": None}
    body = {"messages": wire, "tools": TOOLS, "continue_final_message": True}
    assert server.http.post("/tokenize", json=body).json()["tokens"] == expected


def test_the_effort_reaches_the_template(server, trained):
    expected = trained[1].apply_chat_template(ASK, add_generation_prompt=True, reasoning_effort="low")["input_ids"]
    body = {"messages": ASK, "reasoning_effort": "low", "max_tokens": 1, "return_token_ids": True}
    assert server.http.post("/v1/chat/completions", json=body).json()["prompt_token_ids"] == expected
    assert expected != trained[1].apply_chat_template(ASK, add_generation_prompt=True)["input_ids"]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"tool_choice": "required"}, "cannot force a call"),
        ({"tool_choice": {"type": "function", "function": {"name": "add"}}}, "cannot force a call"),
        ({"reasoning_effort": "enormous"}, "chat template raised"),
        ({"extra_body": {"continue_final_message": True}}, "only an assistant's text"),
    ],
)
def test_what_cannot_be_honoured_is_refused(server, options, cause):
    with pytest.raises(openai.BadRequestError, match=cause):
        ask(server, ASK, **options)


def test_the_generator_gives_a_chats_message(trained):
    generator, tok = Generator(trained[0]), SafeTokenizer(trained[0])
    row = {"messages": ASK, "tools": TOOLS}
    chatted, plain = generator.generate([row, "Add"], max_new_tokens=300, temperature=0)
    assert functions(chatted.message) == functions(CALLING)
    assert chatted.message == tok.parse_reply(chatted.token_ids, TOOLS, chatted.prompt_ids)
    assert plain.message is None
    deltas = [update.delta for update in generator.stream([row], max_new_tokens=300, temperature=0)]
    assert "".join(each.get("content", "") for each in deltas) == "Wait."


@pytest.mark.parametrize("suffix", [".jsonl", ".parquet"])
def test_generate_writes_the_message(trained, padwise, tmp_path, suffix):
    write_rows(tmp_path / "rows.jsonl", [{"messages": ASK, "tools": TOOLS}])
    output = tmp_path / f"out{suffix}"
    assert padwise("generate", trained[0], tmp_path / "rows.jsonl", "--temperature", 0, "-o", output)[0] == 0
    if suffix == ".jsonl":
        message = json.loads(output.read_text("utf-8"))["message"]
    else:
        message = json.loads(pyarrow.parquet.read_table(output)["message"][0].as_py())
    assert (message["content"], functions(message)) == ("Wait.", functions(CALLING))
