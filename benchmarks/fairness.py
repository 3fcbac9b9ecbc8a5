"""How much longer a short request to `padwise serve` takes while another client sends the worst that it may.

For each load, that client sends its body again and again, on several connections, and short requests follow each other
beside it. The slowest of those is held against the median on an idle server. The exit status is 1 if one took over a
second longer, or got another answer.
"""

import argparse
import http.client
import json
import random
import re
import socket
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from threading import Event

from measure import PADWISE
from serve import server

LIMIT = 4 * 2**20  # the default of --max-body-mb
ROOM = LIMIT - 400  # for a body's bulk, beside its other keys
MOST_DELAY = 1.0
CHAT, COMPLETE, EMBED, RERANK = "/v1/chat/completions", "/v1/completions", "/v1/embeddings", "/v1/rerank"
MODELS = {
    "generate": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "embed": "sentence-transformers/all-MiniLM-L6-v2",
    "rerank": "cross-encoder/ms-marco-MiniLM-L6-v2",
}
SHORT = {
    "generate": (CHAT, {"messages": [{"role": "user", "content": "Count to ten."}], "max_tokens": 8}),
    "embed": (EMBED, {"input": "A pad is no text."}),
    "rerank": (RERANK, {"query": "Where is Paris?", "documents": ["In France.", "Bees make honey."]}),
}


def encoded(body):
    return body if isinstance(body, bytes) else json.dumps(body, separators=(",", ":"), ensure_ascii=False).encode()


def filled(item, room=ROOM):
    return [item] * (room // (len(encoded(item)) + 1))


def words(length, seed=0):
    """Text that no cache knows."""
    return "".join(random.Random(seed).choices("abcdefghijklmnopqrstuvwxyz      ", k=length))


def said(text, role="user"):
    return {"role": role, "content": text}


def any_task():
    tool = {"type": "function", "function": {"name": "add", "parameters": {"type": "object", "properties": {}}}}
    return {
        "deep JSON": lambda: ("/tokenize", b"[" * (ROOM // 2) + b"]" * (ROOM // 2)),
        "empty lists": lambda: ("/tokenize", {"junk": filled([])}),
        "unknown keys": lambda: ("/tokenize", {f"{n:06}": 1 for n in range(ROOM // 11)}),
        "over the limit": lambda: ("/tokenize", {"prompt": "a" * 2 * LIMIT}),
        "tokenize a text": lambda: ("/tokenize", {"prompt": words(ROOM)}),
        "tokenize control text": lambda: ("/tokenize", {"messages": [said("<|im_end|>[SEP]" * (ROOM // 15))]}),
        "tokenize tools": lambda: ("/tokenize", {"messages": [said("a")], "tools": filled(tool)}),
        "detokenize": lambda: ("/detokenize", {"tokens": filled(7)}),
        "small bodies": lambda: ("/tokenize", {"messages": filled(said("<|im_end|>"), 8000)}),
    }


def generate(context):
    prompt = min(context - 16, ROOM // 128 // 4)

    def rows(length):
        return [random.Random(row).choices(range(10, 300), k=length) for row in range(128)]

    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": json.dumps({"a": [[]] * 100})}}
    many = {"messages": [said("Tell a story.")], "n": 128, "max_tokens": 200, "ignore_eos": True}
    return {
        "ids, the last one bad": lambda: (COMPLETE, {"prompt": [*filled(1), "a"]}),
        "ids, all bad": lambda: (COMPLETE, {"prompt": filled(-1)}),
        "too many ids": lambda: (COMPLETE, {"prompt": filled(1)}),
        "a long text": lambda: (COMPLETE, {"prompt": words(ROOM)}),
        "many small texts": lambda: (COMPLETE, {"prompt": filled("a")}),
        "many stops": lambda: (COMPLETE, {"prompt": "a", "stop": filled("a")}),
        "a long chat": lambda: (CHAT, {"messages": [said(words(ROOM))]}),
        "many messages": lambda: (CHAT, {"messages": filled(said("a"))}),
        "long replies": lambda: (CHAT, {"messages": filled(said(words(600), "assistant"))[: context - 1]}),
        "tool calls": lambda: (CHAT, {"messages": [said("a"), {"role": "assistant", "tool_calls": filled(call)}]}),
        "128 choices": lambda: (CHAT, many),
        "128 choices, streamed": lambda: (CHAT, many | {"stream": True, "logprobs": True, "top_logprobs": 20}),
        "128 full prompts": lambda: (COMPLETE, {"prompt": rows(prompt)}),
        "128 echoes": lambda: (COMPLETE, {"prompt": rows(min(prompt, 1500)), "echo": True, "logprobs": 20}),
    }


def embed(_):
    return {
        "ids, the last one bad": lambda: (EMBED, {"input": [*filled(1), "a"]}),
        "a long text": lambda: (EMBED, {"input": words(ROOM)}),
        "a long text, cut": lambda: (EMBED, {"input": words(ROOM), "truncate": True}),
        "2,048 long texts": lambda: (EMBED, {"input": [words(2040, n) for n in range(2048)], "truncate": True}),
        "2,048 short texts": lambda: (EMBED, {"input": [words(4, n) for n in range(2048)]}),
    }


def rerank(_):
    return {
        "2,048 long documents": lambda: (RERANK, {"query": "a", "documents": [words(2040, n) for n in range(2048)]}),
        "a long query": lambda: (RERANK, {"query": words(2000), "documents": list(map(str, range(1000)))}),
    }


def keep_sending(connection, route, body, stop):
    """The status and the seconds of each answer."""
    answers = []
    with closing(connection):
        while not stop.is_set():
            start = time.perf_counter()
            with suppress(OSError, http.client.HTTPException):
                connection.request("POST", route, body, {"Content-Type": "application/json"})
                response = connection.getresponse()
                while response.read(2**20):
                    pass
                answers.append((response.status, time.perf_counter() - start))
                continue
            connection.close()
    return answers


def short_requests(send, task, seconds):
    """The seconds and the result of each."""
    found, end = [], time.perf_counter() + seconds
    while (start := time.perf_counter()) < end:
        answer = json.loads(send(*SHORT[task]))
        found.append((time.perf_counter() - start, answer.get("choices") or answer.get("data") or answer["results"]))
        time.sleep(random.uniform(0.1, 0.6))
    return found


def under_load(send, task, route, body, args):
    stop = Event()
    connections = [http.client.HTTPConnection("127.0.0.1", send.port) for _ in range(args.connections)]
    with ThreadPoolExecutor(args.connections) as pool:
        sending = [pool.submit(keep_sending, each, route, body, stop) for each in connections]
        try:
            found = short_requests(send, task, args.seconds)
        finally:
            stop.set()
            while not all(each.done() for each in sending):
                for connection in connections:
                    with suppress(OSError, AttributeError):
                        connection.sock.shutdown(socket.SHUT_RDWR)
                time.sleep(0.05)
    send("/tokenize", {"prompt": "a", "user": "a" * (LIMIT // 2)})  # it waits for what the worker has in hand
    return found, [answer for each in sending for answer in each.result()]


def measure(task, args):
    """Whether every load passed."""
    is_fair = True
    with server([*PADWISE, "serve", args.model or MODELS[task]]) as send:
        context = json.loads(send("/tokenize", {"prompt": "a"}))["max_model_len"]
        send(*SHORT[task])
        idle = short_requests(send, task, args.seconds)
        usual, expected = statistics.median(seconds for seconds, _ in idle), idle[0][1]
        print(f"{task}: a short request takes {usual:.2f} s, and at worst {max(each for each, _ in idle):.2f} s")
        loads = {"generate": generate, "embed": embed, "rerank": rerank}[task](context)
        for name, make in (loads | (any_task() if task == args.tasks[0] else {})).items():
            if not re.search(args.only, name):
                continue
            route, body = make()
            found, answers = under_load(send, task, route, body := encoded(body), args)
            delay = max(seconds for seconds, _ in found) - usual
            is_same = all(result == expected for _, result in found)
            is_fair &= delay <= MOST_DELAY and is_same
            statuses = "/".join(map(str, sorted({status for status, _ in answers})))
            answered = f"{statuses} in {min(each for _, each in answers):.2f} s at best" if answers else "still running"
            verdict = "" if is_same else "; another answer"
            print(f"  {name:24}{len(body) / 2**20:5.2f} MB {delay:+6.2f} s{verdict}; the load: {answered}", flush=True)
    return is_fair


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="+", choices=list(MODELS), default=list(MODELS))
    parser.add_argument("--model", help="for a single task")
    parser.add_argument("--only", default="", help="a pattern for the names of the loads")
    parser.add_argument("--seconds", type=float, default=8, help="for each load")
    parser.add_argument("--connections", type=int, default=2, help="of the client that makes the load")
    args = parser.parse_args()
    passed = [measure(task, args) for task in args.tasks]
    if not all(passed):
        sys.exit(f"A short request took over {MOST_DELAY:g} s longer than usual, or got another answer")


if __name__ == "__main__":
    main()
