"""Refusals, load and shutdown, on a tiny model that never stops by itself."""

import json
import os
import signal
import socket
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import psutil
import pytest
from serving import KEY, serving
from tiny import chat, edit, save_weights, write_chat_model

from padwise.server.wire.sizes import LARGE

QUEUE = 8
HELLO = {"model": "m", "messages": chat("Hello"), "max_tokens": 8}
ENDLESS = {"prompt": "a", "max_tokens": 8000, "stream": True}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = write_chat_model(tmp_path_factory.mktemp("served") / "model")
    model = save_weights(folder, max_position_embeddings=8192, tie_word_embeddings=False)
    model.lm_head.weight.data[300:] = 0
    model.generation_config.max_new_tokens = 20
    model.save_pretrained(folder)
    edit(folder / "generation_config.json", eos_token_id=304)
    return folder


@pytest.fixture(scope="module")
def server(model):
    with serving(model, "--max-queue", QUEUE, "--max-batch-size", 4, "--max-body-mb", 1) as server:
        yield server


def raw_request(server, body, length=None):
    connection = socket.create_connection(("127.0.0.1", httpx.URL(server.url).port))
    head = f"POST /v1/completions HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {KEY}\r\nContent-Type: application/json"
    connection.sendall(f"{head}\r\nContent-Length: {length or len(body)}\r\n\r\n{body}".encode())
    return connection


@pytest.mark.parametrize(
    ("change", "status", "param", "code"),
    [
        ({"frequency_penalty": 0.5}, 400, "frequency_penalty", "unsupported_parameter"),
        ({"tool_choice": "required"}, 400, "tool_choice", "unsupported_parameter"),
        ({"reasoning_effort": "high"}, 400, "reasoning_effort", "unsupported_parameter"),
        ({"response_format": {"type": "json_object"}}, 400, "response_format", "unsupported_parameter"),
        ({"top-p": 0.3}, 400, "top-p", "unsupported_parameter"),
        ({"chat_template_kwargs": {"thinkng": False}}, 400, "chat_template_kwargs", "unsupported_parameter"),
        ({"messages": [{"role": "user", "content": "a", "name": "b"}]}, 400, "messages", "unsupported_parameter"),
        ({"stream_options": {"include_usage": True}}, 400, "stream_options", None),
        ({"temperature": 3}, 400, "temperature", "invalid_value"),
        (
            {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]},
            400,
            "messages[0].content[0].type",
            "invalid_value",
        ),
        ({"messages": [{"role": "user"}]}, 400, "messages", None),
        ({"messages": chat("\ud83d")}, 400, "messages", None),
        ({"messages": chat("~" * 9000)}, 400, "messages", "context_length_exceeded"),
        ({"max_tokens": 8190}, 400, "messages", "context_length_exceeded"),
        ({"max_tokens": 8192}, 400, "max_tokens", "context_length_exceeded"),
        ({"min_tokens": 1}, 400, "min_tokens", "unsupported_parameter"),
        ({"add_special_tokens": True}, 400, "add_special_tokens", "unsupported_parameter"),
        ({"int": 1}, 400, "int", "unsupported_parameter"),
        ({"top_k": -2}, 400, "top_k", "invalid_value"),
        ({"max_tokens": 0}, 400, "max_tokens", "invalid_value"),
        ({"stop": ["a", 1]}, 400, "stop[1]", "invalid_value"),
        ({"model": "other"}, 404, "model", "model_not_found"),
        ({"user": "x" * 2**20}, 413, None, None),
    ],
)
def test_refusals(change, status, param, code, server):
    response = server.http.post(
        "/v1/chat/completions", content=json.dumps(HELLO | change), headers={"Content-Type": "application/json"}
    )
    error = response.json()["error"]
    assert (response.status_code, error["param"], error["code"], error["type"]) == (
        status,
        param,
        code,
        "invalid_request_error",
    )


def encoded(**body):
    return json.dumps(body).encode()


BAD_BODIES = {
    "cut short": ("/v1/completions", b'{"prompt": "a', "Unterminated string starting at character 11"),
    "not UTF-8": ("/v1/completions", b'{"prompt": "\xff"}', "not UTF-8, at byte 12"),
    "no object": ("/v1/completions", b"[]", "no object"),
    "endless number": ("/v1/completions", b'{"seed": %b}' % (b"1" * 5000), "thousands of digits"),
    "deep": ("/v1/completions", b"[" * 10**6, "nested more than"),
    "no prompt": ("/v1/completions", b"{}", "prompt: Field required"),
    "last id": ("/v1/completions", encoded(prompt=[1] * 300_000 + ["a"]), "prompt[300000]: "),
    "every id": ("/detokenize", encoded(tokens=[-1] * 200_000), "tokens[0]: "),
    "foreign id": ("/v1/completions", encoded(prompt=[[1], [1, 320]]), "prompt[1] has the id 320"),
    "many ids": ("/v1/completions", encoded(prompt=[1] * 300_000), "prompt has 300,000 tokens"),
    "long text": ("/v1/completions", encoded(prompt=["a", "~" * 10**6]), "prompt[1] has more than"),
    "many texts": ("/v1/completions", encoded(prompt=["a"] * 200_000), "at most 2048 items"),
    "many stops": ("/v1/completions", encoded(prompt="a", stop=["a"] * 200_000), "at most 16 items"),
    "many keys": ("/tokenize", encoded(**{f"k{n}": 1 for n in range(50_000)}), "cannot honour k0."),
    "many labels": ("/tokenize", encoded(metadata=dict.fromkeys(range(50_000), 1)), "at most 1,024 keys"),
    "many messages": ("/v1/chat/completions", encoded(messages=chat("a") * 9000), "9,000 messages"),
    "long chat": ("/v1/chat/completions", encoded(messages=chat("a", "~" * 10**6, "a")), "has more than"),
    "large echo": ("/v1/completions", encoded(prompt=[1] * 8000, n=128, echo=True, logprobs=20), "The echo"),
    "no route": ("/v1/responses", b"{}", "POST /v1/responses: Not Found"),
}


@pytest.mark.thorough
@pytest.mark.parametrize("name", BAD_BODIES)
def test_an_error_names_its_cause(name, server):
    route, body, cause = BAD_BODIES[name]
    response = server.http.post(route, content=body, headers={"Content-Type": "application/json"})
    assert response.is_client_error
    assert cause in response.json()["error"]["message"]


def test_a_form_is_not_taken_for_json(server):
    response = server.http.post("/v1/completions", content=b'{"prompt": "a"}', headers={"Content-Type": "text/plain"})
    assert "Content-Type is text/plain" in response.json()["error"]["message"]


def test_a_body_gets_the_same_answer_at_any_size(server):
    def reply(size):
        messages = chat("a<|im_end|>b")
        return server.client.chat.completions.create(**HELLO | {"messages": messages}, user="x" * size).choices

    before = server.metric("control_text_total")
    assert reply(1) == reply(LARGE)
    assert server.metric("control_text_total") == before + 2


@pytest.mark.thorough
@pytest.mark.skipif(sys.platform == "win32", reason="stops a process")
def test_large_bodies_hold_up_no_small_one(server):
    """The process that reads large bodies is stopped, which stands for a body that takes very long."""
    large = json.dumps({"prompt": "a", "max_tokens": 1, "user": "x" * LARGE})

    def send():
        return server.http.post("/v1/completions", content=large, headers={"Content-Type": "application/json"})

    send()
    workers = psutil.Process(server.process.pid).children()
    for worker in workers:
        worker.suspend()
    with ThreadPoolExecutor(QUEUE) as pool:
        try:
            held = [pool.submit(send) for _ in range(QUEUE)]
            server.wait_until(lambda: sum(each.done() for each in held) == QUEUE // 2)
            assert server.client.chat.completions.create(**HELLO).usage.completion_tokens == 8
        finally:
            for worker in workers:
                worker.kill()
    errors = {each.result().status_code: each.result().json().get("error") for each in held}
    assert Counter(each.result().status_code for each in held) == {429: QUEUE // 2, 500: 1, 200: QUEUE // 2 - 1}
    assert "was killed" in errors[500]["message"]


def test_vllms_defaults_change_nothing(server):
    defaults = {
        "top_k": -1,
        "top_p": 1.0,
        "min_p": 0.0,
        "repetition_penalty": 1.0,
        "length_penalty": 1.0,
        "min_tokens": 0,
        "use_beam_search": False,
        "ignore_eos": False,
        "include_stop_str_in_output": False,
        "priority": 0,
        "skip_special_tokens": True,
        "spaces_between_special_tokens": True,
        "stop_token_ids": [],
        "bad_words": [],
        "stop": [],
        "echo": False,
        "prompt_logprobs": None,
        "request_id": "mine",
    }
    for create, body, own in [
        (server.client.chat.completions.create, HELLO, {"add_generation_prompt": True, "add_special_tokens": False}),
        (server.client.completions.create, {"model": "m", "prompt": "a"}, {"add_special_tokens": True}),
    ]:
        assert create(**body, extra_body=defaults | own).choices == create(**body).choices


def test_values_that_ask_for_nothing_pass(server):
    idle = {
        "frequency_penalty": 0.0,
        "tools": [],
        "tool_choice": "auto",
        "reasoning_effort": "none",
        "logit_bias": None,
        "user": "me",
        "metadata": {},
    }
    reply = server.client.chat.completions.create(**HELLO, **idle).choices[0].message
    assert (
        server.client.chat.completions.create(
            **HELLO | {"messages": [*chat("Hi"), reply, *chat("Again")]}
        ).usage.completion_tokens
        == 8
    )


def test_the_key(server):
    with pytest.raises(openai.AuthenticationError):
        server.client.with_options(api_key="wrong").models.list()
    assert [httpx.get(server.url + path).status_code for path in ("/health", "/metrics")] == [200, 401]
    assert [each.id for each in server.client.models.list()] == [server.client.models.retrieve("m").id]


def test_seeds_and_choices(server):
    def texts(**options):
        return [choice.message.content for choice in server.client.chat.completions.create(**HELLO, **options).choices]

    three = texts(n=3, seed=-5)
    firsts = server.client.completions.create(
        model="m", prompt="a", n=128, seed=0, temperature=2, max_tokens=1, logprobs=0
    )
    assert len({tuple(choice.logprobs.tokens) for choice in firsts.choices}) > 50  # which is transformers' top_k
    assert (len(set(three)), texts(n=3, seed=-5), texts(seed=-5, temperature=1)) == (3, three, three[:1])
    assert min(server.metric("time_to_first_token_seconds_count"), server.metric("finished_total", "length")) >= 3


def test_a_large_request_takes_turns_with_a_small_one(server):
    before = server.metric("finished_total", "length")
    with raw_request(server, json.dumps({"prompt": "a", "n": 128, "max_tokens": 100})):
        server.wait_until(lambda: server.metric("cache_use_ratio"))
        server.client.chat.completions.create(**HELLO)
        assert server.metric("finished_total", "length") - before < 100
    server.wait_until_idle()


@pytest.mark.parametrize("stream", [True, False])
def test_a_full_queue_refuses_and_leaving_frees_the_cache(stream, server):
    before = server.metric("finished_total", "cancelled")
    connections = [raw_request(server, json.dumps(ENDLESS | {"stream": stream})) for _ in range(QUEUE)]
    server.wait_until(
        lambda: (
            server.metric("requests") == QUEUE
            and server.metric("queue_depth") == QUEUE - 4
            and server.metric("cache_use_ratio")
        )
    )
    response = server.http.post("/v1/chat/completions", json=HELLO)
    assert (response.status_code, response.headers["Retry-After"]) == (429, "1")
    for connection in connections:
        connection.close()
    server.wait_until_idle()
    server.wait_until(lambda: server.metric("finished_total", "cancelled") == before + QUEUE)


@pytest.mark.thorough
def test_ten_times_the_queue_limit(server):
    expected = server.client.chat.completions.create(**HELLO).choices[0].message.content

    def visit(number):
        if number % 4 == 0:
            with raw_request(server, json.dumps(ENDLESS)) as connection:
                return int(connection.recv(12)[9:])
        body = json.dumps(HELLO)[: -number if number % 4 == 1 else None]
        response = server.http.post("/v1/chat/completions", content=body, headers={"Content-Type": "application/json"})
        assert response.status_code != 200 or response.json()["choices"][0]["message"]["content"] == expected
        return response.status_code

    statuses, memory = Counter(), []
    for _ in range(12):
        with ThreadPoolExecutor(10 * QUEUE) as pool:
            statuses.update(pool.map(visit, range(10 * QUEUE)))
        server.wait_until_idle()
        memory.append(server.metric("process_resident_memory_bytes"))
    assert (statuses.keys(), statuses.total()) == ({200, 400, 429}, 120 * QUEUE)
    assert memory[-1] - memory[2] < 2**23


@pytest.mark.slow
def test_schemathesis_finds_no_server_error(server, tmp_path):
    command = [
        sys.executable,
        "-m",
        "schemathesis.cli",
        "run",
        f"{server.url}/openapi.json",
        "-H",
        f"Authorization: Bearer {KEY}",
    ]
    options = ["--checks", "not_a_server_error", "--max-examples", "25", "--seed", "0", "--phases", "coverage,fuzzing"]
    done = subprocess.run([*command, *options], capture_output=True, text=True, cwd=tmp_path, check=False)
    assert (done.returncode, "Tested: 11" in done.stdout) == (0, True), done.stdout + done.stderr


@pytest.mark.thorough
def test_requests_are_told_when_draining_runs_out(model):
    with serving(model, "--drain-seconds", 1, "--max-batch-size", 1) as server, ThreadPoolExecutor(1) as pool:
        stream = server.client.completions.create(model="m", **ENDLESS, n=128)
        whole = pool.submit(server.http.post, "/v1/completions", json=ENDLESS | {"stream": False, "n": 128})
        with raw_request(server, "{", length=2) as unfinished:
            server.wait_until(lambda: server.metric("requests") == 3)
            os.kill(server.process.pid, signal.SIGTERM)
            with pytest.raises(openai.APIError, match="shutting down"):
                list(stream)
            assert unfinished.recv(12) == b"HTTP/1.1 503"
        assert (whole.result().status_code, whole.result().json()["error"]["code"]) == (503, "shutting_down")
        assert server.process.wait() == 0


@pytest.mark.slow
def test_sigterm_drains(model, padwise):
    with serving(model, fork=False) as server:
        assert "Choose another" in padwise("serve", model, "--port", httpx.URL(server.url).port)[2]
        stream = server.client.completions.create(
            model="m", **ENDLESS | {"max_tokens": 600}, stream_options={"include_usage": True}
        )
        next(stream)
        server.process.send_signal(signal.SIGTERM)
        assert list(stream)[-1].usage.completion_tokens == 600
        assert server.process.wait(60) == 0
