"""`check_batch`: apply the batch rules to what any collator made."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any, get_args

from typing_extensions import Unpack

from padwise.audit.measure.batch.examined import Execution
from padwise.audit.measure.batch.observed import Observed
from padwise.audit.measure.batch.reading import read_batch
from padwise.audit.measure.reference.reference import Reference
from padwise.audit.report.report import Report
from padwise.audit.rules.batch_runner import audit_batches
from padwise.audit.rules.registry import known_rules
from padwise.batching.collator import Task
from padwise.checkpoint.conventions import Conventions
from padwise.checkpoint.reading import ModelSource, read_checkpoint
from padwise.errors import require_one_of, require_torch
from padwise.options import ModelOptions, with_options


@with_options
def check_batch(
    batch: Mapping[str, Any],
    model: ModelSource,
    task: Task | None = None,
    *,
    run: bool = False,
    ignore: Collection[str] = (),
    conventions: Conventions | None = None,
    **options: Unpack[ModelOptions],
) -> Report:
    """Find what would go wrong, without an error, in `model(**batch)`.

    >>> batch = {"input_ids": [[15496, 0, 50256]], "attention_mask": [[1, 1, 1]], "labels": [[15496, 0, -100]]}
    >>> [finding.rule for finding in check_batch(batch, "openai-community/gpt2").findings]
    ['eos-not-trained']

    Args:
        batch: Any collator's output: tensors, arrays or lists, under the names that the model takes. A batch of
            speech has `input_features` or `input_values` in place of `input_ids`.
        model: A hub id, a path, or a loaded transformers model. For a packed batch pass the loaded model, since a name
            does not say which attention it runs.
        task: What the batch is for: "causal", "generate", "mlm", "seq2seq" or "classify". A batch with labels is taken
            to train the model's own task. With neither, the rules that need one are skipped.
        run: Also run the batch, and each sequence alone, and compare what the model's head reads. Also measure
            whether a result depends on a later token, a pad or another sequence. Needs torch.
        ignore: Names of rules to skip.
        conventions: How the model takes positions and labels, for one that is not a transformers class.
    """
    ignore = known_rules(ignore)
    require_one_of("task", task, (*get_args(Task), None))
    checkpoint = read_checkpoint(model, conventions=conventions, **options)
    reference = Reference(checkpoint)
    parsed = read_batch(batch, reference, task, may_be_for_megatron=checkpoint.model is None and not run)
    execution = Execution.of(checkpoint.model)
    audit = audit_batches([parsed], reference, ignore, execution)
    if run and all(fault.rule != "id-out-of-range" for fault in audit.faults):  # on a GPU, that ends the process
        require_torch()
        from padwise.audit.measure.batch.alone import run_alone, run_padded_sound

        checkpoint = checkpoint.with_weights() if checkpoint.model is None else checkpoint
        alone = None
        if parsed.speech:
            padding = run_padded_sound(batch, checkpoint, reference.spec)
            parsed = replace(parsed, speech=replace(parsed.speech, padding=padding))
        else:
            alone = run_alone(batch, parsed.whole or parsed, checkpoint, reference.spec)
            parsed = replace(parsed, observed=(observed := Observed(reruns=alone.reruns)))
            parsed = replace(parsed, whole=parsed.whole and replace(parsed.whole, observed=observed))
        audit = audit_batches([parsed], reference, ignore, execution, alone=alone)
    return Report(checkpoint.name, reference.spec, *audit.outcome, compared=audit.compared)
