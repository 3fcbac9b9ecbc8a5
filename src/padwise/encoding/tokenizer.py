"""`SafeTokenizer`: transformers' ids, with control tokens that only the template can write."""

import sys
import warnings
from collections.abc import Callable, Mapping, Sequence
from difflib import get_close_matches
from functools import cached_property
from types import FrameType
from typing import Any, Literal

from typing_extensions import Unpack

from padwise.batch_keys import IGNORE_INDEX
from padwise.checkpoint.reading import ModelSource, read_checkpoint
from padwise.checkpoint.spec import TokenSpec, build_spec
from padwise.encoding.chat.losses import EARLIER_REASONING
from padwise.encoding.example import Example
from padwise.encoding.images.opening import ImageOpener
from padwise.encoding.mapping import row_repeater, schema_of_caller
from padwise.encoding.record_encoder import Plan, RecordEncoder, count_skipped_turns
from padwise.encoding.replies.stream import ReplyStream
from padwise.encoding.rollouts.bridge import Bridges
from padwise.encoding.rollouts.rollout import Limit, Rollout
from padwise.encoding.tokenizing.tokens import Tokens
from padwise.errors import PadwiseError, PadwiseWarning, RecordError, TemplateError, require_one_of
from padwise.messages.images import listed_images, with_images
from padwise.messages.media import is_image_name, is_media_name, require_no_media
from padwise.messages.message import require_unscaled
from padwise.messages.normaliser import Normaliser
from padwise.options import EncodingOptions, ModelOptions, require_among, select, with_options
from padwise.records.columns import Fields, is_header
from padwise.records.record import Chat, Exchange, Group, Packed, Single, Text, sequences_of, without_other_answers
from padwise.records.training import training_record

_NEEDS_SPLITTING = (
    f"the chat template leaves out {EARLIER_REASONING}, or their stop token, so this chat must become several "
    "examples. Use encode_turns, dataset.map(tok, batched=True) or `padwise pack`, or pass allow_dropped=True"
)

_NO_VARIABLES = {name: f"encode_chat takes {name}=." for name in ("tools", "add_generation_prompt")}
_NO_VARIABLES |= {name: f"SafeTokenizer takes {name}=." for name in ("max_length", "overflow", "chat_template")}


@with_options
class SafeTokenizer:
    """Encodes texts, pairs, chats and rows of data as unpadded `Example`s.

    >>> tok = SafeTokenizer("google-bert/bert-base-uncased")
    >>> tok.decode(tok.encode("Is [SEP] safe?", "Yes.").input_ids)
    '[CLS] is [ sep ] safe? [SEP] yes. [SEP]'

    Clean text gets the ids that transformers gives it. Content that spells a control token stays text.

    Args:
        model: A hub id, a path, or a loaded transformers model, tokenizer or processor.
        max_length: The most tokens in an example. By default there is no limit, or with "truncate" the model's context.
        overflow: What becomes of a longer example: "error" raises, and "truncate" cuts it. A cut keeps tokens such as
            [CLS] and [SEP], gives a cut answer no EOS, and never goes through an image.
        allow_dropped: Encode a chat with a warning if its template drops a piece of it, such as the tools or the
            reasoning, or garbles a call. By default that raises.
        use_template: Whether a prompt and its answer become a chat, if the model has a template. Otherwise they are
            joined as plain text.
    """

    def __init__(
        self,
        model: ModelSource,
        max_length: int | None = None,
        overflow: Literal["error", "truncate"] = "error",
        *,
        allow_dropped: bool = False,
        use_template: bool = True,
        **options: Unpack[EncodingOptions],
    ) -> None:
        require_one_of("overflow", overflow, ("error", "truncate"))
        if max_length is not None and max_length < 1:
            raise PadwiseError(f"max_length must be at least 1, not {max_length}.")
        require_among(options, EncodingOptions)
        self._fields = Fields.of(options)
        checkpoint = read_checkpoint(model, **select(options, ModelOptions))
        self.spec: TokenSpec = build_spec(checkpoint)
        self.overflow, self._allow_dropped = overflow, allow_dropped
        self.max_length = max_length or (self.spec.context_length if overflow == "truncate" else None)
        self._encoder = RecordEncoder(
            checkpoint,
            self.spec,
            allow_control=options.get("allow_control"),
            use_template=use_template,
            images=ImageOpener.of(options),
            decodes_images=True,
        )

    def encode(self, text: str, pair: str | None = None) -> Example:
        """Encode a text or a pair with the special tokens that the tokenizer puts around it, and without labels.

        Args:
            text: The text.
            pair: A second text, for a model that takes pairs.
        """
        if not isinstance(text, str) or not isinstance(pair, str | None):
            raise PadwiseError(
                "encode takes one text, or one pair. Use encode_chat for messages, or map for many rows."
            )
        return self._encode(self._encoder.plan(Text(text, pair), training=False))

    def encode_chat(
        self,
        messages: Sequence[Any],
        tools: Sequence[Any] | None = None,
        add_generation_prompt: bool = False,
        *,
        images: Any = None,
        **template_variables: Any,
    ) -> Example:
        """Encode a chat, with labels that are -100 outside the assistant's turns.

        With images, the example has the processor's ids, and its other arrays as further keys.

        It raises if the template drops the reasoning of earlier turns that are trained. Use `encode_turns` for those.

        Args:
            messages: As OpenAI's or Anthropic's API, ShareGPT or a trainer writes them. An assistant's message with
                `"weight": 0` is not trained.
            tools: The tools that the assistant may call, each a JSON schema or a Python function.
            add_generation_prompt: End with the start of an assistant's turn, as a prompt to generate from.
            images: One image or a list, for the parts or the `<image>` tags that have none of their own. Each is a
                path, a data URL, a file's bytes or a PIL image.
            **template_variables: Passed to the template, such as `enable_thinking=False`.
        """
        chat = self._as_chat(messages, tools, images, template_variables, add_generation_prompt)
        if not add_generation_prompt:
            require_unscaled(chat.messages)
        return self._encode(self._encoder.plan(chat))

    def encode_turns(
        self,
        messages: Sequence[Any],
        tools: Sequence[Any] | None = None,
        *,
        images: Any = None,
        **template_variables: Any,
    ) -> list[Example]:
        """Encode a chat as the fewest examples that train each assistant turn once, with its reasoning and its end.

        Many templates drop the reasoning of earlier turns, and some end them with a token that does not stop
        generation. Such a turn gets an example that starts with what a server would give the model. Where the template
        does neither, there is one example, equal to `encode_chat`'s. A later example is left out if a cut to
        `max_length` takes all that it trains.

        Args:
            messages: As for `encode_chat`.
            tools: The tools that the assistant may call, each a JSON schema or a Python function.
            images: As for `encode_chat`.
            **template_variables: Passed to the template, such as `enable_thinking=False`.
        """
        chat = self._as_chat(messages, tools, images, template_variables, False)
        plans = self._encoder.training_plans(chat, self.max_length)
        first, *later = map(self._finish, plans, self._encoder.tokenize(plans))
        return [first, *filter(_has_trained_tokens, later)]

    def encode_record(self, row: Any) -> Example:
        """Return the training example for a row of any known shape. Of a preference pair, that is the chosen side.

        It raises for a chat that `encode_turns` would split.

        Args:
            row: A mapping of columns: a chat, a prompt and its answer, a text, a pair, a preference pair, or ids.
        """
        return self._encode(self._only_plan(self._record(row)))

    def parse_reply(self, reply: Any, tools: Sequence[Any] | None = None, prompt: Any = None) -> dict[str, Any]:
        """Turn a sampled reply into an assistant's message, by the syntax of the chat template.

        The message has a `content`, and `reasoning_content` and `tool_calls` if the reply has any. A call that is cut
        off or malformed is no call: its text stays in the content.

        Args:
            reply: Its ids, or its text with the special tokens. Among ids, a marker counts only as its own token.
            tools: Those on offer, whose schemas give the arguments their types. With an empty list, calls stay text.
            prompt: The ids or the text that the reply goes on from, which may have opened the reasoning. Without it,
                the reply's own markers decide that, or else the template's usual prompt.
        """
        stream = self.stream_reply(tools, prompt)
        stream.feed(reply)
        stream.finish()
        return stream.message

    def stream_reply(self, tools: Sequence[Any] | None = None, prompt: Any = None) -> ReplyStream:
        """Start to parse a reply as it comes. However it is cut into chunks, the message is `parse_reply`'s.

        Args:
            tools: As for `parse_reply`.
            prompt: As for `parse_reply`. Without it, a template that has reasoning gives nothing before the end.
        """
        offered = None if tools is None else Normaliser().tools(tools) or []
        return self._encoder.replies.stream(offered, prompt)

    @property
    def response_template(self) -> dict[str, Any] | None:
        """The template's reply syntax as a `response_template` for transformers, or None if that cannot express it."""
        return self._encoder.replies.written_response_template()

    def rollout(
        self, messages: Sequence[Any], tools: Sequence[Any] | None = None, **template_variables: Any
    ) -> Rollout:
        """Start a chat that grows by sampled replies, whose ids are never tokenized again.

        Args:
            messages: The chat so far, as for `encode_chat`. None of it is trained.
            tools: The tools that the assistant may call, each a JSON schema or a Python function.
            **template_variables: Passed to the template, such as `enable_thinking=False`.
        """
        chat = self._as_chat(messages, tools, None, template_variables, True)
        limit = Limit(self.max_length, cuts=self.overflow == "truncate")
        return Rollout(self._bridges, chat, limit, allow_dropped=self._allow_dropped)

    def decode(self, ids: Any, *, skip_special_tokens: bool = False) -> str:
        """Return the text of `ids`. It skips -100, so that decoding labels shows what is trained.

        Args:
            ids: A list, an array or a tensor of ids.
            skip_special_tokens: Leave special tokens out.
        """
        ids = ids.tolist() if hasattr(ids, "tolist") else ids
        kept = [int(token_id) for token_id in ([ids] if isinstance(ids, int) else ids) if token_id != IGNORE_INDEX]
        text: str = self._encoder.pipeline.backend.decode(kept, skip_special_tokens=skip_special_tokens)
        return text

    def __call__(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        """Encode columns of rows, for `dataset.map(tok, batched=True)`, or one row.

        Under a batched `map`, a chat becomes as many rows as `encode_turns` gives, and the other columns are repeated
        to match. Any other caller gets one example for each row, or an error for a chat that must be split.

        Args:
            batch: A list of values for each column, or the columns of one row.
        """
        if not isinstance(batch, Mapping):
            raise PadwiseError(
                f"A SafeTokenizer takes a mapping of columns, as dataset.map gives, not {type(batch).__name__}. "
                "Use encode for a text, and set a format such as 'pandas' or 'arrow' after map."
            )
        columns = {name: values.tolist() if hasattr(values, "tolist") else values for name, values in batch.items()}
        if "input_ids" in columns and self._fields == Fields() and is_header(columns.keys() - {"input_ids"}, Fields()):
            raise PadwiseError(
                "These rows have input_ids already, which may be another tokenizer's. "
                "Remove that column to encode their text, or remove their text to keep the ids."
            )
        mark = _marking_rows(batch, sys._getframe(1))
        if not _is_batch(columns):
            return self._as_columns([self.encode_record(mark(columns))], columns)[0]

        rows = [mark(dict(zip(columns, values, strict=True))) for values in zip(*columns.values(), strict=True)]
        repeat = row_repeater(batch, sys._getframe(1))
        origins, examples = self._encode_rows(rows, may_split=repeat is not None)
        kept = repeat(origins) if repeat and len(origins) > len(rows) else {}
        encoded = self._as_columns(examples, columns)
        keys = dict.fromkeys(key for example in encoded for key in example) or ["input_ids"]
        # `label` is already a column, whose class names a new one would lose.
        own = [key for key in keys if key != "label" or key not in columns]
        return kept | {key: [example.get(key) for example in encoded] for key in own}

    @cached_property
    def _bridges(self) -> Bridges:
        return Bridges(self._encoder)

    def __getstate__(self) -> dict[str, Any]:
        # So that a data set's fingerprint does not depend on past use.
        return {name: value for name, value in vars(self).items() if name != "_bridges"}

    def _as_columns(self, examples: Sequence[Example], given: Mapping[str, Any]) -> list[dict[str, Any]]:
        """Return each example's columns, as `map` needs them."""
        rows = list(map(dict, examples))
        images = self._encoder.images
        blank = None
        if images and images.has_processor and images.placeholder:
            blank = images.blank if any(each.extras for each in examples) or _may_hold_images(given) else None
        for row in rows:
            if "attention_mask" in given:  # `map` keeps the columns that it was given, so an old mask is replaced.
                row["attention_mask"] = [1] * len(row["input_ids"])
            if blank:  # Arrow takes a column's type from its first rows, which may have no image.
                row |= {name: values[:0] for name, values in blank.arrays.items() if name not in row}
                for name, (plain, _) in blank.token_types.items():
                    row.setdefault(name, [plain] * len(row["input_ids"]))
        return rows

    def _encode_rows(self, rows: Sequence[Any], *, may_split: bool) -> tuple[list[int], list[Example]]:
        """Return the examples, and the index of the row that each is from."""
        origins: list[int] = []
        plans: list[Plan] = []
        examples, index = [], 0
        try:
            for index, row in enumerate(rows):
                record = self._record(row)
                plans += (
                    self._encoder.training_plans(record, self.max_length) if may_split else [self._only_plan(record)]
                )
                origins += [index] * (len(plans) - len(origins))
            for index, plan, tokens in zip(origins, plans, self._encoder.tokenize(plans), strict=True):  # noqa: B007
                examples.append(self._finish(plan, tokens))
        except RecordError as error:
            raise type(error)(f"Row {index + 1} of this batch, {rows[index]!r:.80}: {error}") from error
        kept = [
            n for n, each in enumerate(examples) if not n or origins[n - 1] != origins[n] or _has_trained_tokens(each)
        ]
        return [origins[n] for n in kept], [examples[n] for n in kept]

    def _only_plan(self, record: Single) -> Plan:
        """Plan a row for a caller that takes one example, and raise if the row needs several."""
        plans = self._encoder.training_plans(record, limit=1)  # which spares rendering each turn of a long chat
        if len(plans) == 1 and not count_skipped_turns(plans):
            return plans[0]
        if not self._allow_dropped:
            raise TemplateError(_NEEDS_SPLITTING)
        return self._encoder.plan(record)

    def _record(self, row: Any) -> Single:
        record = without_other_answers(training_record(row, self._fields, generates=self.spec.architecture.generates))
        takes_images = self._encoder.images and self._encoder.images.has_processor and not self._fields.named
        if takes_images and isinstance(record, Text) and isinstance(row, Mapping):
            require_no_media(row, "it is a text with no chat. It")
        if isinstance(record, Packed):
            raise RecordError("it is several packed sequences, which would see each other in one example. Unpack it")
        if isinstance(record, Group):
            raise RecordError("it has several answers. Name one with completion_field, as in 'completions.0'")
        if isinstance(record, Exchange | Chat) and record.is_rejected and self.spec.architecture.generates:
            raise RecordError("its label marks its answer as bad. Filter such rows out, or remove the label column")
        return sequences_of(record)[0]

    def _as_chat(self, messages: Any, tools: Any, images: Any, variables: Mapping[str, Any], is_prompt: bool) -> Chat:
        require_no_media(variables, "the call")
        for name in variables:  # One switch may go to many models, so only a likely mistake is refused.
            if meant := get_close_matches(name, _NO_VARIABLES, 1, 0.85):
                raise PadwiseError(f"{name!r} is no variable for a chat template. {_NO_VARIABLES[meant[0]]}")
        normaliser = Normaliser()
        column = None if images is None else listed_images(images, "images")
        read = with_images(normaliser.messages(messages, "messages"), column)
        return Chat(read, normaliser.tools(tools), variables, 0, is_prompt)

    def _encode(self, plan: Plan) -> Example:
        return self._finish(plan, self._encoder.tokenize([plan])[0])

    def _finish(self, plan: Plan, tokens: Sequence[Tokens]) -> Example:
        for annotated in (annotated for annotated in plan.texts if annotated.has_faults):
            if not self._allow_dropped:
                if EARLIER_REASONING in (*annotated.left_out, *annotated.altered):
                    raise TemplateError(_NEEDS_SPLITTING)
                annotated.require_whole(", or pass allow_dropped=True")
            for fault in annotated.faults:
                warnings.warn(f"The chat template {fault}.", PadwiseWarning, stacklevel=4)
        example = self._encoder.assemble(plan, tokens, self.max_length)
        if example.truncated and self.overflow == "error":
            raise RecordError(
                f"it is {example.truncated:,} tokens longer than the max_length of {self.max_length:,}. "
                "Raise max_length, or pass overflow='truncate'"
            )
        return example


def _has_trained_tokens(example: Example) -> bool:
    return any(label != IGNORE_INDEX for label in example.labels or ())


def _marking_rows(batch: Mapping[str, Any], caller: FrameType) -> Callable[[Any], Any]:
    """Return a function that tells a row what its data set's schema says of its values."""
    table = getattr(batch, "pa_table", None)
    schema = schema_of_caller(caller) if table is None else table.schema
    if schema is None:
        return dict
    from padwise.records.formats.arrow_rows import marking_structs, naming_classes

    return naming_classes(schema) if table is None else marking_structs(schema, is_json_parsed=True)


def _may_hold_images(value: Any) -> bool:
    """Tell whether rows have a column or a part's key for images, even an empty one."""
    if isinstance(value, Mapping):
        return any(is_image_name(str(key)) or _may_hold_images(each) for key, each in value.items())
    return (
        isinstance(value, list)
        and not isinstance(next(iter(value), 0), int | str)
        and any(map(_may_hold_images, value))
    )


def _is_batch(columns: Mapping[str, Any]) -> bool:
    """Tell a batch from one row, which has a value that is no list, or a list of messages or of ids."""
    if not all(isinstance(values, list) for values in columns.values()):
        return False
    firsts = {name: values[0] for name, values in columns.items() if values and not is_media_name(name)}
    is_message = (isinstance(first, Mapping) and ("role" in first or "from" in first) for first in firsts.values())
    has_sequence = any(isinstance(first, str | list) for first in firsts.values())
    return not isinstance(firsts.get("input_ids"), int) and (has_sequence or not any(is_message))
