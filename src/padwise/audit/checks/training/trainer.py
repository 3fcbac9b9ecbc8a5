"""`check_trainer`: check a trainer's first batches and its settings, before it trains."""

import copy
from collections.abc import Collection
from dataclasses import replace
from typing import Any

from transformers import PreTrainedModel, Trainer
from transformers.trainer_utils import align_special_tokens
from typing_extensions import Unpack

from padwise.audit.checks.training.first_batches import first_batches
from padwise.audit.checks.training.live import live_training, trained_model
from padwise.audit.checks.training.reporting import audit_training
from padwise.audit.measure.batch.examined import Execution
from padwise.audit.measure.batch.reading import read_recorded, training_task
from padwise.audit.measure.reference.reference import Reference
from padwise.audit.recorder.calls import core_of
from padwise.audit.recorder.settings import tokenizer_of, trains_on_samples
from padwise.audit.report.report import Report
from padwise.audit.rules.registry import known_rules
from padwise.batching.lengths import require_count
from padwise.checkpoint.loading import quiet_transformers
from padwise.checkpoint.reading import read_checkpoint
from padwise.errors import PadwiseError
from padwise.options import CheckpointOptions, TokenizerSource, with_options
from padwise.transformers_compat import uses_gradient_checkpointing


@with_options
def check_trainer(
    trainer: Trainer,
    batches: int = 8,
    *,
    ignore: Collection[str] = (),
    tokenizer: TokenizerSource | None = None,
    **options: Unpack[CheckpointOptions],
) -> Report:
    """Find what would go wrong, without an error, in `trainer.train()`: in its batches, its settings and its model.

    It changes no weight, no random state and no order of the data.

    Args:
        trainer: A `Trainer`, or TRL's for SFT, DPO, KTO, rewards or GRPO. Under GRPO, the prompts are checked.
        batches: How many batches to check.
        ignore: Names of rules to skip.
        tokenizer: A hub id, a path or a loaded tokenizer. By default the trainer's, or its collator's, or else the one
            beside the model's files.
    """
    ignore = known_rules(ignore)
    require_count("batches", batches)
    if not isinstance(trainer, Trainer):
        raise PadwiseError(
            f"check_trainer takes a Trainer, not {type(trainer).__name__}. For a loop of your own, use check_batch."
        )
    if not any(isinstance(module, PreTrainedModel) for module in trainer.model.modules()):
        raise PadwiseError("The trainer's model holds no transformers model. Give one of its batches to check_batch.")
    checkpoint = read_checkpoint(model := _as_trained(trainer), tokenizer=tokenizer or tokenizer_of(trainer), **options)
    reference = Reference(checkpoint)
    task = "generate" if trains_on_samples(trainer) else training_task(reference.spec)
    recorded, sources = first_batches(trainer, batches)
    parsed = [
        read_recorded(batch | {"seen": batch.get("seen", {}) | {"is_sampled": False}}, reference, task)
        for batch in recorded
    ]
    if not parsed:
        raise PadwiseError(
            "The trainer's train_dataset gives no batch. Its rows may all have been filtered out for their length."
        )
    execution = replace(
        Execution.of(trained := trained_model(trainer.model)),
        is_checkpointing=trainer.args.gradient_checkpointing or uses_gradient_checkpointing(model),
    )
    training = live_training(parsed, trained, checkpoint, trainer)
    return audit_training(checkpoint.name, training, reference, execution, ignore, sources)


def _as_trained(trainer: Trainer) -> Any:
    """Return the model with copies of its configs, which hold the tokenizer's ids as they will after `train`."""
    model = copy.copy(core_of(trained_model(trainer.model)))
    model.config = copy.deepcopy(model.config)
    model.generation_config = copy.deepcopy(getattr(model, "generation_config", None))
    if hasattr(getattr(trainer.processing_class, "tokenizer", trainer.processing_class), "eos_token_id"):
        with quiet_transformers():
            align_special_tokens(model, trainer.processing_class)
    return model
