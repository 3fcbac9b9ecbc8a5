"""What a model in this process and its trainer say of a training run."""

from collections.abc import Mapping, Sequence
from typing import Any

from padwise.audit.checks.training.reporting import ROWS
from padwise.audit.measure.batch.parsed_batch import ParsedBatch
from padwise.audit.measure.training import FrozenRows, TrainerSettings, Training
from padwise.audit.recorder.calls import core_of, is_adapter
from padwise.audit.recorder.media import is_speech
from padwise.audit.recorder.settings import settings_of
from padwise.audit.recorder.watching.padded_sound import measure_padding
from padwise.audit.recorder.watching.reruns import ending_ids, rerun_of, tokens_to_change
from padwise.audit.recorder.watching.rows import frozen_rows, sample_row
from padwise.checkpoint.checkpoint import Checkpoint


def live_training(batches: Sequence[ParsedBatch], model: Any, checkpoint: Checkpoint, trainer: Any) -> Training:
    frozen = {name: FrozenRows(**table) for name, table in frozen_rows(model, checkpoint.tokenizer).items()}
    settings = TrainerSettings(**settings_of(trainer, ROWS)) if trainer else TrainerSettings()
    origin = core_of(model).config.name_or_path
    return Training(batches, settings, frozen, origin, is_adapter(model), sample_row=sample_row(model))


def rerun(model: Any, inputs: Mapping[str, Any], tokenizer: Any) -> dict[str, Any]:
    """Measure what the model's results depend on. Give that as the recorder notes it beside a batch."""
    if is_speech(inputs):
        return {"padding": measure_padding(model, inputs)}
    if inputs["input_ids"].ndim != 2:
        return {}
    return {"reruns": rerun_of(model, inputs).measure(tokens_to_change(inputs, ending_ids(tokenizer)))}


def trained_model(model: Any) -> Any:
    """Give the model that is trained inside a module of the user's own. Any other model is returned as it is."""
    models = [each for each in model.modules() if hasattr(each, "config") and hasattr(each, "can_generate")]
    trained = (each for each in models if any(weight.requires_grad for weight in each.parameters()))
    return next(trained, models[0] if models else model)


def has_own_loss(trainer: Any) -> bool:
    """Say whether the user replaced `compute_loss`, which may then ignore the model's own loss."""
    return trainer is not None and not str(trainer.compute_loss.__module__).startswith(("transformers.", "trl."))
