"""All that `--run` measures. Each model is loaded once, and only one is in memory at a time."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from padwise.audit.probe import LayoutResult, run_probe, sample_sequences
from padwise.audit.release.merge import MergeGap, measure_merge, outputs_on
from padwise.audit.release.release import Release
from padwise.audit.release.stopping import Reply, Stopping, choose_replies, measure_stopping
from padwise.checkpoint.checkpoint import NO_BASE, Checkpoint
from padwise.checkpoint.damage import damaged_model_weights
from padwise.checkpoint.files import CONFIG
from padwise.checkpoint.loading import quiet_transformers
from padwise.checkpoint.spec import TokenSpec
from padwise.records.record import Record

NOT_RUN = "the model was not run"
NOT_A_NUMBER = "the model's output is not a number"
NOT_APPLICABLE = "it does not apply to this model"


@dataclass(frozen=True)
class Run:
    """Each part is a measurement, or the reason that there is none."""

    probe: Mapping[str, LayoutResult] | str = NOT_RUN
    stopping: Stopping | str = NOT_RUN
    merge: MergeGap | str = NOT_RUN


def not_run(checkpoint: Checkpoint) -> Run:
    """A report offers `--run` only where that is the reason."""
    return Run(*["padwise does not run GGUF files"] * 3) if checkpoint.gguf else Run()


def run_model(checkpoint: Checkpoint, spec: TokenSpec, records: Sequence[Record], release: Release | None) -> Run:
    from padwise.runtime.models import float32_model, stored_dtype

    if reason := _obstacle(checkpoint):
        return Run(reason, reason, reason)
    checkpoint.require_runnable()
    architecture = spec.architecture
    can_reply = architecture.kind == "decoder" and architecture.generates and checkpoint.backend is not None
    replies, is_from_data = choose_replies(checkpoint, spec, records) if can_reply else ([], False)
    adapter = release.base if release and release.base.adapter and not checkpoint.adapter else None
    rows = min(filter(None, [2**31, spec.embedding_rows, release.base_spec.embedding_rows if release else None]))
    sequences = [ids for ids in (*sample_sequences(checkpoint, spec), *(r.ids for r in replies[:2])) if max(ids) < rows]

    stopping: Stopping | str = NOT_APPLICABLE
    with float32_model(checkpoint, architecture) as model, quiet_transformers():
        if (probe := run_probe(model, checkpoint, spec)) is None:
            return Run(NOT_A_NUMBER, NOT_A_NUMBER, NOT_A_NUMBER)
        if replies:
            stopping = measure_stopping(model, checkpoint, spec, replies, is_from_data)
        found = outputs_on(model, spec, sequences) if adapter and not _obstacle(adapter) else None
    del model

    merge: MergeGap | str = (adapter and _obstacle(adapter)) or NOT_APPLICABLE
    if release and isinstance(stopping, Stopping):
        stopping = replace(stopping, base_logprob=_base_logprob(release, replies))
    if release and found is not None:
        merge = measure_merge(found, stored_dtype(checkpoint), release.base, release.base_spec, sequences)
    return Run(probe, stopping, merge)


def _obstacle(checkpoint: Checkpoint) -> str:
    """Why it cannot run, where a finding explains that."""
    for file in (*checkpoint.unreadable.keys() & {CONFIG}, *damaged_model_weights(checkpoint)):
        return f"{file} cannot be read"
    return NO_BASE if checkpoint.base_problem else ""


def _base_logprob(release: Release, replies: Sequence[Reply]) -> float | None:
    """On the same ids. None if the base cannot run, or lacks any of those tokens."""
    from padwise.runtime.models import float32_model

    base, spec = release.base, release.base_spec
    ids = {each for reply in replies for each in reply.ids}
    has_tokens = max(ids) < (spec.embedding_rows or 0) and all(base.text_of(i) == release.model.text_of(i) for i in ids)
    can_run = base.config is not None and base.embeddings is not None and not _obstacle(base)
    if not has_tokens or not can_run or spec.architecture.kind != "decoder" or not spec.architecture.generates:
        return None
    with float32_model(base, spec.architecture) as model, quiet_transformers():
        return measure_stopping(model, base, spec, replies, is_from_data=False).logprob
