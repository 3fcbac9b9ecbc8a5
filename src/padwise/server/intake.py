"""Encode what clients send, off the event loop, and count what the tokenizer does to it."""

import asyncio
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from padwise.encoding.encoder import Encoder, Plan
from padwise.encoding.example import Example
from padwise.encoding.loss import Fate, unknown_runs
from padwise.encoding.tokens import Tokens
from padwise.errors import PadwiseError
from padwise.records.record import Single, size_of
from padwise.server.metrics import Metrics
from padwise.server.refusal import Refusal


class Intake:
    def __init__(self, encoder: Encoder, metrics: Metrics) -> None:
        self.encoder, self._metrics = encoder, metrics
        self._thread = ThreadPoolExecutor(1)

    async def encode(
        self, records: Sequence[Single], param: str, *, limit: int | None = None, cut: bool = False, count: bool = True
    ) -> list[Example]:
        """Refuses the whole request for one bad record, and for one longer than `limit` unless it may be `cut`."""

        def work() -> list[Example]:
            plans = [self._plan(record, param) for record in records]
            tokenized = self.encoder.tokenize(plans)
            examples = [self.encoder.assemble(*pair, limit) for pair in zip(plans, tokenized, strict=True)]
            for index, example in enumerate(examples):
                where = f"{param}[{index}]" if len(examples) > 1 else param
                if example.truncated and not cut:
                    length = len(example.input_ids) + example.truncated
                    message = f"{where} has {length:,} tokens, and the limit is {limit:,}. Shorten it, or set truncate."
                    raise Refusal(message, param=param, code="context_length_exceeded")
                if count and not (size_of(records[index]) and example.input_ids):
                    raise Refusal(f"{where} is empty. Give it some text.", param=param)
            for each in zip(plans, tokenized, examples, strict=True) if count else ():
                self._count(*each)
            return examples

        return await asyncio.get_running_loop().run_in_executor(self._thread, work)

    def _plan(self, record: Single, param: str) -> Plan:
        try:
            plan = self.encoder.plan(record, training=False)
        except PadwiseError as error:
            raise Refusal(f"{param}: {str(error).rstrip('.')}.", param=param) from error
        for left_out in (part for draft in plan.drafts for part in draft.left_out):
            raise Refusal(f"This model's chat template would leave out {left_out}. Send the chat without.", param=param)
        return plan

    def _count(self, plan: Plan, tokenized: Sequence[Tokens], example: Example) -> None:
        metrics, pipeline = self._metrics, self.encoder.pipeline
        unknown = 0 if pipeline.unk_id is None else example.input_ids.count(pipeline.unk_id)
        metrics.tokens.labels("in").inc(len(example.input_ids))
        metrics.unk_tokens.labels("in").inc(unknown)
        metrics.inputs_cut.inc(example.truncated > 0)
        for draft, tokens in zip(plan.drafts, tokenized, strict=True):
            content = "".join(draft.content)
            lost = sum(content.count(each) for each in set(content) if pipeline.fates[each] is Fate.DROPPED)
            if unknown:
                runs = unknown_runs(draft.text, tokens, pipeline.unk_id, pipeline.backend.id_to_token(pipeline.unk_id))
                lost += sum(len(run) for _, run in runs)
            metrics.characters.inc(len(content))
            metrics.lost_characters.inc(lost)
            metrics.control_text.inc(len(tokens.kept_as_text))
