"""`CheckCallback`: `check_batch` on the first batches of a Trainer run."""

import warnings
from collections.abc import Collection
from typing import Any

from transformers import PreTrainedModel, TrainerCallback

from padwise.audit.batch.reading import training_task
from padwise.audit.check_batch import check_batch
from padwise.audit.report.report import Report
from padwise.audit.rules.registry import require_known
from padwise.batching.collator import Task
from padwise.batching.lengths import require_count
from padwise.checkpoint.checkpoint import Checkpoint
from padwise.checkpoint.reading import read_checkpoint
from padwise.checkpoint.spec import build_spec
from padwise.errors import BatchError, PadwiseWarning
from padwise.sources import TokenizerSource
from padwise.wording import listed, printable

_BOUNDARIES_LOST = (
    "Training was stopped.\n"
    "packing-leaks: The data set's rows are packed, and the collator dropped their boundaries, "
    "so each sequence would see those before it in its row.\n"
    "  Fix: Give SFTTrainer padding_free=True, or batch with padwise.Collator.\n"
    "If this is meant, pass CheckCallback(ignore=['packing-leaks'])."
)


class CheckCallback(TrainerCallback):  # type: ignore[misc]
    """Checks what the model is given in its first training steps, and raises `BatchError` before it learns a fault.

    Trainer shows callbacks no batches, so this hooks the model's forward pass, and lets go after `batches` of them.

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
    ) -> None:
        require_count("batches", batches)
        self.batches, self.task, self.ignore = batches, task, [ignore] if isinstance(ignore, str) else list(ignore)
        require_known(self.ignore)
        self.reports: list[Report] = []
        self._tokenizer = tokenizer
        self._hook: Any = None

    def on_train_begin(
        self, *_: Any, model: PreTrainedModel, processing_class: Any = None, train_dataloader: object = None, **__: Any
    ) -> None:
        self._let_go()
        self.reports = []
        tokenizer = self._tokenizer or getattr(processing_class, "tokenizer", processing_class)
        checkpoint = read_checkpoint(model, tokenizer=tokenizer)
        needs_boundaries = "packing-leaks" not in self.ignore and _has_packed_rows(train_dataloader)

        def hook(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            batch = {"input_ids": args[0], **kwargs} if args else kwargs
            if module.training and batch.get("input_ids") is not None:
                if needs_boundaries and not _has_boundaries(batch):
                    self._let_go()
                    raise BatchError(_BOUNDARIES_LOST)
                self._check(batch, checkpoint)

        self._hook = model.register_forward_pre_hook(hook, with_kwargs=True, prepend=True)

    def on_step_end(self, *_: Any, **__: Any) -> None:
        if self._hook and not self.reports:
            self._let_go()
            _warn("checked nothing: this trainer does not call the model with input_ids")

    def on_train_end(self, *_: Any, **__: Any) -> None:
        self._let_go()

    def _check(self, batch: dict[str, Any], checkpoint: Checkpoint) -> None:
        task = self.task or training_task(build_spec(checkpoint))
        report = check_batch(batch, checkpoint, task, ignore=self.ignore)
        if not self.reports and task != "classify" and batch.get("labels") is None:
            _warn("cannot check the labels: this trainer keeps them from the model. Call check_batch on a batch")
        self.reports.append(report)
        if not report.ok or len(self.reports) >= self.batches:
            self._let_go()
        if not report.ok:
            raise BatchError(_explanation(report, len(self.reports)))

    def _let_go(self) -> None:
        if self._hook:
            self._hook.remove()
        self._hook = None


def _has_packed_rows(loader: object) -> bool:
    """Going by its first rows. A stream is left alone, since reading it could use it up."""
    dataset: Any = getattr(loader, "dataset", None)
    columns = {"seq_lengths", "seq_idx"}.intersection(getattr(dataset, "column_names", None) or ())
    if not columns or not hasattr(dataset, "__len__"):
        return False
    rows = dataset[:100]
    is_numbered = any(len({int(number) for number in row if number >= 0}) > 1 for row in rows.get("seq_idx", ()))
    return is_numbered or any(len(lengths) > 1 for lengths in rows.get("seq_lengths", ()))


def _has_boundaries(batch: dict[str, Any]) -> bool:
    mask = batch.get("attention_mask")
    is_in_mask = mask is not None and (mask.ndim > 2 or mask.max() > 1)
    return is_in_mask or any(batch.get(key) is not None for key in ("position_ids", "cu_seq_lens_q", "seq_idx"))


def _warn(problem: str) -> None:
    warnings.warn(f"CheckCallback {problem}.", PadwiseWarning, stacklevel=2)


def _explanation(report: Report, number: int) -> str:
    lines = [f"Training was stopped at batch {number}."]
    for finding in report.findings:
        places = listed((location.excerpt for location in finding.locations), most=3)
        lines += [f"{finding.rule}: {printable(finding.message)} See {places}.", f"  Fix: {finding.remedy}"]
    return "\n".join([*lines, f"If this is meant, pass CheckCallback(ignore=[{report.findings[0].rule!r}])."])
