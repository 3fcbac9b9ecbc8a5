"""Give transformers' Trainer what it has no argument for: a batch sampler, and more figures in its logs."""

from dataclasses import asdict
from functools import partial
from typing import Any

from torch.utils.data import DataLoader
from transformers import Trainer, TrainerCallback, TrainerState, TrainingArguments

from padwise.batching.sampler import TokenBudgetSampler
from padwise.errors import PadwiseError
from padwise.runtime.unpad.switch import savings


def use_sampler(trainer: Trainer, sampler: TokenBudgetSampler) -> None:
    """Make a Trainer or SFTTrainer train on the sampler's batches, in place of `per_device_train_batch_size` rows.

    Args:
        trainer: The trainer, before `train` is called.
        sampler: A sampler over the lengths of the trainer's training set.
    """
    dataset = trainer.train_dataset
    if not hasattr(dataset, "__len__") or len(dataset) != len(sampler.lengths):
        raise PadwiseError(
            f"The sampler has {len(sampler.lengths):,} lengths, and the trainer another number of rows. "
            "Take the lengths from trainer.train_dataset, which cannot be a stream."
        )
    trainer.get_train_dataloader = partial(_loader, trainer, sampler)
    trainer.add_callback(_FollowEpochs(sampler))


class _FollowEpochs(TrainerCallback):  # type: ignore[misc]
    """A callback that sets the sampler's epoch, which early Trainers miss in the epoch in which they resume."""

    def __init__(self, sampler: TokenBudgetSampler) -> None:
        self._sampler = sampler

    def on_epoch_begin(self, _: TrainingArguments, state: TrainerState, *__: object, **___: object) -> None:
        self._sampler.set_epoch(int(state.epoch or 0))


def _loader(trainer: Trainer, sampler: TokenBudgetSampler) -> DataLoader[Any]:
    """Rebuild Trainer's loader with our batches. It is not given to accelerate, which would share them out again."""
    usual = type(trainer).get_train_dataloader(trainer)
    kept = ("collate_fn", "num_workers", "pin_memory", "persistent_workers", "prefetch_factor", "worker_init_fn")
    return DataLoader(usual.dataset, batch_sampler=sampler, **{name: getattr(usual, name) for name in kept})


def log_savings(trainer: Trainer) -> None:
    """Add `unpad/slots`, `unpad/real_tokens` and `unpad/computed_tokens` to each of a trainer's logs.

    They are this process's totals, as `padwise.savings` gives them.

    Args:
        trainer: Trainer or one of TRL's, whose model has been through `padwise.unpad`.
    """
    savings(trainer.model)
    # First, since the callbacks that report to TensorBoard and the like take each log as they find it.
    trainer.callback_handler.callbacks.insert(0, _LogSavings())


class _LogSavings(TrainerCallback):  # type: ignore[misc]
    def on_log(
        self, _: TrainingArguments, state: TrainerState, *__: object, model: object, logs: dict[str, Any], **___: object
    ) -> None:
        counts = {f"unpad/{name}": count for name, count in asdict(savings(model)).items()}
        logs.update(counts)
        state.log_history[-1].update(counts)  # which already has its own copy
