"""Which tokens are control tokens, and where a text spells one."""

import re
from collections.abc import Collection

from padwise.checkpoint.chat.matching import any_of, is_marker
from padwise.checkpoint.checkpoint import Checkpoint
from padwise.checkpoint.settings import image_id
from padwise.checkpoint.spec import TokenSpec
from padwise.encoding.annotated_text import AnnotatedText, Span
from padwise.errors import PadwiseError
from padwise.options import AllowControl


class ControlTokens:
    """The tokens that only the template may write, less those that the user allows.

    Special tokens are barred from all content. Markers that are not flagged special, such as `<think>` and
    `<|file_sep|>`, are barred from all but the text of the assistant, who writes them itself, and of the system prompt,
    which names them. A marker that is no added token, as early Mistral's `[INST]` is not, cannot be barred.
    """

    def __init__(self, checkpoint: Checkpoint, spec: TokenSpec, allow: AllowControl = None) -> None:
        vocabulary = checkpoint.require_backend().model
        # A pad such as "!" is a letter of the alphabet too, and text has no other way to spell it.
        added = {t: token for t, token in checkpoint.added_tokens.items() if t[1:] or vocabulary.token_to_id(t) is None}
        special = {text for text, token in added.items() if token.special or token.id in spec.effective_stop_ids}
        placeholder = (checkpoint.chat_format and checkpoint.chat_format.image_placeholder) or ""
        of_images = image_id(checkpoint)
        special |= {text for text, token in added.items() if token.id == of_images}
        special.update(any_of(added).findall(placeholder) if placeholder else ())
        of_template = {marker.token for marker in spec.markers}
        markers = {text for text in added if text in of_template or is_marker(text)}
        self.ids = {text: added[text].id for text in sorted(special | markers)}
        self.pattern = any_of(self.ids)

        as_text = of_template - checkpoint.added_tokens.keys()
        allowed = _allowed(allow, self.ids.keys() | as_text, checkpoint.added_tokens.keys() | as_text)
        # A processor looks for the placeholder's text, even where that is no token.
        unlisted = {placeholder} if placeholder and not self.pattern.search(placeholder) else set()
        self.barred_everywhere = any_of((special | unlisted) - allowed)
        self.barred_from_users = any_of((self.ids.keys() | unlisted) - allowed)
        of_replies = checkpoint.chat_format.reply_markers if checkpoint.chat_format else set()
        self._unprotected = sorted(as_text - of_replies - allowed)

    def unprotected_in(self, annotated: AnnotatedText) -> dict[str, str]:
        """Find the template's markers that a chat's content spells, and that the model cannot tell from real ones.

        Each comes with a text of the chat that holds it.
        """
        markers = self._unprotected if annotated.is_chat else ()
        return {marker: text for marker in markers for text in annotated.content if marker in text}

    def among(self, ids: Collection[int]) -> set[str]:
        """Return the control tokens that have one of these ids."""
        return {text for text, token_id in self.ids.items() if token_id in ids}

    def annotate(self, text: str, trained: tuple[Span, ...] | None = None) -> AnnotatedText:
        """Annotate plain text, with no template around it. A `trained` span is an answer, and may write markers."""
        spelled = tuple(match.span() for match in self.barred_from_users.finditer(text))
        annotated = AnnotatedText(text, spelled, trained=trained, content=(text,))
        return self.trusting(annotated, trained[0]) if trained and spelled else annotated

    def trusting(self, annotated: AnnotatedText, span: Span) -> AnnotatedText:
        """Let one span of a plain text write the markers that are not special, as a system prompt or a reply may."""
        spelled = (
            (start, end)
            for start, end in annotated.spelled
            if not span[0] <= start < end <= span[1] or self.barred_everywhere.search(annotated.text, start, end)
        )
        return annotated._replace(spelled=tuple(spelled))

    def written_in(self, annotated: AnnotatedText) -> list[re.Match[str]]:
        """Return the control tokens that a text is meant to have: the template's, and those that the user allows."""
        written: list[re.Match[str]] = []
        at = 0
        for start, end in (*annotated.spelled, (len(annotated.text), 0)):
            written += self.pattern.finditer(annotated.text, at, start)
            at = end
        return written

    def ids_written_in(self, annotated: AnnotatedText) -> list[int]:
        if annotated.spelled:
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
