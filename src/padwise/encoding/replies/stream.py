"""`ReplyStream`: chunks of a reply in, and the parts of its message out."""

import hashlib
import json
from collections.abc import Callable, Collection, Sequence
from numbers import Integral
from typing import Any, Protocol

from padwise.encoding.detokenizer import TextStream
from padwise.encoding.replies.calls import Call, Ending
from padwise.encoding.replies.literals import unmarked
from padwise.encoding.replies.parser import Prose
from padwise.errors import PadwiseError
from padwise.messages.message import REASONING

_ID_LENGTH = 9  # letters and digits, which is the only kind that some templates take


class Parser(Protocol):
    reasoning: Prose
    content: Prose
    calls: list[Call]
    ends_in_call: bool

    def feed(self, text: str) -> None: ...

    def finish(self, ending: Ending) -> None: ...


class ReplyStream:
    """One reply, parsed as it comes. `SafeTokenizer.stream_reply` makes one.

    `feed` and `finish` each return a *delta*: the keys of the message that have grown, with what they have gained.
    Text is held back only while it could be a marker, or the template's white space. Calls come in the last delta,
    since only the end shows that they are whole.

    Args:
        start: Makes the parser and the detokenizer, once it is known whether the reply comes as ids.
        taken_ids: The ids of the chat's earlier calls.
    """

    def __init__(
        self, start: Callable[[bool], tuple[Parser, TextStream]], taken_ids: Collection[str] = frozenset()
    ) -> None:
        self._start, self._taken_ids = start, taken_ids
        self._started: tuple[Parser, TextStream] | None = None
        self._takes_ids = False
        self._given = {REASONING: 0, "content": 0}
        self._message: dict[str, Any] | None = None

    @property
    def message(self) -> dict[str, Any]:
        """The whole message, after `finish`."""
        if self._message is None:
            raise PadwiseError("The reply has not ended. Call finish() first.")
        return self._message

    @property
    def ends_in_call(self) -> bool:
        """Whether the last thing in the finished reply is a whole call."""
        return self._started is not None and self._started[0].ends_in_call

    def feed(self, chunk: Any) -> dict[str, Any]:
        """Add the next chunk, and return a delta.

        Args:
            chunk: A text, an id or a list of ids. All the chunks of a reply are texts, or none is.
        """
        given = chunk if isinstance(chunk, str) else as_ids(chunk, "A reply")
        parser, detokenizer = self._begin(takes_ids=not isinstance(given, str))
        parser.feed(unmarked(given) if isinstance(given, str) else "".join(map(detokenizer.push, given)))
        return self._delta(parser)

    def finish(self, *, has_stopped: bool = False) -> dict[str, Any]:
        """End the reply, and return the last delta.

        Args:
            has_stopped: The model ended the reply itself, though its stop token is not among the chunks.
        """
        parser, detokenizer = self._begin(takes_ids=self._takes_ids)
        parser.feed(detokenizer.push(None, is_last=True))
        parser.finish(Ending.STOPPED if has_stopped else Ending.CUT if self._takes_ids else Ending.UNKNOWN)
        message: dict[str, Any] = {"role": "assistant", "content": "".join(parser.content.parts)}
        if parser.reasoning.parts:
            message[REASONING] = "".join(parser.reasoning.parts)
        calls = {"tool_calls": _with_ids(parser.calls, self._taken_ids)} if parser.calls else {}
        self._message = message | calls
        return self._delta(parser) | calls

    def _begin(self, *, takes_ids: bool) -> tuple[Parser, TextStream]:
        if self._message is not None:
            raise PadwiseError("The reply has ended. Start another with stream_reply.")
        if self._started is None:
            self._started, self._takes_ids = self._start(takes_ids), takes_ids
        if takes_ids != self._takes_ids:
            raise PadwiseError("A reply comes as texts or as ids, and this one has both. Give one kind.")
        return self._started

    def _delta(self, parser: Parser) -> dict[str, Any]:
        delta = {}
        for key, prose in ((REASONING, parser.reasoning), ("content", parser.content)):
            if new := "".join(prose.parts[self._given[key] :]):
                delta[key], self._given[key] = new, len(prose.parts)
        return delta


def joined(delta: dict[str, Any], later: dict[str, Any]) -> dict[str, Any]:
    return delta | {key: delta[key] + new if key in delta else new for key, new in later.items()}


def as_ids(given: Any, name: str) -> list[int]:
    """Read an id, or a list, an array or a tensor of ids. `name` is for the error."""
    ids = given.tolist() if hasattr(given, "tolist") else given
    ids = [ids] if isinstance(ids, int) else ids
    is_list = isinstance(ids, Sequence) and not isinstance(ids, str | bytes)
    if not is_list or not all(isinstance(each, Integral) and 0 <= int(each) < 2**32 for each in ids):
        raise PadwiseError(f"{name} should be the ids of one sequence, not {given!r:.60}.")
    return list(map(int, ids))


def _with_ids(calls: Sequence[Call], taken: Collection[str]) -> list[dict[str, Any]]:
    """Write the calls in OpenAI's form. One without an id gets a new one that depends on nothing but the chat."""
    written: dict[str, dict[str, Any]] = {}
    for call in calls:
        function = {"name": call.name, "arguments": call.arguments}
        call_id = call.id
        while not call_id or call_id in written or (call_id in taken and call_id != call.id):
            seed = json.dumps([call_id, function, len(written), len(taken) if call_id else 0])
            call_id = hashlib.sha256(seed.encode()).hexdigest()[:_ID_LENGTH]
        written[call_id] = {"id": call_id, "type": "function", "function": function}
    return list(written.values())
