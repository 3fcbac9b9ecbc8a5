"""Score a model and its base on the same sequences: by their loss, or without a language head by their outputs."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from numpy.typing import NDArray

from padwise.audit.measure.release.release import Release
from padwise.audit.measure.samples import REPLIES
from padwise.batch_keys import IGNORE_INDEX
from padwise.checkpoint.checkpoint import Checkpoint, inside_wrappers
from padwise.checkpoint.heads import Head
from padwise.checkpoint.spec import TokenSpec
from padwise.encoding.example import Example
from padwise.encoding.record_encoder import RecordEncoder
from padwise.encoding.sample_texts import SENTENCES
from padwise.errors import ModelError, RecordError, first_line
from padwise.messages.message import text_of
from padwise.records.record import Chat, Exchange, Group, Preference, Record, Single, Text, sequences_of
from padwise.wording import count

if TYPE_CHECKING:
    from transformers import PreTrainedModel

Objective = Literal["next token", "masked token", "answer", "hidden states"]

_MOST_SEQUENCES = 24
_MOST_TOKENS = 512
_MASKED_EVERY = 5


@dataclass(frozen=True)
class LossTask:
    """What both models are run on."""

    objective: Objective
    examples: tuple[Example, ...]
    is_from_data: bool
    is_imitated: bool  # the rows are ones that supervised training makes likelier, and not ranked or sampled answers
    mask_id: int | None


@dataclass(frozen=True)
class Scores:
    objective: Objective
    sequences: int
    is_from_data: bool
    is_imitated: bool
    loss: float | None = None  # the mean for each token, in nats
    base_loss: float | None = None
    chance: float | None = None  # the loss of a model that knows nothing
    distance: float | None = None  # of the hidden states, as a share of the norm of the base's

    @property
    def extent(self) -> str:
        if self.is_from_data:
            return f"{count(self.sequences, 'sequence')} from the data"
        return count(self.sequences, "built-in sample")

    @property
    def in_short(self) -> str:
        if self.distance is not None:
            return f"On {self.extent}, its hidden states are {self.distance:.1%} from the base's."
        return f"On {self.extent}, its loss is {self.loss:.2f}, and the base's {self.base_loss:.2f}."


def choose_task(release: Release, spec: TokenSpec, records: Sequence[Record]) -> LossTask | str:
    """Choose the first rows whose ids mean the same to both models, or built-in samples; or say why there are none."""
    model, base = release.model, release.base
    if model.backend is None or base.backend is None:
        return "a tokenizer cannot be read"
    specs = (spec, release.base_spec)
    objective = _objective(*specs)
    limit = min(each.context_length or _MOST_TOKENS for each in specs)
    rows = min(each.embedding_rows or 2**31 for each in specs)
    encoder = RecordEncoder(model, spec)

    def encoded(record: Single) -> Example | None:
        try:
            plan = encoder.plan(record)
        except RecordError:  # `bad-record` reports it, and the row's text is tried next
            return None
        example = encoder.example(plan, min(limit, _MOST_TOKENS))
        labels = [label for label in example.labels or () if label != IGNORE_INDEX]
        is_shared = all(i < rows and model.text_of(i) == base.text_of(i) for i in {*example.input_ids, *labels})
        is_scored = len(labels) > 1 or objective in ("masked token", "hidden states") or example.labels is None
        return example if is_shared and is_scored and len(example.input_ids) > 2 else None

    def examples(records: Iterable[Record]) -> Iterator[Example]:
        for record in (sequences_of(each)[0] for each in records):
            if not getattr(record, "is_rejected", False):
                yield from islice(filter(None, map(encoded, _forms(record))), 1)

    mask_id = spec.mask.id if spec.mask else None
    if of_data := tuple(islice(examples(records), _MOST_SEQUENCES)):
        is_ranked = any(isinstance(each, Preference | Group) or getattr(each, "is_rejected", False) for each in records)
        is_prompt = all(each.labels is None for each in of_data) and objective != "masked token"
        return LossTask(objective, of_data, True, not (is_ranked or is_prompt), mask_id)
    if built_in := tuple(examples([*map(Text, SENTENCES), *(Exchange(*each) for each in REPLIES)])):
        return LossTask(objective, built_in, False, False, mask_id)
    return "no text has ids that mean the same to both"


def _forms(record: Single) -> Iterator[Single]:
    """Yield the record, and then its words alone, for a base that lacks the markers of the model's template."""
    yield record
    if isinstance(record, Chat):
        yield Text("\n\n".join(filter(None, map(text_of, record.messages))))
    elif isinstance(record, Exchange):
        yield Text("\n\n".join(filter(None, (record.prompt, record.answer))))


def _objective(*specs: TokenSpec) -> Objective:
    architectures = [spec.architecture for spec in specs]
    kinds = {each.kind for each in architectures}
    if all(each.generates for each in architectures) and kinds in ({"decoder"}, {"encoder-decoder"}):
        return "next token" if kinds == {"decoder"} else "answer"
    if all(spec.architecture.head is Head.MASKED_LANGUAGE_MODEL and spec.mask for spec in specs):
        return "masked token"
    return "hidden states"


def run_task(model: "PreTrainedModel", checkpoint: Checkpoint, task: LossTask) -> NDArray[Any]:
    """Return each scored token's loss, or each token's hidden state. For masked tokens the model must have its head."""
    import torch

    core = inside_wrappers(model)  # PEFT puts its adapters inside the model that it wraps
    try:
        with torch.no_grad():
            return np.concatenate([_run(core, example, task).float().cpu().numpy() for example in task.examples])
    except Exception as error:  # whatever the model's code raises
        raise ModelError(
            f"{checkpoint.name}: does not run on text ({first_line(error)}). Leave out --run or --verify."
        ) from error


def _run(model: "PreTrainedModel", example: Example, task: LossTask) -> Any:
    import torch

    ids, labels = (
        torch.tensor([each], device=model.device) for each in (example.input_ids, example.labels or example.input_ids)
    )
    if task.objective == "hidden states":
        is_two_part = hasattr(model.base_model, "decoder") and hasattr(model.base_model, "encoder")
        return (model.get_encoder() if is_two_part else model.base_model)(input_ids=ids)[0][0]
    if task.objective == "next token":
        logits, labels = model(input_ids=ids).logits[:, :-1], labels[:, 1:]
    elif task.objective == "answer":
        logits = model(input_ids=ids, labels=labels).logits
    else:  # a row for each way of masking, so that every token inside the frame is masked once
        places = torch.arange(ids.shape[1], device=model.device)
        is_masked = places % _MASKED_EVERY == torch.arange(_MASKED_EVERY, device=model.device)[:, None]
        is_masked[:, [0, -1]] = False
        assert task.mask_id is not None
        rows = [model(input_ids=ids.masked_fill(each, task.mask_id)).logits[0, each] for each in is_masked]
        logits, labels = torch.cat(rows), torch.cat([ids[0, each] for each in is_masked])
    is_scored = labels != IGNORE_INDEX
    return torch.nn.functional.cross_entropy(logits[is_scored], labels[is_scored], reduction="none")


def scores_of(task: LossTask, found: NDArray[Any], of_base: NDArray[Any], rows: int | None) -> Scores | str:
    """Hold what `run_task` gave for the model against what it gave for the base, which has `rows` embedding rows."""
    if not np.isfinite(of_base).all():
        return "the base's output is not a number"
    if not np.isfinite(found).all():
        return "the model's output is not a number"
    extent = (task.objective, len(task.examples), task.is_from_data, task.is_imitated)
    if task.objective != "hidden states":
        return Scores(*extent, float(found.mean()), float(of_base.mean()), float(np.log(rows or 2)))
    if found.shape != of_base.shape:
        return "the two have no language head in common, and their hidden states differ in width"
    return Scores(*extent, distance=float(np.linalg.norm(found - of_base) / max(float(np.linalg.norm(of_base)), 1e-30)))
