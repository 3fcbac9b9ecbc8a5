"""From what the user gives to the windows that score it."""

from typing import Any

from padwise.batch_keys import IGNORE_INDEX
from padwise.encoding.example import Example
from padwise.encoding.record_encoder import Form, Plan, RecordEncoder
from padwise.errors import RecordError
from padwise.records.record import Exchange, Record, Single, Text, is_text_pair
from padwise.runtime.generation.prompts import as_record
from padwise.runtime.scoring.windows import ScoringWindow, windows_of


def record_of(item: Any) -> Record:
    return Text(*item) if is_text_pair(item) else as_record(item)


def encode(encoder: RecordEncoder, record: Single, length: int, stride: int) -> list[ScoringWindow]:
    """Return the windows that score a record. Raises `RecordError` if it cannot be scored."""
    if isinstance(record, Exchange) and record.answer is None:
        raise RecordError("it is a prompt with no answer to score. Name the answer's column")
    if encoder.spec.architecture.kind != "decoder":
        return [_translation(encoder, record)]
    plans = _plans(encoder, record)
    for text in (text for plan in plans for text in plan.texts):
        text.require_whole()
    windows: list[ScoringWindow] = []
    for plan, tokens in zip(plans, encoder.tokenize(plans), strict=True):
        example = encoder.assemble(plan, tokens)
        encoder.require_embeddings(example.input_ids)
        ids, targets = example.input_ids, _targets(plan, example)
        is_continuation = any(text.trained is not None for text in plan.texts)
        if targets[:1] == [0] and is_continuation and (start := encoder.spec.bos or encoder.spec.eos):
            ids, targets = [start.id, *ids], [each + 1 for each in targets]  # its context is empty
        windows += windows_of(ids, [each for each in targets if each], length, stride, encoder.frame.prefix)
    if not windows:
        raise RecordError("it has no token to score. Give a continuation, an assistant's turn, or a longer text")
    return windows


def _plans(encoder: RecordEncoder, record: Single) -> list[Plan]:
    if isinstance(record, Text) and record.pair is not None:
        whole = encoder.plan(Text(record.text + record.pair)).texts[0]
        continuation = ((len(record.text), len(whole.text)),) if record.pair else ()
        return [Plan(Form.PASSAGE, (whole._replace(trained=continuation),))]
    plans = encoder.training_plans(record)
    return [plan._replace(form=Form.PASSAGE) if plan.form is Form.DOCUMENT else plan for plan in plans]


def _targets(plan: Plan, example: Example) -> list[int]:
    if example.labels is None:
        return list(range(len(example.input_ids))) if plan.ready else []
    targets = [index for index, label in enumerate(example.labels) if label != IGNORE_INDEX]
    if any(example.labels[index] != example.input_ids[index] for index in targets):
        raise RecordError("its labels differ from its input_ids. Give labels that are not shifted")
    return targets


def _translation(encoder: RecordEncoder, record: Single) -> ScoringWindow:
    plan = encoder.plan(record)
    if isinstance(record, Text) and record.pair is not None:  # which gets no template
        plan = plan._replace(form=Form.TRANSLATION)
    for text in plan.texts:
        text.require_whole()
    example = encoder.example(plan)
    labels = [each for each in example.labels or () if each != IGNORE_INDEX]
    if plan.form not in (Form.TRANSLATION, Form.CHAT, Form.READY) or not labels:
        raise RecordError("an encoder-decoder scores an answer to an input. Give it a pair")
    encoder.require_embeddings([*example.input_ids, *labels])
    longest, context = max(len(example.input_ids), len(labels)), encoder.spec.context_length
    if context and longest > context:
        raise RecordError(f"it has {longest:,} tokens, and the context is {context:,}. Shorten it")
    return ScoringWindow(labels, list(range(len(labels))), example.input_ids)
