"""A server with the routes and shapes of vLLM's or SGLang's source, or with only OpenAI's, on the loopback address.

It encodes with transformers, as both do, and its model says one fixed thing.
"""

import json
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from threading import Thread

from transformers import PreTrainedTokenizerFast


class Refused(Exception):
    """With a status and a message."""


@contextmanager
def listening(respond):
    """`respond` takes the handler of a request and its JSON, and gives a status and an answer, or writes its own."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            data = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            if response := respond(self, json.loads(data or "{}")):
                status, answer, *headers = response
                self.send_response(status)
                for header in headers:
                    self.send_header(*header)
                self.end_headers()
                self.wfile.write(answer if isinstance(answer, bytes) else json.dumps(answer).encode())

        do_GET = do_POST

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        Thread(target=server.serve_forever, args=[0.005]).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


@dataclass
class StandIn:
    folder: Path
    kind: str = "vllm"  # or "sglang", or another name for a server with only OpenAI's routes. MLX's has None
    options: dict = field(default_factory=dict)  # of its command line
    says: str = "Paris.<|im_end|>\n<|im_start|>user\nAnd then?"  # over and over
    takes_tools: bool = True
    takes_bias: bool = True
    chat_route_frames: bool = False  # while /tokenize does not
    templates_texts: bool = False  # on /v1/completions, as Ollama does
    cards: tuple = ({"id": "m"},)
    requests: list = field(default_factory=list)

    def start(self):
        folder = self.options.get("--tokenizer-path" if self.kind == "sglang" else "--tokenizer", self.folder)
        self.tokenizer = PreTrainedTokenizerFast.from_pretrained(folder)
        if file := self.options.get("--chat-template"):
            self.tokenizer.chat_template = Path(file).read_text()
        self.stop_ids = {*json.loads((self.folder / "generation_config.json").read_text())["eos_token_id"]}
        return listening(self.respond)

    def respond(self, request, body):
        self.requests.append((request.path, dict(request.headers), body))
        routes = {"/v1/models": self.models, "/v1/chat/completions": self.generate, "/v1/completions": self.generate}
        routes["/v1/embeddings"] = lambda body: {"usage": {"prompt_tokens": len(self.tokenizer.encode(body["input"]))}}
        if self.kind in ("vllm", "sglang"):
            routes |= {"/tokenize": self.tokenize, "/detokenize": self.detokenize}
        if request.path not in routes:
            return 404, {"detail": "Not Found"}
        try:
            return 200, routes[request.path](body)
        except Refused as refused:
            status, message = refused.args
            error = {"message": message, "type": "BadRequestError", "code": status}
            return status, {"object": "error", **error} if self.kind == "sglang" else {"error": error}

    def models(self, _):
        owner = {"owned_by": self.kind} if self.kind else {}
        return {"object": "list", "data": [{"object": "model", **owner, **card} for card in self.cards]}

    def encode(self, body, is_framed=False):
        if "prompt" in body and self.templates_texts:
            body = {"messages": [{"role": "user", "content": body["prompt"]}]}
        if "prompt" in body:
            return self.tokenizer.encode(body["prompt"], add_special_tokens=body.get("add_special_tokens", True))
        for call in (call for message in body["messages"] for call in message.get("tool_calls", ())):
            call["function"]["arguments"] = json.loads(call["function"]["arguments"])
        try:
            text = self.tokenizer.apply_chat_template(
                body["messages"], body.get("tools"), add_generation_prompt=True, tokenize=False
            )
        except Exception as error:
            raise Refused(400, str(error)) from error
        return self.tokenizer.encode(text, add_special_tokens=is_framed)

    def tokenize(self, body):
        ids = self.encode(body)
        return {"count": len(ids), "max_model_len": 4096, "tokens": ids}

    def detokenize(self, body):
        if self.kind == "vllm":
            return {"prompt": self.tokenizer.decode(body["tokens"])}
        return {"text": self.tokenizer.decode(body["tokens"], body.get("skip_special_tokens", True))}

    def generate(self, body):
        if body.get("tools") and not self.takes_tools:
            raise Refused(400, '"auto" tool choice requires --enable-auto-tool-choice and --tool-call-parser to be set')
        prompt = self.encode(body, self.chat_route_frames)
        forced = list(map(int, body.get("logit_bias", ()))) if self.takes_bias else []
        ids = ((forced or self.tokenizer.encode(self.says, add_special_tokens=False)) * 99)[: body["max_tokens"]]
        ends = [index for index, token_id in enumerate(ids) if token_id in self.stop_ids]
        ids = ids[: ends[0] + 1] if ends else ids
        text = self.tokenizer.decode(ids[:-1] if ends else ids, skip_special_tokens=True)
        said = {"text": text} if "prompt" in body else {"message": {"role": "assistant", "content": text}}
        choice = {"index": 0, **said, "finish_reason": "stop" if ends else "length"}
        answer = {"choices": [choice], "usage": {"prompt_tokens": len(prompt), "completion_tokens": len(ids)}}
        if body.get("return_token_ids"):
            is_chat = "messages" in body
            choice["response_token_ids" if is_chat and self.kind == "sglang" else "token_ids"] = ids
            (answer if is_chat and self.kind == "vllm" else choice)["prompt_token_ids"] = prompt
        return answer
