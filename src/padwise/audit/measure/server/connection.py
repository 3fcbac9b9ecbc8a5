"""JSON over HTTP with one host. It follows no redirect, and reads no proxy from the environment."""

import json
import os
import re
import ssl
from dataclasses import dataclass, field
from functools import cache
from typing import Any
from urllib.parse import urlsplit

from padwise.errors import PadwiseError, first_line
from padwise.wording import printable

KEY_VARIABLE = "PADWISE_API_KEY"
CONNECT_SECONDS = 10.0
ANSWER_SECONDS = 120.0
MAX_BYTES = 64 * 2**20  # Ollama sends a whole vocabulary, with its merges

_VISIBLE_ASCII = re.compile("[!-~]+")
_UNAVAILABLE = (408, 429, 502, 503, 504)
_MOST_QUOTED = 200  # characters
_certificates = cache(ssl.create_default_context)  # the system's, which hold a company's own


class Refusal(Exception):
    """The server will not answer this request, and may answer others."""


@dataclass(frozen=True)
class Connection:
    url: str  # of the server's root, under which /v1 is
    key: str = field(repr=False)

    @staticmethod
    def to(url: str) -> "Connection":
        """Check a URL, and read the key. An error never quotes `url`, which may hold a secret."""
        try:
            parts = urlsplit(url)
            is_sound = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        except ValueError:
            is_sound = False
        if not is_sound or not _VISIBLE_ASCII.fullmatch(url):
            raise PadwiseError("The server's URL is no HTTP address. Write it in full, as in http://127.0.0.1:8000.")
        if "@" in parts.netloc or parts.query or parts.fragment:
            raise PadwiseError(
                f"The server's URL has a login, a query or a fragment. Leave it out, and put a key in {KEY_VARIABLE}."
            )
        key = os.environ.get(KEY_VARIABLE, "").strip()
        if key and not (key.isascii() and key.isprintable()):
            raise PadwiseError(f"{KEY_VARIABLE} has a character that HTTP cannot send. Set it to the key alone.")
        root = re.sub(r"(/v1(/chat/completions|/completions|/models)?)?/*$", "", parts.path)
        return Connection(f"{parts.scheme}://{parts.netloc}{root}", key)

    def ask(self, route: str, body: dict[str, Any] | None = None) -> dict[str, Any]:
        """POST the body, or GET without one. Raises `Refusal`, or `PadwiseError`, if no request can fare better."""
        from anyio.from_thread import start_blocking_portal  # here, so that a check with no server starts sooner

        with start_blocking_portal() as portal:  # Only an asynchronous request can be ended at a deadline.
            status, data = portal.call(self._exchange, route, body)
        try:
            answer = json.loads(data)
        except (ValueError, RecursionError):
            answer = None
        if status == 200 and isinstance(answer, dict):
            return answer
        # A gateway may bar the routes that are not OpenAI's. If the key is wrong, OpenAI's own will say so.
        if route.startswith("/v1/") and status in (401, 403):
            remedy = f"Correct {KEY_VARIABLE}" if self.key else f"Put its key in {KEY_VARIABLE}"
            raise PadwiseError(f"{self.url} refuses access (status {status}). {remedy}.")
        if route.startswith("/v1/") and 300 <= status < 400:
            raise PadwiseError(
                f"{self.url} redirects (status {status}), and padwise contacts only the URL that it is given. "
                "Give the server's own."
            )
        said = ": ".join(filter(None, [f"status {status}", self.quoted(_complaint(answer))]))
        if status in _UNAVAILABLE:
            raise PadwiseError(f"{self.url} is not ready, or is busy ({said}). Try again when it answers.")
        raise Refusal("its answer is no JSON object" if status == 200 else said)

    def quoted(self, text: str) -> str:
        """Make the server's words fit to print, without the key, which some servers repeat."""
        text = text.replace(self.key, "[the key]") if self.key else text
        return printable(text[:_MOST_QUOTED]) + ("…" if text[_MOST_QUOTED:] else "")

    async def _exchange(self, route: str, body: dict[str, Any] | None) -> tuple[int, bytes]:
        import anyio
        import httpx

        headers = {"Content-Type": "application/json", "Accept-Encoding": "identity"}
        headers |= {"Authorization": f"Bearer {self.key}"} if self.key else {}
        timeout, data = httpx.Timeout(None, connect=CONNECT_SECONDS), bytearray()
        client = httpx.AsyncClient(headers=headers, timeout=timeout, verify=_certificates(), trust_env=False)
        method, content = ("POST", json.dumps(body, default=str)) if body else ("GET", None)
        try:
            with anyio.fail_after(ANSWER_SECONDS):
                async with client, client.stream(method, self.url + route, content=content) as response:
                    async for chunk in response.aiter_raw():
                        data += chunk
                        if len(data) > MAX_BYTES:
                            too_long = f"answered {route} with over {MAX_BYTES:,} bytes"
                            raise PadwiseError(f"{self.url} {too_long}. Give a model server's URL.")
            return response.status_code, bytes(data)
        except (httpx.ConnectError, httpx.ConnectTimeout, httpx.InvalidURL, UnicodeError) as error:
            problem = f"Cannot reach {self.url} ({first_line(error)}). Start the server, or correct the URL."
        except TimeoutError:
            problem = (
                f"{self.url} did not answer {route} in {ANSWER_SECONDS:g} seconds. Try again when it is less busy."
            )
        except httpx.HTTPError as error:
            problem = f"{self.url} gave no HTTP answer to {route} ({type(error).__name__}). "
            problem += "See its log, and whether it takes http or https."
        raise PadwiseError(problem)


def found_at(value: Any, *path: str | int) -> Any:
    """Return the part of an answer at this path, or None if the answer has another shape."""
    try:
        for step in path:
            value = value[step]
    except (LookupError, TypeError):
        return None
    return value


def as_ids(value: Any) -> list[int] | None:
    is_sound = isinstance(value, list) and all(type(each) is int and 0 <= each < 2**32 for each in value)
    return value if is_sound else None


def as_count(value: Any) -> int | None:
    """Return a positive count, or else None. Some servers write 0 for a count that they do not keep."""
    return value if type(value) is int and value > 0 else None


def _complaint(answer: Any) -> str:
    said = (found_at(answer, *path) for path in (("error", "message"), ("error",), ("message",), ("detail",)))
    return next((" ".join(each.split()).rstrip(".") for each in said if isinstance(each, str)), "")
