"""Which tokens are control tokens, and where a text spells one."""

import re
from collections.abc import Collection

from padwise.checkpoint.chat.matching import any_of
from padwise.checkpoint.checkpoint import Checkpoint
from padwise.checkpoint.spec import TokenSpec
from padwise.encoding.annotated_text import AnnotatedText, Span
from padwise.errors import PadwiseError

AllowControl = Collection[str] | str | bool | None


class ControlTokens:
    """The tokens that only the template may write, less those that the user allows.

    Special tokens are barred from all content. Markers that are not flagged special, such as `<think>`, are barred
    only from what users and tools say: an assistant writes them itself, and a system prompt names them.
    """

    def __init__(self, checkpoint: Checkpoint, spec: TokenSpec, allow: AllowControl = None) -> None:
        vocabulary = checkpoint.require_backend().model
        # A pad such as "!" is a letter of the alphabet too, and text has no other way to spell it.
        added = {t: token for t, token in checkpoint.added_tokens.items() if t[1:] or vocabulary.token_to_id(t) is None}
        special = {text for text, token in added.items() if token.special or token.id in spec.effective_stop_ids}
        markers = {marker.token for marker in spec.markers} & added.keys()
        self.ids = {text: added[text].id for text in special | markers}
        self.pattern = any_of(self.ids)

        allowed = _allowed(allow, self.ids.keys(), checkpoint.added_tokens.keys())
        self.barred_everywhere = Spellings(special - allowed)
        self.barred_from_users = Spellings(self.ids.keys() - allowed)

    def among(self, ids: Collection[int]) -> set[str]:
        """The control tokens that have one of these ids."""
        return {text for text, token_id in self.ids.items() if token_id in ids}

    def annotate(self, text: str, trained: tuple[Span, ...] | None = None) -> AnnotatedText:
        """Plain text, with no template around it."""
        spelled = tuple(match.span() for match in self.barred_everywhere.pattern.finditer(text))
        return AnnotatedText(text, spelled, trained=trained, content=(text,))

    def written_in(self, annotated: AnnotatedText) -> list[re.Match[str]]:
        """The control tokens that a text is meant to have: the template's, and those that the user allows."""
        written: list[re.Match[str]] = []
        at = 0
        for start, end in (*sorted(annotated.spelled + annotated.fragments), (len(annotated.text), 0)):
            written += self.pattern.finditer(annotated.text, at, start)
            at = end
        return written

    def ids_written_in(self, annotated: AnnotatedText) -> list[int]:
        if annotated.spelled or annotated.fragments:
            return [self.ids[match[0]] for match in self.written_in(annotated)]
        return list(map(self.ids.__getitem__, self.pattern.findall(annotated.text)))


def _allowed(allow: AllowControl, control: Collection[str], added: Collection[str]) -> set[str]:
    named = set([allow] if isinstance(allow, str) else () if allow is None or isinstance(allow, bool) else allow)
    if allow is True or "all" in named:
        return set(control)
    if unknown := sorted(named - set(added)):
        examples = ", ".join(sorted(control, key=lambda text: (len(text), text))[:8])
        raise PadwiseError(
            f"Cannot allow {unknown[0]!r}: it is no control token here. Give 'all', or one of {examples}"
        )
    return named


class Spellings:
    """Finds tokens in a text, and parts of them at its edges."""

    def __init__(self, tokens: Collection[str]) -> None:
        self.pattern = any_of(tokens)
        self._reach = max(map(len, tokens), default=0)
        self._starts = {token[:n] for token in tokens for n in range(1, len(token))}
        self._ends = {token[n:] for token in tokens for n in range(1, len(token) - 1) if not token[n:].isidentifier()}
        self._middles = {token[1:-1] for token in tokens if token[1:-1] and not token[1:-1].isidentifier()}
        self._opener = any_of({token[0] for token in tokens})
        self._closer = any_of({token[-1] for token in tokens})

    def fragments(self, text: str) -> list[Span]:
        """Where `text` starts with a token's end or ends with its start. Templates trim, so spaces are no gap."""
        core = text.strip()
        start = text.find(core[:1])
        end = start + len(core)
        if core in self._middles:
            return [(start, end)]
        spans = []
        for closer in self._closer.finditer(text, start, start + self._reach):
            if text[start : closer.end()] in self._ends:
                spans.append((start, closer.end()))
                break
        for opener in self._opener.finditer(text, max(end - self._reach, spans[0][1] if spans else start), end):
            if text[opener.start() : end] in self._starts:
                spans.append((opener.start(), end))
                break
        return spans
