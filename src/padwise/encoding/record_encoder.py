"""Encode records for one model: choose each one's form, tokenize them together, then frame, label and cut them."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from enum import Enum, auto
from functools import partial
from typing import Any, NamedTuple

from padwise.batch_keys import IGNORE_INDEX
from padwise.checkpoint.checkpoint import Checkpoint
from padwise.checkpoint.spec import TokenSpec
from padwise.encoding.annotated_text import AnnotatedText
from padwise.encoding.chat.renderer import ChatRenderer, chat_renderer
from padwise.encoding.control import ControlTokens
from padwise.encoding.example import Example
from padwise.encoding.frame import Frame, cut_to_fit
from padwise.encoding.images.expansion import ImageExpander
from padwise.encoding.images.opening import ImageOpener
from padwise.encoding.images.placing import PlacedImages, cut_before_image, place_images, with_arrays, with_types
from padwise.encoding.replies.reader import ReplyReader
from padwise.encoding.tokenizing.pipeline import Pipeline
from padwise.encoding.tokenizing.tokens import MANY_TOKENS, Tokens
from padwise.errors import ImageError, PadwiseError, RecordError, TemplateError
from padwise.messages.images import image_parts
from padwise.messages.message import require_unscaled
from padwise.messages.values import TOO_DEEP
from padwise.options import AllowControl
from padwise.records.formats.streams import TOO_LONG
from padwise.records.record import MAX_ROW_CHARACTERS, Chat, Exchange, Single, Text, Tokenized, as_chat

NO_IMAGES_HERE = (
    "it has an image, and neither the engines nor packed files take images. Train on it with SafeTokenizer and "
    "Collator, or run it with the model's processor"
)
_NO_ROOM = "A max_length of {} leaves no room for text inside its frame. Raise it."
_DRAWN_LIMIT = 1024  # tokens, past which the turns of a long chat need not each get a drawing
_SLACK = 64  # tokens by which the start of a text may count more alone than it does within the text


class Form(Enum):
    FRAMED = auto()  # a text or a pair in the tokenizer's frame, with no labels
    DOCUMENT = auto()  # text for a decoder to learn, ending in one EOS
    PASSAGE = auto()  # the same with no ending, for a decoder to score
    CHAT = auto()
    TRANSLATION = auto()  # an encoder-decoder's input, and its answer as labels
    READY = auto()


class Plan(NamedTuple):
    """What to tokenize for a record, and how to put the tokens together."""

    form: Form
    texts: tuple[AnnotatedText, ...] = ()
    label: Any = None
    ready: Tokenized | None = None
    ending: tuple[int, ...] = ()  # the last ids of a rendered text, for an encoder that puts them back after a cut
    images: PlacedImages | None = None
    is_answer_apart: bool = False  # of an encoder-decoder's chat: its last answer is the labels, and not in the input


def count_skipped_turns(plans: Sequence[Plan]) -> int:
    """Count the turns of a split chat that got no plan, because they start past the length limit."""
    return sum(annotated.skipped_turns for plan in plans for annotated in plan.texts)


class RecordEncoder:
    def __init__(
        self,
        checkpoint: Checkpoint,
        spec: TokenSpec,
        *,
        allow_control: AllowControl = None,
        use_template: bool = True,
        images: ImageOpener | None = None,
        decodes_images: bool = False,
    ) -> None:
        """Without `images`, a chat that has one is refused. Without `decodes_images`, an example has no pixels."""
        backend = checkpoint.require_backend()
        self.spec = spec
        self.control = ControlTokens(checkpoint, spec, allow_control)
        self.pipeline = Pipeline(backend, self.control)
        self.images: ImageExpander | None = None
        if images:
            self.images = ImageExpander(checkpoint, self.control, self.pipeline, images, decodes=decodes_images)
        self.frame = Frame.of(backend.post_processor)
        self._pair_frame = Frame.of(backend.post_processor, pair=True)
        self.takes_type_ids = "token_type_ids" in checkpoint.require_tokenizer().model_input_names or (
            checkpoint.tokenizer_files.is_single_file and any(self._pair_frame.type_ids) and spec.cls is not None
        )
        self._has_two_stacks = spec.architecture.kind == "encoder-decoder" and spec.architecture.generates
        self.answers_are_chats = use_template and checkpoint.template is not None
        self._chat: ChatRenderer | str = (
            "it is a chat, and the model has no chat template. Give one with --chat-template"
        )
        self._replies: ReplyReader | None = None
        if checkpoint.template and checkpoint.chat_format:
            self._replies = ReplyReader(checkpoint, spec, self.control, self.pipeline.backend)
            self._chat = chat_renderer(checkpoint.template, checkpoint.chat_format, self.control, checkpoint, spec)
        elif checkpoint.template:
            self._chat = str(checkpoint.chat)

    @property
    def replies(self) -> ReplyReader:
        """What parses the model's replies. Raise `TemplateError` if it has no chat template that renders."""
        if self._replies is None:
            raise TemplateError(str(self._chat))
        return self._replies

    def plan(self, record: Single, *, training: bool = True) -> Plan:
        """Plan one example for a record. Raise `RecordError` if this model cannot take it."""
        return self._sound_plans(record, training, may_split=False)[0]

    def training_plans(self, record: Single, limit: int | None = None) -> list[Plan]:
        """Make one plan; or several for a chat in which, rendered whole, a turn would lose its reasoning or its ending.

        Given a `limit` in tokens, a turn that starts past it may get no plan, and counts among `skipped_turns`.
        """
        if isinstance(record, Chat):
            require_unscaled(record.messages)
        return self._sound_plans(record, True, may_split=True, limit=limit)

    def named_plans(self, name: str, record: Single) -> list[tuple[str, Plan]]:
        """Make the training plans, each with a name for a drawing of it. A long chat gets only its first and last."""
        plans = self._sound_plans(record, True, may_split=True, limit=_DRAWN_LIMIT)
        numbers = [f"example {n} of {len(plans)}" for n in range(1, len(plans) + 1)] if len(plans) > 1 else [""]
        if skipped := count_skipped_turns(plans):
            numbers = [f"{number} drawn, without those of {skipped:,} late turns".lstrip() for number in numbers]
        return [(", ".join(filter(None, (name, number))), plan) for number, plan in zip(numbers, plans, strict=True)]

    def example(self, plan: Plan, limit: int | None = None) -> Example:
        return self.assemble(plan, self.tokenize([plan])[0], limit)

    def tokenize(self, plans: Sequence[Plan]) -> list[list[Tokens]]:
        tokens = iter(self.pipeline.tokenize([annotated for plan in plans for annotated in plan.texts]))
        return [[next(tokens) for _ in plan.texts] for plan in plans]

    def assemble(self, plan: Plan, tokens: Sequence[Tokens], limit: int | None = None) -> Example:
        """Return the example, cut to `limit` tokens. A frame survives the cut; an answer that is cut gets no ending."""
        if limit is None or plan.is_answer_apart or sum([len(each.array) for each in tokens]) <= limit:
            return self._assemble(plan, tokens, limit)
        kept = [each.shortened(limit) for each in tokens]
        example = self._assemble(plan, kept, limit)
        hidden = sum([len(whole.array) - len(short.array) for whole, short in zip(tokens, kept, strict=True)])
        return replace(example, truncated=example.truncated + hidden) if hidden else example

    def _assemble(self, plan: Plan, tokens: Sequence[Tokens], limit: int | None) -> Example:
        if plan.form is Form.FRAMED:
            return self._framed([each.ids for each in tokens], limit, plan.label)
        if plan.form is Form.TRANSLATION:
            source = self._framed([tokens[0].ids], limit)
            answer = self._framed([tokens[1].ids], None).input_ids
            return replace(
                source, labels=answer[:limit], truncated=source.truncated + len(answer) - len(answer[:limit])
            )
        if plan.ready is not None:
            whole = Example(plan.ready.input_ids, plan.ready.token_type_ids, plan.ready.labels, plan.ready.label)
            return self._cut(whole, limit, keep=self.frame.suffix if self.spec.architecture.kind != "decoder" else [])
        if plan.images and self.images:
            places = self.image_places(plan, tokens)
            if limit is not None and not (limit := cut_before_image(places, limit)):
                raise ImageError("its first image alone is longer than the max_length. Raise that")
            example = self._cut(self._chat_example(plan, tokens[0]), limit, keep=[])
            return with_arrays(example, plan.images, places, self.images)
        if plan.form is Form.CHAT and self.images and self.images.types_each_answer:
            return with_types(self._cut(self._chat_example(plan, tokens[0]), limit, keep=[]), self.images.blank)
        build = self._chat_example if plan.form is Form.CHAT else self._document
        return self._cut(build(plan, tokens[0]), limit, keep=[])

    def split(self, whole: Example, limit: int) -> Iterator[Example]:
        """Yield pieces of at most `limit` tokens. Each gets the frame's opening and, for an encoder, its closing."""
        ids, prefix = whole.input_ids, self.frame.prefix
        suffix = [] if self.spec.architecture.kind == "decoder" else self.frame.suffix
        start = len(prefix) if ids[: len(prefix)] == prefix else 0
        end = len(ids) - (len(suffix) if ids[len(ids) - len(suffix) :] == suffix else 0)
        if (room := limit - start - (len(ids) - end)) < 1:
            raise PadwiseError(_NO_ROOM.format(limit))

        def piece(values: list[int], first: int) -> list[int]:
            return values[:start] + values[first : min(first + room, end)] + values[end:]

        return (
            Example(
                piece(ids, first),
                whole.token_type_ids and piece(whole.token_type_ids, first),
                whole.labels and piece(whole.labels, first),
            )
            for first in range(start, end, room)
        )

    def parts(self, plan: Plan, tokens: Sequence[Tokens]) -> dict[int, str]:
        """Map the place of each token that is "reasoning" or a "call" to that name, as far as one draws."""
        if plan.form is not Form.CHAT:
            return {}
        shift, locate = len(self._forgotten_bos(tokens[0])), tokens[0].locate
        spans = (
            (range(locate(start)[0], min(sum(locate(end)), MANY_TOKENS)), name)
            for (start, end), name in plan.texts[0].parts
        )
        return {index + shift: name for indexes, name in spans for index in indexes}

    def image_places(self, plan: Plan, tokens: Sequence[Tokens]) -> list[range]:
        """Return each image's tokens in the uncut example, with those that open and close it."""
        return plan.images.places(tokens[0], len(self._forgotten_bos(tokens[0]))) if plan.images else []

    def named_images(self, plan: Plan, tokens: Sequence[Tokens]) -> list[tuple[range, str]]:
        """Return each image's tokens, with the words that stand for them in a drawing."""
        places = zip(self.image_places(plan, tokens), plan.images.names if plan.images else (), strict=True)
        return [(place, f"[{name}: {len(place):,} tokens]") for place, name in places]

    def length(self, plan: Plan, tokens: Sequence[Tokens]) -> int:
        """Return the length of the uncut example, without the work of labelling a chat."""
        if plan.is_answer_apart:
            return len(self._chat_example(plan, tokens[0]).input_ids)
        if plan.form is Form.CHAT:
            return len(self._forgotten_bos(tokens[0])) + len(tokens[0].array)
        if plan.ready:
            return len(plan.ready.input_ids)
        if plan.form is Form.TRANSLATION:
            plan, tokens = plan._replace(form=Form.FRAMED), tokens[:1]
        example = self.assemble(plan, tokens, MANY_TOKENS)
        return len(example.input_ids) + example.truncated

    def answer_length(self, plan: Plan, tokens: Sequence[Tokens]) -> int:
        """Return the length of an encoder-decoder's uncut labels, which `length` leaves out. For other models, 0."""
        if plan.form is Form.TRANSLATION:
            return len(tokens[1].array) + len(self.frame.tokens)
        return len(self._chat_example(plan, tokens[0]).labels or ()) if plan.is_answer_apart else 0

    def trains_past(self, plan: Plan, tokens: Sequence[Tokens], limit: int) -> bool:
        """Tell whether a cut to `limit` tokens takes a trained one, in a sequence that is longer."""
        if plan.ready:
            return any(label != IGNORE_INDEX for label in (plan.ready.labels or [])[limit:])
        if plan.form is Form.TRANSLATION or plan.is_answer_apart:
            return self.answer_length(plan, tokens) > limit
        if plan.form is Form.CHAT:
            ends = [sum(tokens[0].locate(end)) for _, end in (plan.texts[0].trained or ())[-1:]]
            return any(len(self._forgotten_bos(tokens[0])) + end > limit for end in ends)
        return plan.form is Form.DOCUMENT

    def _sound_plans(self, record: Single, training: bool, *, may_split: bool, limit: int | None = None) -> list[Plan]:
        if isinstance(record, Exchange) and self.answers_are_chats:
            record = as_chat(record)
        sources = [part.get("image") for part in image_parts(record.messages)] if isinstance(record, Chat) else []
        if sources:
            if self.images is None:
                raise RecordError(NO_IMAGES_HERE)
            self.images.require_support()
        if not isinstance(record, Chat):
            plans = [self._plan(record, training)]
        elif isinstance(self._chat, str):
            raise TemplateError(self._chat)
        else:
            is_too_long = None if limit is None else partial(self._has_more_tokens, limit + _SLACK)
            try:
                texts = self._chat.render(record, may_split=may_split, is_too_long=is_too_long)
                plans = [self._chat_plan(text, sources[: text.image_count]) for text in texts]
            except RecursionError as error:
                raise RecordError(TOO_DEEP) from error
            if training and self._has_two_stacks and not record.add_generation_prompt:
                plans = [plan._replace(is_answer_apart=bool(plan.texts[0].trained)) for plan in plans]
        for plan in plans:
            for annotated in plan.texts:
                require_sound(annotated.text)
        return plans

    def _chat_plan(self, text: AnnotatedText, sources: Sequence[Any]) -> Plan:
        if not sources or self.images is None:
            return Plan(Form.CHAT, (text,))
        expanded, placed = place_images(text, sources, self.images)
        return Plan(Form.CHAT, (expanded,), images=placed)

    def _has_more_tokens(self, count: int, text: str) -> bool:
        require_sound(text)
        return len(self.pipeline.tokenize([AnnotatedText(text)])[0].array) > count

    def _plan(self, record: Text | Exchange | Tokenized, training: bool) -> Plan:
        architecture, annotate = self.spec.architecture, self.control.annotate
        learns_text = training and architecture.is_causal_lm
        match record:
            case Tokenized():
                self._require_valid(record)
                return Plan(Form.READY, ready=record)
            case Text(text, None, label) if learns_text:
                return Plan(Form.DOCUMENT, (annotate(text),), label)
            case Text(text, pair, label):
                return Plan(Form.FRAMED, (annotate(text),) if pair is None else (annotate(text), annotate(pair)), label)
        prompt = f"{record.system}\n\n{record.prompt}" if record.system else record.prompt
        if record.answer is None:
            return Plan(Form.FRAMED, (annotate(prompt),))
        if not learns_text:
            return Plan(
                Form.TRANSLATION if self._has_two_stacks else Form.FRAMED, (annotate(prompt), annotate(record.answer))
            )
        if prompt[-1:].strip() and record.answer[:1].strip():
            prompt += record.separator
        joined = prompt + record.answer
        return Plan(Form.DOCUMENT, (annotate(joined, trained=((len(prompt), len(joined)),)),))

    def require_embeddings(self, ids: Sequence[int]) -> None:
        """Raise `RecordError` for a token that was added to the tokenizer, and not to the model."""
        if (rows := self.spec.embedding_rows) and (highest := max(ids, default=0)) >= rows:
            raise RecordError(
                f"it has the token {self.pipeline.backend.id_to_token(highest)!r}, whose id is {highest}, and the "
                f"model's embeddings end at {rows - 1}. Resize them, or use the model's own tokenizer"
            )

    def _require_valid(self, record: Tokenized) -> None:
        if not record.input_ids:
            raise RecordError("'input_ids' is empty")
        if (
            record.labels
            and len(record.labels) != len(record.input_ids)
            and self.spec.architecture.kind != "encoder-decoder"
        ):
            raise RecordError(f"'labels' has {len(record.labels)} values, and 'input_ids' has {len(record.input_ids)}")
        rows = self.spec.embedding_rows or self.pipeline.backend.get_vocab_size()
        for name, ids in (("input_ids", set(record.input_ids)), ("labels", set(record.labels or ()) - {IGNORE_INDEX})):
            if ids and (min(ids) < 0 or max(ids) >= rows):
                wrong = min(ids) if min(ids) < 0 else max(ids)
                raise RecordError(f"{name!r} has the id {wrong}, outside 0 to {rows - 1}. Tokenize it for this model")

    def _framed(self, texts: list[list[int]], limit: int | None, label: Any = None) -> Example:
        frame = self.frame if len(texts) == 1 else self._pair_frame
        kept = texts = frame.without_own_tokens(texts)
        if limit is not None and sum(map(len, texts)) > (room := limit - len(frame.tokens)):
            if room < len(texts):
                raise PadwiseError(_NO_ROOM.format(limit))
            kept = cut_to_fit(texts, room)
        ids, type_ids = frame.around(kept)
        cut = sum(map(len, texts)) - sum(map(len, kept))
        return Example(ids, type_ids if self.takes_type_ids else None, label=label, truncated=cut)

    def _document(self, plan: Plan, tokens: Tokens) -> Example:
        annotated, prefix, ids = plan.texts[0], self.frame.prefix, tokens.ids
        if ids[: len(prefix)] == prefix:
            prefix = []
        eos = [self.spec.eos.id] if self.spec.eos else list(self.spec.effective_stop_ids[:1])
        # A chat that was rendered beforehand has its EOS, and often a newline after it.
        last = tokens.locate(max(len(annotated.text.rstrip()) - 1, 0))[0] if annotated.text[-1:].isspace() else -1
        needs_no_ending = plan.form is Form.PASSAGE or eos in (ids[-1:], ids[last : last + 1])
        suffix = [] if needs_no_ending else self.frame.suffix or eos
        labels = self._labels(annotated, tokens, ids, len(prefix))
        ids[:0] = prefix  # in place, since the list may be long
        ids += suffix
        if labels is None:
            return Example(ids, labels=list(ids), label=plan.label)
        labels += suffix
        return Example(ids, labels=labels)

    def _chat_example(self, plan: Plan, tokens: Tokens) -> Example:
        annotated, prefix, ids = plan.texts[0], self._forgotten_bos(tokens), tokens.ids
        labels = self._labels(annotated, tokens, ids, len(prefix))
        ids[:0] = prefix
        if not plan.is_answer_apart or labels is None:
            return Example(ids, labels=labels)
        start = len(prefix) + tokens.locate((annotated.trained or ())[-1][0])[0]
        trained = [index for index in range(start, len(ids)) if labels[index] != IGNORE_INDEX]
        return Example(ids[: trained[0]], labels=[ids[index] for index in trained]) if trained else Example(ids)

    def _forgotten_bos(self, chat: Tokens) -> list[int]:
        """Return the BOS to put before a chat, if the tokenizer gives every text one and the template wrote none."""
        bos = self.spec.bos
        return [bos.id] if bos and self.frame.prefix == [bos.id] and bos.id not in chat.array else []

    def _labels(self, annotated: AnnotatedText, tokens: Tokens, ids: list[int], shift: int) -> list[int] | None:
        """Return the labels for `ids`, once `shift` tokens are put before them. Without `trained`, return None."""
        if annotated.trained is None:
            return None
        labels = [IGNORE_INDEX] * (shift + len(ids))
        for start, end in annotated.trained:
            first, starts_before = tokens.locate(start)
            last = sum(tokens.locate(end))  # with a token that the end cuts through
            # A header such as Phi's <|assistant|> swallows the spaces after it, the reply's among them.
            if starts_before and ids[first] in self.control.ids.values():
                first += 1
            labels[shift + first : shift + last] = ids[first:last]
        return labels

    @staticmethod
    def _cut(example: Example, limit: int | None, *, keep: list[int]) -> Example:
        """Cut the end off, except for the closing frame tokens in `keep` if the example ends with them."""
        ids = example.input_ids
        if limit is None or max(len(ids), len(example.labels or ())) <= limit:
            return example
        kept = len(keep) if len(keep) < limit < len(ids) and ids[len(ids) - len(keep) :] == keep else 0

        def cut(values: list[int]) -> list[int]:
            return values[: limit - kept] + values[len(values) - kept :]

        labels = example.labels and (cut(example.labels) if len(example.labels) == len(ids) else example.labels[:limit])
        type_ids = example.token_type_ids and cut(example.token_type_ids)
        return Example(cut(ids), type_ids, labels, example.label, max(len(ids), len(example.labels or ())) - limit)


def require_sound(text: str) -> None:
    if len(text) > MAX_ROW_CHARACTERS:
        raise RecordError(TOO_LONG)
    if not text.isascii():
        try:
            text.encode()
        except UnicodeEncodeError as error:
            half = f"\\u{ord(text[error.start]):04x}"
            raise RecordError(f"it holds {half}, half of a character that was cut in two. Remove it") from error
