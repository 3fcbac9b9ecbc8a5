"""Encode what clients send, off the event loop, and count what the tokenizer does to it."""

import asyncio
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from padwise.encoding.example import Example
from padwise.encoding.record_encoder import Plan, RecordEncoder
from padwise.encoding.tokenizing.lost_text import CharacterFate, unknown_runs
from padwise.encoding.tokenizing.tokens import Tokens
from padwise.errors import PadwiseError
from padwise.records.record import Chat, Single, Text, size_of
from padwise.server.api_error import ApiError
from padwise.server.metrics import Metrics


class Fit(NamedTuple):
    tokens: int | None
    remedy: str | None  # for an input with more; None cuts it


def _too_long(message: str, param: str) -> ApiError:
    return ApiError(message, param=param, code="context_length_exceeded")


class RequestEncoder:
    def __init__(self, encoder: RecordEncoder, metrics: Metrics) -> None:
        self.encoder, self._metrics = encoder, metrics
        self._thread = ThreadPoolExecutor(1)

    async def encode(self, records: Sequence[Single], param: str, fit: Fit | None) -> list[Example]:
        """Refuses the whole request for one bad record. Without `fit` it is not for the model, and is not counted."""
        return await asyncio.get_running_loop().run_in_executor(self._thread, self._encode, records, param, fit)

    async def without_frame(self, text: Text, param: str) -> list[int]:
        """A text's own ids, with no BOS or the like around them."""

        def tokenize() -> list[int]:
            return self.encoder.tokenize([self._plan(text, param)])[0][0].ids

        return await asyncio.get_running_loop().run_in_executor(self._thread, tokenize)

    def _encode(self, records: Sequence[Single], param: str, fit: Fit | None) -> list[Example]:
        names = [f"{param}[{index}]" for index in range(len(records))] if len(records) > 1 else [param]
        context = self.encoder.spec.context_length
        if context and any(isinstance(record, Chat) and len(record.messages) > context for record in records):
            raise _too_long(f"There are more messages than the context's {context:,} tokens. Send fewer.", param)
        plans = [self._plan(record, param) for record in records]
        tokenized = self.encoder.tokenize(plans)
        examples = [self.encoder.assemble(*pair, fit and fit.tokens) for pair in zip(plans, tokenized, strict=True)]
        if fit is None:
            return examples
        for name, record, example in zip(names, records, examples, strict=True):
            if example.truncated and fit.remedy:
                length = len(example.input_ids) + example.truncated
                raise _too_long(f"{name} has {length:,} tokens, and the limit is {fit.tokens:,}. {fit.remedy}", param)
            if not size_of(record) or not example.input_ids:
                raise ApiError(f"There is no text in {name}. Give it some.", param=param)
        for each in zip(plans, tokenized, examples, strict=True):
            self._count(*each)
        return examples

    def _plan(self, record: Single, param: str) -> Plan:
        try:
            plan = self.encoder.plan(record, training=False)
        except PadwiseError as error:
            raise ApiError(f"{param}: {str(error).rstrip('.')}.", param=param) from error
        for left_out in (part for annotated in plan.texts for part in annotated.left_out):
            raise ApiError(
                f"This model's chat template would leave out {left_out}. Send the chat without.", param=param
            )
        return plan

    def _count(self, plan: Plan, tokenized: Sequence[Tokens], example: Example) -> None:
        metrics, pipeline = self._metrics, self.encoder.pipeline
        unknown = 0 if pipeline.unk_id is None else example.input_ids.count(pipeline.unk_id)
        metrics.tokens.labels("in").inc(len(example.input_ids))
        metrics.unk_tokens.labels("in").inc(unknown)
        metrics.inputs_cut.inc(example.truncated > 0)
        for annotated, tokens in zip(plan.texts, tokenized, strict=True):
            content = "".join(annotated.content)
            lost = sum(content.count(each) for each in set(content) if pipeline.fates[each] is CharacterFate.DROPPED)
            if unknown:
                runs = unknown_runs(
                    annotated.text, tokens, pipeline.unk_id, pipeline.backend.id_to_token(pipeline.unk_id)
                )
                lost += sum(len(run) for _, run in runs)
            metrics.characters.inc(len(content))
            metrics.lost_characters.inc(lost)
            metrics.control_text.inc(len(tokens.kept_as_text))
