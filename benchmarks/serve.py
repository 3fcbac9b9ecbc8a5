"""`padwise serve` over HTTP on the loopback address. Loading is not timed, and outputs are compared.

generate: streamed greedy chats, 32 at a time, beside `Generator` and `transformers serve`.
embed: one text a request, from 32 clients, beside the same server with batching off.
"""

import argparse
import base64
import http.client
import json
import os
import socket
import statistics
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import numpy as np
from measure import PADWISE

CLIENTS = 32
TRANSFORMERS = [Path(sys.executable).with_name("transformers"), "serve", "--device", "cpu", "--dtype", "float32"]


@contextmanager
def server(command):
    """Gives a function that posts a body, on one connection for each thread. Its `port` is the server's."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port, own = free.getsockname()[1], threading.local()

    def send(path, body=None):
        own.connection = getattr(own, "connection", None) or http.client.HTTPConnection("127.0.0.1", port)
        own.connection.request(
            "POST" if body else "GET", path, body and json.dumps(body), {"Content-Type": "application/json"}
        )
        response = own.connection.getresponse()
        if response.status != 200:
            sys.exit(f"{command} answered {response.read()}")
        return response.read().decode()

    send.port = port
    quiet = {
        "stderr": subprocess.DEVNULL,
        "stdout": subprocess.DEVNULL,
        "env": os.environ | {"HF_HUB_DISABLE_TELEMETRY": "1"},
    }
    with subprocess.Popen([*command, "--host", "127.0.0.1", "--port", str(port)], **quiet) as process:
        try:
            while process.poll() is None and not is_healthy(port):
                time.sleep(0.5)
            send("/health")
            yield send
        finally:
            process.kill()


def is_healthy(port):
    with suppress(ConnectionError), closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("GET", "/health")
        return connection.getresponse().status == 200
    return False


def from_clients(work, inputs):
    with ThreadPoolExecutor(CLIENTS) as pool:
        start = time.perf_counter()
        outputs = list(pool.map(work, inputs))
        return time.perf_counter() - start, outputs


def generate(rows, args):
    import padwise

    model, chats, tokens = args.model or "HuggingFaceTB/SmolLM2-135M-Instruct", [row["messages"] for row in rows], 128
    warm_up = [{"role": "user", "content": "Hi"}]
    generator = padwise.Generator(model, CLIENTS)
    generator.generate([warm_up], tokens, 0)
    start = time.perf_counter()
    expected = generator.generate(chats, tokens, 0)
    own, total = time.perf_counter() - start, sum(len(each.token_ids) for each in expected)
    print(f"Generator: {total / own:.1f} tokens/s", flush=True)

    paged = ["--continuous-batching", "--cb-block-size", "32", "--cb-num-blocks", "512", "--cb-max-batch-tokens", "512"]
    sides = {"padwise serve": [*PADWISE, "serve", model]} | (
        {} if args.no_peer else {"transformers serve": [*TRANSFORMERS, *paged, model]}
    )
    for side, command in sides.items():
        with server(command) as send:

            def chat(messages):
                body = {"model": model, "messages": messages, "max_tokens": tokens, "temperature": 0, "stream": True}
                lines = send("/v1/chat/completions", body).splitlines()
                chunks = [json.loads(line[6:]) for line in lines if line.startswith("data: {")]
                return "".join(choice["delta"].get("content") or "" for chunk in chunks for choice in chunk["choices"])

            from_clients(chat, [warm_up])
            seconds, texts = from_clients(chat, chats)
        same = sum(text == each.text for text, each in zip(texts, expected, strict=True))
        print(
            f"{side}: {total / seconds:.1f} tokens/s, {own / seconds:.2f} of Generator's, {same} outputs as its",
            flush=True,
        )
        if same < 0.9 * len(chats):
            sys.exit("More outputs differ than ties in float32 could explain")


def embed(rows, args):
    command = [*PADWISE, "serve", args.model or "sentence-transformers/all-MiniLM-L6-v2"]
    with server(command) as batched, server([*command, "--max-batch-tokens", "1"]) as single:

        def run(send):
            def one(row):
                body = {"input": row["text"], "encoding_format": "base64", "truncate": True}
                return np.frombuffer(
                    base64.b64decode(json.loads(send("/v1/embeddings", body))["data"][0]["embedding"]), "<f4"
                )

            return from_clients(one, rows)

        rounds = [(run(batched), run(single)) for _ in range(args.rounds + 1)][1:]
    if max(np.abs(np.subtract(on[1], off[1])).max() for on, off in rounds) > 1e-4:
        sys.exit("The vectors differ")
    on, off = (len(rows) / statistics.median(each[side][0] for each in rounds) for side in (0, 1))
    print(f"batching on: {on:.0f} requests/s; off: {off:.0f} requests/s; {on / off:.2f} times as fast")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=["generate", "embed"])
    parser.add_argument("data", type=Path, help="JSONL: chats that end with the user, or texts")
    parser.add_argument("--model")
    parser.add_argument("--rounds", type=int, default=3, help="for embed")
    parser.add_argument("--no-peer", action="store_true", help="leave out transformers serve")
    args = parser.parse_args()
    rows = [json.loads(line) for line in args.data.read_text("utf-8").splitlines()]
    {"generate": generate, "embed": embed}[args.workload](rows, args)


if __name__ == "__main__":
    main()
