"""What a fine-tune or a conversion changed in its base's tokens, template and weights."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from padwise.audit.measure.evidence import excerpt
from padwise.audit.measure.release.loss import Scores
from padwise.audit.measure.release.release import Release
from padwise.audit.measure.release.tensors import INDEX
from padwise.audit.measure.release.weights import DAMAGED, TensorChange, WeightChanges
from padwise.checkpoint.chat.format import ChatFormat
from padwise.checkpoint.chat.matching import shared_length
from padwise.checkpoint.checkpoint import Checkpoint
from padwise.checkpoint.pooling import pooling_steps
from padwise.checkpoint.spec import TokenSpec
from padwise.encoding.frame import Frame
from padwise.encoding.sample_texts import SAMPLES
from padwise.wording import count, listed

_MOST_TOKENS = 20
_MOST_NAMED = 16  # tensors in one state. More are gathered over their layers
_MOST_GROUPS = 40


@dataclass(frozen=True)
class ReleaseChange:
    what: str
    base: Any
    model: Any

    @property
    def in_short(self) -> list[str]:
        """The two values as text. Long texts are cut to the part where they begin to differ."""
        texts = [_as_text(self.base), _as_text(self.model)]
        at = shared_length(*texts) if max(map(len, texts)) > 60 else 0
        return [excerpt(text, at) for text in texts]


@dataclass(frozen=True)
class Comparison:
    base: str
    changes: tuple[ReleaseChange, ...]
    texts: int = 0  # on which ids were compared
    chats: int = 0  # that the base's template renders
    weights: WeightChanges | None = None
    weights_not_compared: str | None = None  # the reason
    scores: Scores | None = None

    @property
    def is_unchanged(self) -> bool:
        """Whether a report may say that there are no changes. That takes a look at the weights."""
        return not self.changes and self.weights is not None

    @property
    def extent(self) -> list[str]:
        """The sentences that say what was compared, and what was not."""
        lines = [f"Ids were compared on {count(self.texts, 'text')}."] if self.texts else []
        lines += [f"Templates were compared on {count(self.chats, 'chat')}."] if self.chats else []
        if self.weights is None:
            lines.append(f"Weights were not compared: {self.weights_not_compared}.")
        else:
            rounded = len(self.weights.having("rounded"))
            others = len(self.weights.having("changed", "reshaped", *DAMAGED))
            verdict = f"{others:,} with other values" + (f", and {rounded:,} only rounded" if rounded else "")
            lines.append(f"Weights were compared in {count(self.weights.compared, 'tensor')}: {verdict}.")
        return lines + ([self.scores.in_short] if self.scores else [])


def compare(release: Release, spec: TokenSpec, scores: Scores | str) -> Comparison:
    model, base, weights = release.model, release.base, release.weights
    before, after = _facts(base, release.base_spec), _facts(model, spec)
    pairs = [ReleaseChange(what, before[what], after[what]) for what in before if what in after]
    pairs += [ReleaseChange(each.key, each.base, each.model) for each in release.settings]
    pairs += _tool_chat(release)
    pairs += _ids(release) if base.backend and model.backend else ()
    changes = [each for each in pairs if each.base != each.model]
    changes += [] if isinstance(weights, str) else _tensors(weights.tensors)
    return Comparison(
        base.name,
        tuple(changes),
        texts=release.texts.texts if base.backend and model.backend and not release.moved_tokens else 0,
        chats=sum(chat.before is not None for chat in release.chats),
        weights=None if isinstance(weights, str) else weights,
        weights_not_compared=weights if isinstance(weights, str) else None,
        scores=None if isinstance(scores, str) else scores,
    )


def _as_text(value: Any) -> str:
    if isinstance(value, dict) and value.keys() == {"token", "id"}:
        return "{token} ({id})".format(**value)
    return "none" if value is None else str(value)


def _tool_chat(release: Release) -> list[ReleaseChange]:
    """List the first chat with tools that differs, since `_facts` renders only a plain chat."""
    differing = [each for each in release.chats if each.differs and each.chat.has_tools and release.model.template]
    return [ReleaseChange("rendered_tool_chat", each.before, each.after) for each in differing[:1]]


def _tensors(tensors: Sequence[TensorChange]) -> list[ReleaseChange]:
    """Give each tensor a line, the damaged ones first. Where many share a state, give each kind of tensor one."""
    states = Counter(tensor.state for tensor in tensors)
    groups: dict[tuple[str, ...], list[TensorChange]] = {}
    for tensor in sorted(tensors, key=lambda each: (each.state not in DAMAGED, states[each.state])):
        name = tensor.name if states[tensor.state] <= _MOST_NAMED else INDEX.sub("*", tensor.name)
        forms = [form or "none" for form in (tensor.base, tensor.model)]
        if tensor.state == "rounded":
            name, forms = "weights", [form.partition(" [")[0] for form in forms]
        groups.setdefault((name, *forms, tensor.state), []).append(tensor)
    lines = []
    for (name, before, after, state), group in groups.items():
        distance = max(each.distance or 0 for each in group)
        how = f"{state} by {'up to ' if group[1:] else ''}{100 * distance:.3g}%"
        how = how if distance and state in ("changed", "rounded") else state
        what = f"{name} ({len(group):,} tensors)" if group[1:] else group[0].name
        lines.append(ReleaseChange(what, before, how if after in (before, "none") else f"{after}, {how}"))
    rest = sum(map(len, list(groups.values())[_MOST_GROUPS:]))
    return lines[:_MOST_GROUPS] + ([ReleaseChange("more tensors that differ", 0, rest)] if rest else [])


def _facts(checkpoint: Checkpoint, spec: TokenSpec) -> dict[str, Any]:
    """Collect the facts to compare. Those that the files do not give are left out, and so are no change."""
    chat = checkpoint.chat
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


def _ids(release: Release) -> Iterator[ReleaseChange]:
    base, model = release.base, release.model
    before, after = release.vocabularies
    yield ReleaseChange("tokens", len(before), len(after))
    special = base.added_tokens.keys() | model.added_tokens.keys()
    moved = [text for text in special | (before.keys() & after.keys()) if before.get(text) != after.get(text)]
    moved.sort(key=lambda text: (text not in special, after.get(text, before.get(text))))
    yield from (ReleaseChange(f"id of {text}", before.get(text), after.get(text)) for text in moved[:_MOST_TOKENS])
    yield ReleaseChange("more tokens with another id", 0, len(moved[_MOST_TOKENS:]))
    for sample in SAMPLES:
        ids = [
            each.require_tokenizer().encode(sample, add_special_tokens=False, verbose=False) for each in (base, model)
        ]
        if ids[0] != ids[1]:
            yield ReleaseChange(f"ids of {sample!r}", *ids)
            return
