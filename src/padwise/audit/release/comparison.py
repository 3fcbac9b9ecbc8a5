"""What a fine-tune or a conversion changed in its base's tokens."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from padwise.audit.release.release import Release
from padwise.audit.scan.evidence import excerpt
from padwise.checkpoint.chat.format import ChatFormat
from padwise.checkpoint.chat.matching import shared_length
from padwise.checkpoint.checkpoint import Checkpoint
from padwise.checkpoint.pooling import pooling_steps
from padwise.checkpoint.spec import build_spec
from padwise.encoding.frame import Frame
from padwise.encoding.sample_texts import SAMPLES
from padwise.wording import listed

_MOST_TOKENS = 20


@dataclass(frozen=True)
class Difference:
    what: str
    base: Any
    model: Any

    @property
    def in_short(self) -> list[str]:
        """Both values; of long texts, the part where they begin to differ."""
        texts = [
            "none" if value is None else "{token} ({id})".format(**value) if isinstance(value, dict) else str(value)
            for value in (self.base, self.model)
        ]
        return [excerpt(text, shared_length(*texts) if len(text) > 60 else 0) for text in texts]


@dataclass(frozen=True)
class Comparison:
    base: str
    changes: tuple[Difference, ...]
    texts: int = 0  # on which ids were compared


def compare(release: Release) -> Comparison:
    model, base = release.model, release.base
    before, after = _facts(base), _facts(model)
    pairs = [Difference(what, before[what], after[what]) for what in before if what in after]
    pairs += _ids(base, model) if base.backend and model.backend else ()
    texts = release.texts.texts if base.backend and model.backend and not release.moved_tokens else 0
    return Comparison(base.name, tuple(each for each in pairs if each.base != each.model), texts)


def _facts(checkpoint: Checkpoint) -> dict[str, Any]:
    """Without those that its files do not give, which are no change."""
    spec, chat = build_spec(checkpoint), checkpoint.chat
    facts: dict[str, Any] = {role: t and {"token": t.token, "id": t.id} for role, t in spec.roles.items()}
    facts |= {"stop_ids": sorted(spec.stop_ids)} if spec.stop_ids_known else {}
    facts |= {"embedding_rows": spec.embedding_rows} if spec.embedding_rows else {}
    facts |= {} if checkpoint.gguf else {"padding_side": spec.padding_side}
    facts |= {"pooling": listed(pooling_steps(checkpoint)) or None}
    if pooling_steps(checkpoint) and not checkpoint.gguf:
        modules = checkpoint.sentence_modules
        facts |= {f"prompt for {name}": text or None for name, text in modules.prompts.items()}
        facts["default_prompt_name"] = modules.default_prompt
        facts["include_prompt"] = modules.pooling and modules.pooling.config.get("include_prompt", True)
        facts["max_seq_length"] = modules.max_length or spec.context_length
    facts |= {"template": checkpoint.template and checkpoint.template.text}
    facts |= {"rendered_chat": re.sub(r"probe\dtext", "TEXT", chat.sample)} if isinstance(chat, ChatFormat) else {}
    if checkpoint.backend is not None:
        frame, name = Frame.of(checkpoint.backend.post_processor), checkpoint.backend.id_to_token
        facts["frame"] = " ".join(map(str, [*map(name, frame.prefix), "TEXT", *map(name, frame.suffix)]))
    return facts


def _ids(base: Checkpoint, model: Checkpoint) -> Iterator[Difference]:
    before, after = base.require_backend().get_vocab(), model.require_backend().get_vocab()
    yield Difference("tokens", len(before), len(after))
    special = base.added_tokens.keys() | model.added_tokens.keys()
    moved = [text for text in special | (before.keys() & after.keys()) if before.get(text) != after.get(text)]
    moved.sort(key=lambda text: (text not in special, after.get(text, before.get(text))))
    yield from (Difference(f"id of {text}", before.get(text), after.get(text)) for text in moved[:_MOST_TOKENS])
    yield Difference("more tokens with another id", 0, len(moved[_MOST_TOKENS:]))
    for sample in SAMPLES:
        ids = [
            each.require_tokenizer().encode(sample, add_special_tokens=False, verbose=False) for each in (base, model)
        ]
        if ids[0] != ids[1]:
            yield Difference(f"ids of {sample!r}", *ids)
            return
