"""All that one model needs to parse its replies, which is learned when the first of them comes."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

from tokenizers import Tokenizer

from padwise.checkpoint.chat.matching import any_of
from padwise.checkpoint.checkpoint import Checkpoint
from padwise.checkpoint.spec import TokenSpec
from padwise.encoding.control import ControlTokens
from padwise.encoding.detokenizer import TextStream
from padwise.encoding.replies.brought import BroughtParser, can_parse_by, read_by
from padwise.encoding.replies.calls import Ending
from padwise.encoding.replies.learning import Sample, learn_syntax
from padwise.encoding.replies.literals import TOKEN_MARK, unmarked
from padwise.encoding.replies.marked_text import EngineText, MarkingDecoder
from padwise.encoding.replies.parser import ReplyParser
from padwise.encoding.replies.patterns import USUAL_NAME, ReplyPatterns, Spelling
from padwise.encoding.replies.pieces import Pieces
from padwise.encoding.replies.response_template import response_template
from padwise.encoding.replies.schemas import parameters_by_tool
from padwise.encoding.replies.stream import Parser, ReplyStream, as_ids
from padwise.encoding.replies.syntax import ReplySyntax
from padwise.errors import TemplateError

_CONTEXT = 16  # tokens before the prompt's last header, which is more than a header has
_MOST_PATTERNS = 16
_UNREADABLE = (
    "the chat template writes tool calls in a form that padwise cannot read back. "
    "Give the tokenizer a response_template for transformers"
)


class ReplyReader:
    def __init__(self, checkpoint: Checkpoint, spec: TokenSpec, control: ControlTokens, backend: Tokenizer) -> None:
        assert checkpoint.template
        assert checkpoint.chat_format
        self.template, self.format, self._backend = checkpoint.template, checkpoint.chat_format, backend
        self._control = {token_id: text for text, token_id in control.ids.items()}
        self._specials = {text: token.id for text, token in checkpoint.added_tokens.items() if token.special}
        self._stops = tuple(sorted(control.among(spec.effective_stop_ids)))
        self.stop_ids = frozenset(spec.effective_stop_ids)
        self._fillers = tuple(each.token for each in (spec.pad, spec.eos) if each and each.id in self._control)
        self._brought: Mapping[str, Any] | None = getattr(checkpoint.tokenizer, "response_template", None)
        self._patterns: dict[tuple[object, ...], ReplyPatterns] = {}

    def __getstate__(self) -> dict[str, Any]:
        # So that a data set's fingerprint does not depend on past use.
        learned = {name for name in vars(self) if isinstance(vars(ReplyReader).get(name), cached_property)}
        return {name: value for name, value in vars(self).items() if name not in learned} | {"_patterns": {}}

    @cached_property
    def pieces(self) -> Pieces:
        return Pieces(self._control.values())

    @cached_property
    def _decoder(self) -> MarkingDecoder:
        return MarkingDecoder(self._backend, self._control, self._specials)

    @property
    def syntax(self) -> ReplySyntax:
        return self._learned[0]

    def stream(
        self,
        tools: Sequence[Any] | None,
        prompt: Any,
        *,
        taken_ids: Collection[str] = frozenset(),
        stops: Sequence[str] = (),
        stop_ids: Collection[int] = (),
        keeps_all_tokens: bool = True,
    ) -> ReplyStream:
        """Start a reply.

        Without `keeps_all_tokens` it is read as an engine's text is: it ends before the first of the `stops`, and
        leaves out the `stop_ids` and the special tokens that are no part of its syntax.
        """
        self.require_readable(tools)
        given = prompt if prompt is None or isinstance(prompt, str) else self._end_of(as_ids(prompt, "A prompt"))
        return ReplyStream(partial(self._start, tools, given, stops, stop_ids, keeps_all_tokens), taken_ids)

    def require_readable(self, tools: Sequence[Any] | None) -> None:
        """Raise if calls to these tools could not be read, or if the model's response_template is broken."""
        if not self._own_response_template and tools and self.syntax.has_unreadable_calls:
            raise TemplateError(_UNREADABLE)

    def written_response_template(self) -> dict[str, Any] | None:
        written = response_template(self._patterns_for(False, ()))
        return written if written and can_parse_by(written) and self._reads_alike(written, self._learned[1]) else None

    @cached_property
    def _learned(self) -> tuple[ReplySyntax, list[Sample]]:
        """The syntax, with samples of it. A syntax of calls counts only if it reads the samples' calls back."""
        syntax, samples = learn_syntax(self.template, self.format, self.pieces, self._stops)
        patterns = ReplyPatterns(syntax, Spelling(self.pieces), self._fillers)
        for sample in samples if syntax.calls else ():
            read = [{"name": call.name, "arguments": call.arguments} for call in _parsed(patterns, sample).calls]
            # Some templates write only a turn's first call, and some garble a hard one, which is then no call.
            if read != list(sample.calls[: max(len(read), not sample.is_hard)]):
                return replace(syntax, calls=None, has_unreadable_calls=True), samples
        self._patterns[(False,)] = patterns
        return syntax, samples

    @cached_property
    def _own_response_template(self) -> Mapping[str, Any] | None:
        """The model's response_template, unless it says no more than the chat template does.

        The learned syntax is preferred where the two agree, since it also knows a marker within a string from an end.
        """
        if not self._brought or not can_parse_by(self._brought):
            return None
        syntax = self.syntax
        known = "\0".join([syntax.all_text, syntax.header, *syntax.ends, *syntax.turn_markers])
        named = self.pieces.control.findall(repr(self._brought.get("fields")).replace("\\", ""))
        has_own_calls = "tool_calls" in self._brought["fields"] and not syntax.calls
        says_more = has_own_calls or any(marker not in known for marker in named)
        plain = [each for each in self._learned[1] if not each.is_hard]
        return self._brought if says_more or not self._reads_alike(self._brought, plain) else None

    def _reads_alike(self, template: Mapping[str, Any], samples: Sequence[Sample]) -> bool:
        """Tell whether a response template makes of the samples what the learned syntax does."""
        for sample in samples:
            ours = _parsed(self._patterns_for(False, ()), sample)
            prose = ["".join(each.parts).strip() for each in (ours.reasoning, ours.content)]
            theirs = read_by(template, sample.prompt, sample.reply, sample.tools, self.syntax.ends, has_stopped=True)
            if not theirs or [*theirs[:2], *(c[:2] for c in theirs.calls)] != [*prose, *(c[:2] for c in ours.calls)]:
                return False
        return True

    def _start(
        self,
        tools: Sequence[Any] | None,
        prompt: str | list[int] | None,
        stops: Sequence[str],
        stop_ids: Collection[int],
        keeps_all_tokens: bool,
        takes_ids: bool,
    ) -> tuple[Parser, TextStream]:
        text = (
            self._decoder.decode(prompt)
            if isinstance(prompt, list)
            else prompt and self._decoder.marked(unmarked(prompt))
        )
        parameters = None if tools is None else parameters_by_tool(tools)
        odd_names = tuple(name for name in parameters or () if not re.fullmatch(USUAL_NAME, name))
        patterns, hidden = self._patterns_for(takes_ids, odd_names), None if keeps_all_tokens else self._hidden
        parser: Parser = ReplyParser(patterns, parameters, text if takes_ids else text and unmarked(text), hidden)
        if self._own_response_template:
            usual = self.syntax.header + self.syntax.prompt_ending
            parser = BroughtParser(
                self._own_response_template, parser, tools, usual if text is None else unmarked(text), self.syntax.ends
            )
        continued = prompt if isinstance(prompt, list) and self._has_begun(text or "") else ()
        if keeps_all_tokens:
            return parser, TextStream(self._decoder.decode, (), continued)
        skipped = self._skipped.union(each for each in stop_ids if each not in self._control)
        return parser, EngineText(self._decoder, skipped, stops, continued)

    def _has_begun(self, prompt: str) -> bool:
        """Tell whether a prompt ends within the reply's text, so that the reply may open with a space."""
        ending = self.pieces.from_last_marker(unmarked(prompt)).strip()
        return not self.pieces.marker.fullmatch(ending) and not ending.endswith(self.syntax.header.strip() or "\0")

    def _patterns_for(self, takes_ids: bool, odd_names: tuple[str, ...]) -> ReplyPatterns:
        syntax, key = self.syntax, (takes_ids, *odd_names)
        if (patterns := self._patterns.get(key)) is None:
            if len(self._patterns) == _MOST_PATTERNS:
                self._patterns.clear()
            patterns = ReplyPatterns(syntax, Spelling(self.pieces, takes_ids, odd_names), self._fillers)
            self._patterns[key] = patterns
        return patterns

    @cached_property
    def _hidden(self) -> re.Pattern[str]:
        """The special tokens that are no part of a reply's syntax, as they stand in a text from ids."""
        within = "\0".join([self.syntax.all_text, repr(self._own_response_template).replace("\\", "")])
        return any_of(TOKEN_MARK + text for text in self._specials if text not in within)

    @cached_property
    def _skipped(self) -> frozenset[int]:
        """Those of them that the parser need not see. It must see any that a model may add to a call's header."""
        markers = {*self.syntax.turn_markers, *self.syntax.ends, *self._fillers}
        hidden = (text for text in self._specials if self._hidden.fullmatch(TOKEN_MARK + text))
        is_needed = self._own_response_template is None and self.syntax.calls is not None
        return frozenset(self._specials[text] for text in hidden if text in markers or not is_needed)

    def _end_of(self, prompt: list[int]) -> list[int]:
        """Keep as much of a prompt as may belong to the reply."""
        starts = self._turn_ids
        last = next((index for index in reversed(range(len(prompt))) if prompt[index] in starts), 0)
        return prompt[max(last - _CONTEXT, 0) :]

    @cached_property
    def _turn_ids(self) -> frozenset[int]:
        markers = {*self.syntax.turn_markers, *self.pieces.control.findall(self.syntax.header)}
        return frozenset(token_id for token_id, text in self._control.items() if text in markers)


def _parsed(patterns: ReplyPatterns, sample: Sample) -> Parser:
    parser = ReplyParser(patterns, parameters_by_tool(sample.tools), sample.prompt)
    parser.feed(sample.reply)
    parser.finish(Ending.UNKNOWN)
    return parser
