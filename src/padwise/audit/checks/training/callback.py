"""`CheckCallback`: the checks of `check_trainer`, on the first batches of a run as they pass."""

import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from transformers import PreTrainedModel, TrainerCallback
from typing_extensions import Unpack

from padwise.audit.checks.training.first_batches import running_sources
from padwise.audit.checks.training.live import has_own_loss, live_training, rerun, trained_model
from padwise.audit.checks.training.reporting import audit_training
from padwise.audit.finding import Finding
from padwise.audit.measure.batch.comparison import Known
from padwise.audit.measure.batch.examined import Execution
from padwise.audit.measure.batch.parsed_batch import ParsedBatch
from padwise.audit.measure.batch.reading import read_recorded, training_task
from padwise.audit.measure.reference.reference import Reference
from padwise.audit.recorder.callers import trainer_on_stack
from padwise.audit.recorder.calls import core_of, has_labels, is_causal, is_training_call, named_inputs, plain_batch
from padwise.audit.recorder.media import is_speech
from padwise.audit.recorder.settings import teaches_preferences, tokenizer_of, trains_on_samples
from padwise.audit.recorder.watching.gradients import loss_from_logits
from padwise.audit.report.report import Report
from padwise.audit.report.text import place_of
from padwise.audit.rules.batch_runner import audit_batches
from padwise.audit.rules.registry import RULES, known_rules
from padwise.audit.rules.rule import Stage
from padwise.batching.collator import Task
from padwise.batching.lengths import require_count
from padwise.checkpoint.reading import read_checkpoint
from padwise.errors import BatchError, PadwiseWarning
from padwise.options import CheckpointOptions, TokenizerSource, with_options
from padwise.wording import listed, printable

# The rules on faults that end up in the weights.
_LEARNED = {
    rule.name
    for rule in RULES
    if rule.stage in (Stage.BATCH, Stage.SPEECH, Stage.TRAINING) and not rule.is_mendable_later
}
_OF_SETTINGS = {rule.name for rule in RULES if rule.stage is Stage.TRAINING}
_OF_DATA = {rule.name for rule in RULES if rule.stage is Stage.DATA} - _LEARNED


@with_options
class CheckCallback(TrainerCallback):  # type: ignore[misc]
    """Checks what the model is given in its first training steps, and raises `BatchError` before it learns a fault.

    It also raises if it cannot see the batches or their labels, unless `unchecked-batch` or `unchecked-labels` is
    ignored. It warns of the other findings: warnings, and errors in the model's settings, such as its stop ids, which
    can be mended afterwards. It keeps a `Report` for each batch in `reports`. The first also covers the settings and
    the model. Trainer shows callbacks no batches, so this hooks the model's forward pass, and lets go after `batches`.

    Args:
        batches: How many batches to check.
        task: What the batch is for: "causal", "generate", "mlm", "seq2seq" or "classify". By default the model's own
            training task.
        ignore: Names of rules to skip.
        tokenizer: A hub id, a path or a loaded tokenizer. By default the trainer's, or else the one beside the model's
            files.
    """

    def __init__(
        self,
        batches: int = 8,
        *,
        task: Task | None = None,
        ignore: Collection[str] = (),
        tokenizer: TokenizerSource | None = None,
        **options: Unpack[CheckpointOptions],
    ) -> None:
        require_count("batches", batches)
        self.batches, self.task, self.ignore = batches, task, known_rules(ignore)
        self.reports: list[Report] = []
        self._tokenizer, self._options = tokenizer, options
        self._hooks = ExitStack()
        self._sources: dict[str, Any] = {}
        self._waiting: list[Callable[[], None]] = []  # the checks of batches whose labels only a backward pass can show
        self._longest, self._has_endings, self._source_rows = 0, False, 0

    def on_train_begin(self, *_: Any, model: PreTrainedModel, processing_class: Any = None, **__: Any) -> None:
        self._hooks.close()
        self.reports, self._waiting, self._longest, self._has_endings = [], [], 0, False
        trainer, model = trainer_on_stack(), trained_model(model)
        tokenizer = self._tokenizer or tokenizer_of(trainer) or getattr(processing_class, "tokenizer", processing_class)
        checkpoint = read_checkpoint(model, tokenizer=tokenizer, **self._options)
        reference = Reference(checkpoint)
        task = self.task or training_task(reference.spec)
        self._sources = running_sources(trainer)  # before the run's own collator has had any row
        self._source_rows = len(self._sources.get("rows", {}).get("rows", ()))

        def inputs_of(args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any] | None:
            inputs = named_inputs(model, args, kwargs)
            is_batch = inputs.get("input_ids") is not None or is_speech(inputs)
            return inputs if model.training and is_batch and is_training_call(model) else None

        def is_whole(inputs: Mapping[str, Any]) -> bool:
            uses_labels = has_labels(inputs) and not has_own_loss(trainer)
            return uses_labels or is_speech(inputs) or task == "classify" or trains_on_samples(trainer)

        def seen_of(inputs: Mapping[str, Any]) -> dict[str, Any]:
            """Run the first batch again with changes, unless that would compile the model again or involve others."""
            arguments = getattr(trainer, "args", None)
            is_alone = arguments and not arguments.torch_compile and max(arguments.world_size, arguments.n_gpu) == 1
            is_first = not self.reports and not self._waiting
            return rerun(model, inputs, checkpoint.tokenizer) if is_first and is_alone else {}

        def check(batch: Mapping[str, Any], seen: Mapping[str, Any]) -> None:
            recorded = {**batch, "seen": {**seen, "is_sampled": trains_on_samples(trainer)}}
            self._check(read_recorded(recorded, reference, task), reference, trainer)

        def before(_: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            if (inputs := inputs_of(args, kwargs)) and is_whole(inputs):
                check(inputs, seen_of(inputs))

        def after(_: Any, args: tuple[Any, ...], kwargs: dict[str, Any], outputs: Any) -> None:
            if (inputs := inputs_of(args, kwargs)) and not is_whole(inputs):
                self._waiting.append(partial(check, _labelled_by_gradient(model, inputs, outputs), seen_of(inputs)))

        uncompiled: Any = torch.compiler.disable  # torch.compile would trace the checks, and fail on their NumPy
        self._hooks.enter_context(model.register_forward_pre_hook(uncompiled(before), with_kwargs=True, prepend=True))
        self._hooks.enter_context(model.register_forward_hook(uncompiled(after), with_kwargs=True))

    def on_pre_optimizer_step(self, *_: Any, **__: Any) -> None:
        waiting, self._waiting = self._waiting, []
        for check in waiting[: self.batches - len(self.reports)]:
            check()
        if not self.reports:
            self._hooks.close()
            if "unchecked-batch" not in self.ignore:
                raise BatchError(
                    "Training was stopped before its first update, since CheckCallback could check nothing: the "
                    "trainer does not call the model with input_ids. Use `padwise dry-run` in its place, or give one "
                    "of the batches to check_batch."
                )

    def on_train_end(self, *_: Any, **__: Any) -> None:
        self._hooks.close()

    def _check(self, batch: ParsedBatch, reference: Reference, trainer: Any) -> None:
        told = {finding.rule for report in self.reports for finding in report.findings if finding.severity != "note"}
        report, in_batch = self._report(batch, reference, trainer)
        self.reports.append(report)
        # A fault in a few other rows of the data set does not stop this batch.
        stopping = (_LEARNED & (in_batch | _OF_SETTINGS)) | {
            each.rule for each in report.findings if each.rule in _OF_DATA and 2 * (each.rows or 0) > self._source_rows
        }
        errors = [each for each in report.findings if each.severity == "error" and each.rule in stopping]
        if errors or len(self.reports) >= self.batches:
            self._hooks.close()
        if errors:
            raise BatchError(_explanation(errors, len(self.reports)))
        for finding in report.findings:
            if finding.severity != "note" and finding.rule not in told:
                warnings.warn("\n".join(_lines(finding)), PadwiseWarning, stacklevel=2)

    def _report(self, batch: ParsedBatch, reference: Reference, trainer: Any) -> tuple[Report, set[str]]:
        """Report on one batch, and name its errors. The first report also covers the data, settings and model."""
        checkpoint = reference.checkpoint
        execution = Execution.of(checkpoint.model)
        self._longest = max([self._longest, *(len(columns) for _, columns in batch.sequences)])
        limit = getattr(getattr(trainer, "args", None), "max_length", None) or self._longest
        has_endings = self._has_endings or teaches_preferences(trainer)
        known = Known(limit, has_endings, is_templated=self._source_rows > 0)
        audit = audit_batches([batch], reference, self.ignore, execution, known)
        in_batch = {fault.rule for fault in audit.faults if fault.severity == "error"}
        self._has_endings = audit.has_endings
        if not self.reports:
            training = live_training([batch], checkpoint.model, checkpoint, trainer)
            sources, self._sources = self._sources, {}
            return audit_training(checkpoint.name, training, reference, execution, self.ignore, sources), in_batch
        return Report(checkpoint.name, reference.spec, *audit.outcome, compared=audit.compared), in_batch


def _labelled_by_gradient(model: Any, inputs: Mapping[str, Any], outputs: Any) -> dict[str, Any]:
    """Copy a batch whose trainer works out the loss itself. The backward pass will add the labels to the copy.

    If the pass goes through the model's own loss, the labels that the model was given stand.
    """
    batch, causal, through_model = plain_batch(inputs), is_causal(core_of(model)), list[bool]()
    named = outputs if isinstance(outputs, Mapping) else {} if has_labels(inputs) else {"logits": outputs[0]}

    def read(gradient: Any) -> None:
        found = {} if through_model else loss_from_logits(gradient, inputs, is_causal=causal)
        batch.update(found if has_labels(found) or not has_labels(inputs) else {})

    for name, hook in (("loss", lambda _: through_model.append(True)), ("logits", read)):
        if isinstance(value := named.get(name), torch.Tensor) and value.requires_grad:
            value.register_hook(hook)
    return batch


def _lines(finding: Finding) -> list[str]:
    places = listed(dict.fromkeys(map(place_of, finding.locations)), most=3)
    drawing = [f"  {line}" for line in finding.drawing]
    where = f" See {places}." if places else ""
    return [printable(f"{finding.rule}: {finding.message}{where}"), *drawing, f"  Fix: {finding.remedy}"]


def _explanation(errors: Sequence[Finding], number: int) -> str:
    lines = [line for finding in errors for line in _lines(finding)]
    advice = f"If this is meant, pass CheckCallback(ignore=[{errors[0].rule!r}])."
    return "\n".join([f"Training was stopped at batch {number}.", *lines, advice])
