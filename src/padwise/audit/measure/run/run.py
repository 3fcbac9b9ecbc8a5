"""All that `--run` measures. A model and its base are never in memory at the same time."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from numpy.typing import NDArray

from padwise.audit.measure.release.loss import LossTask, Scores, choose_task, run_task, scores_of
from padwise.audit.measure.release.merge import MergeGap, measure_merge, outputs_on
from padwise.audit.measure.release.release import Release
from padwise.audit.measure.release.tensors import has_weights, lacks_adapter_weights
from padwise.audit.measure.run.images import run_with_images
from padwise.audit.measure.run.layouts import LayoutResult, run_probe, sample_sentences
from padwise.audit.measure.run.stopping import EncodedReply, Stopping, choose_replies, measure_stopping
from padwise.checkpoint.checkpoint import NO_BASE, Checkpoint
from padwise.checkpoint.damage import damaged_model_weights
from padwise.checkpoint.files import CONFIG
from padwise.checkpoint.heads import Head
from padwise.checkpoint.loading import quiet_transformers
from padwise.checkpoint.spec import TokenSpec
from padwise.records.record import Record

if TYPE_CHECKING:
    from transformers import PreTrainedModel

NOT_RUN = "the model was not run"
NOT_A_NUMBER = "the model's output is not a number"
NOT_APPLICABLE = "it does not apply to this model"
_IS_GGUF = "padwise does not run GGUF files"


@dataclass(frozen=True)
class Run:
    """What `--run` found. Each part is a measurement, or the reason that there is none."""

    probe: Mapping[str, LayoutResult] | str = NOT_RUN
    stopping: Stopping | str = NOT_RUN
    merge: MergeGap | str = NOT_RUN
    scores: Scores | str = NOT_RUN
    images_problem: str = ""  # why the probe has no batches with images, for a model that takes them

    @staticmethod
    def without(reason: str) -> "Run":
        return Run(reason, reason, reason, reason)


def not_run(checkpoint: Checkpoint) -> Run:
    """Say why the model was not run. A report offers `--run` only where the lack of that flag is the reason."""
    return Run.without(_IS_GGUF if checkpoint.gguf else NOT_RUN)


def run_model(checkpoint: Checkpoint, spec: TokenSpec, records: Sequence[Record], release: Release | None) -> Run:
    from padwise.runtime.models import float32_model, stored_dtype

    if reason := _obstacle(checkpoint):
        return Run.without(reason)
    checkpoint.require_runnable()
    architecture = spec.architecture
    can_reply = architecture.is_causal_lm and checkpoint.backend is not None
    replies, is_from_data = choose_replies(checkpoint, spec, records) if can_reply else ([], False)
    is_merge, base_obstacle = (release.is_merge, _obstacle_in_base(release.base)) if release else (False, "")
    rows = min(filter(None, [2**31, spec.embedding_rows, release.base_spec.embedding_rows if release else None]))
    sequences = [ids for ids in (*sample_sentences(checkpoint, spec), *(r.ids for r in replies[:2])) if max(ids) < rows]
    task = (base_obstacle or choose_task(release, spec, records)) if release else NOT_APPLICABLE

    stopping: Stopping | str = NOT_APPLICABLE
    with float32_model(checkpoint, architecture) as model, quiet_transformers():
        if (probe := run_probe(model, checkpoint, spec)) is None:
            return Run.without(NOT_A_NUMBER)
        with_images = run_with_images(model, checkpoint, spec)
        if replies:
            stopping = measure_stopping(model, checkpoint, spec, replies, is_from_data)
        found = outputs_on(model, spec, sequences) if is_merge and not base_obstacle else None
        scored = _scored(model, checkpoint, spec, task) if isinstance(task, LossTask) else None
    del model

    scores: Scores | str = task if isinstance(task, str) else NOT_APPLICABLE
    if release and isinstance(task, LossTask) and scored is not None:
        of_base, base_logprob = _run_base(release, task, replies)
        scores = scores_of(task, scored, of_base, release.base_spec.embedding_rows)
        stopping = replace(stopping, base_logprob=base_logprob) if isinstance(stopping, Stopping) else stopping
    merge: MergeGap | str = base_obstacle if is_merge else NOT_APPLICABLE
    if release and found is not None:
        merge = measure_merge(found, stored_dtype(checkpoint), release.base, release.base_spec, sequences)
    if isinstance(with_images, str):
        return Run(probe, stopping, merge, scores, with_images)
    return Run(probe | with_images, stopping, merge, scores)


def _scored(model: "PreTrainedModel", checkpoint: Checkpoint, spec: TokenSpec, task: LossTask) -> NDArray[Any]:
    """Run the task. `float32_model` loads only a decoder with its head, so any other model's head is loaded here."""
    import torch

    from padwise.runtime.models import load_weights

    if task.objective in ("masked token", "answer") and checkpoint.model is None:
        head = Head.MASKED_LANGUAGE_MODEL if task.objective == "masked token" else Head.LANGUAGE_MODEL
        model = load_weights(checkpoint, spec.architecture, head, torch.float32)[0].eval()
    return run_task(model, checkpoint, task)


def _obstacle(checkpoint: Checkpoint) -> str:
    """Say why the model cannot run, where a finding explains that."""
    for file in (*checkpoint.unreadable.keys() & {CONFIG}, *damaged_model_weights(checkpoint)):
        return f"{file} cannot be read"
    return NO_BASE if checkpoint.base_problem else ""


def _obstacle_in_base(base: Checkpoint) -> str:
    """Say why the base cannot run, or return "" if it can."""
    if base.gguf:
        return _IS_GGUF
    if reason := _obstacle(base):
        return f"in the base, {reason}"
    if base.config is None:
        return f"the base has no {CONFIG} of a model that transformers knows"
    if lacks_adapter_weights(base):
        return "the adapter has no weights"
    return "" if has_weights(base) else "the base has no weights"


def _run_base(release: Release, task: LossTask, replies: Sequence[EncodedReply]) -> tuple[NDArray[Any], float | None]:
    """Return the base's results on the task, and its log-probability of the turn end if it has the replies' tokens."""
    from padwise.runtime.models import float32_model

    base, spec = release.base, release.base_spec
    ids = {each for reply in replies for each in reply.ids}
    has_tokens = all(i < (spec.embedding_rows or 0) and base.text_of(i) == release.model.text_of(i) for i in ids)
    can_reply = replies and has_tokens and spec.architecture.is_causal_lm
    with float32_model(base, spec.architecture) as model, quiet_transformers():
        logprob = measure_stopping(model, base, spec, replies, is_from_data=False).logprob if can_reply else None
        return _scored(model, base, spec, task), logprob
