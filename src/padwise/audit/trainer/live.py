"""What a model in this process and its trainer say of a training run."""

from collections.abc import Sequence
from typing import Any

from padwise.audit.batch.parsed_batch import ParsedBatch
from padwise.audit.batch.training import FrozenRows, TrainerSettings, Training
from padwise.audit.recording.calls import is_adapter
from padwise.audit.recording.rows import frozen_rows
from padwise.audit.recording.settings import settings_of
from padwise.checkpoint.checkpoint import Checkpoint


def live_training(batches: Sequence[ParsedBatch], model: Any, checkpoint: Checkpoint, trainer: Any) -> Training:
    frozen = {name: FrozenRows(**table) for name, table in frozen_rows(model, checkpoint.tokenizer).items()}
    settings = TrainerSettings(**settings_of(trainer)) if trainer else TrainerSettings()
    return Training(batches, settings, frozen, model.config.name_or_path, is_adapter(model))
