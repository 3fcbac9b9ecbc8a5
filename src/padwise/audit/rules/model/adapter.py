"""Rules on a PEFT adapter beside its base."""

import re
from collections.abc import Iterator

from padwise.audit.finding import Location
from padwise.audit.measure.model.untrained import surely, untrained_outputs, untrained_tokens
from padwise.audit.rules.model.weights import named, used_tokens
from padwise.audit.rules.rule import Problem, Stage, rule
from padwise.audit.rules.subject import Skip, Subject
from padwise.checkpoint.checkpoint import Checkpoint
from padwise.checkpoint.files import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from padwise.checkpoint.lora_setting import lora_setting
from padwise.checkpoint.settings import config_setting, ids_in
from padwise.checkpoint.stops import ending_ids
from padwise.checkpoint.weights.adapter import Adapter
from padwise.checkpoint.weights.shards import damaged_weights, stored_tables, weight_files

_WRAPPER = re.compile(r"(^|(?<=^base_model\.model\.))module\.|\b_orig_mod\.")  # DDP's and torch.compile's
_LORA_MATRIX = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_([AB])\.weight")
_RIGHT_BASE = "Name the base that it was trained on, with --base and when you load it."


def _base_rows(checkpoint: Checkpoint) -> int | None:
    return next(iter(ids_in(config_setting(checkpoint, "vocab_size"))), None)


@rule("adapter-freezes-token", Stage.WEIGHTS, "warning")
def adapter_freezes_token(subject: Subject) -> Iterator[Problem]:
    """A LoRA adapter needs new or untrained embedding rows, but does not train them.

    LoRA leaves the embeddings frozen. The model then never learns to write its new turn end, and rows that were added
    for training get new random values each time that the adapter is loaded. Where the output head is not tied, a turn
    end needs its row trained there too.
    """
    checkpoint = subject.checkpoint
    if (adapter := checkpoint.adapter) is None:
        return
    subject.require_base()
    base, rows = checkpoint.without_adapter, _base_rows(checkpoint)
    new = {token.id for token in checkpoint.added_tokens.values() if rows and token.id >= rows}
    used = used_tokens(subject)
    new &= used.keys() if adapter.saved_input else new  # a saved row that nothing uses, as a pad's, does no harm
    unread = sorted(each for each in new | surely(untrained_tokens(base, used)) if not adapter.trains(each))
    ends = (used.keys() | new) & ending_ids(checkpoint)
    needed = (new & ends) | surely(untrained_outputs(base, ends)) if base.head_rows else set()
    unwritten = sorted(each for each in needed if not adapter.trains(each, head=True))
    remedy = f"Train it again with LoraConfig(..., {lora_setting(checkpoint, sorted({*unread, *unwritten}))})."
    if unread:
        yield Problem(
            f"The adapter needs {named(subject, unread)}, which its base never learned, and does not train their "
            "rows. The model cannot learn to read or write them.",
            remedy,
            [Location(ADAPTER_CONFIG, "modules_to_save")],
        )
    elif unwritten:
        yield Problem(
            f"The adapter trains the input row of {named(subject, unwritten)}, and not the row in the output head, "
            "which is not tied. The model cannot learn to write it.",
            remedy,
            [Location(ADAPTER_CONFIG, "modules_to_save")],
        )
    subject.require_weights()  # without them, only the new rows could be judged


@rule("adapter-does-not-fit", Stage.WEIGHTS, "error", "warning")
def adapter_does_not_fit(subject: Subject) -> Iterator[Problem]:
    """An adapter's weights do not fit its base, or lack what its config says was trained.

    The cause is one of these:
    - Matrices have the wrong size. They were trained on another model.
    - Weights are empty or missing, because a sharded run was saved without gathering them. PEFT loads the rest with a
      warning.
    - Tensors were saved under a wrapper's name, such as DDP's `module`. PEFT skips them.
    - The embeddings have a different number of rows. This is a warning: the adapter loads only after its base is
      resized, which most servers do not do.
    """
    checkpoint = subject.checkpoint
    if (adapter := checkpoint.adapter) is None:
        return
    if ADAPTER_WEIGHTS in adapter.files.paths.keys() - damaged_weights(adapter.files) and (lost := _lost(adapter)):
        yield Problem(
            f"{ADAPTER_WEIGHTS} {lost}. What was trained there is lost.",
            "Save the adapter again from the trained model, with trainer.save_model() in every process.",
            [Location(ADAPTER_WEIGHTS)],
        )
    if wrapped := next(filter(None, (_WRAPPER.search(table.name) for table in adapter.tables)), None):
        yield Problem(
            f"Its tensors' names hold {wrapped[0]!r}, from a wrapper around the model. PEFT will load none of them.",
            f"Take {wrapped[0]!r} out of the names, or save again from the model inside the wrapper.",
            [Location(ADAPTER_WEIGHTS, wrapped.string)],
        )
    subject.require_base()
    saved, rows = adapter.saved_input or adapter.saved_head, _base_rows(checkpoint)
    highest = max([*adapter.token_indices(), *adapter.token_indices(head=True)], default=0)
    if rows and saved and len(saved) != rows:
        yield Problem(
            f"The adapter has {len(saved):,} embedding rows, and its base {rows:,}. Loading it on that base fails.",
            f"Call resize_token_embeddings({len(saved)}) on the base before you load the adapter. Or save such a base, "
            "and name it with --base.",
            [Location(saved.file, saved.name)],
            "warning",
        )
    elif rows and highest >= rows:
        yield Problem(
            f"The adapter trains row {highest}, and its base has only {rows:,} rows. Loading it on that base fails.",
            _RIGHT_BASE,
            [Location(ADAPTER_CONFIG, "trainable_token_indices")],
        )
    if not subject.require_weights().quantised:
        yield from _misshapen(checkpoint, adapter)
    if ADAPTER_WEIGHTS not in adapter.files.paths:
        raise Skip(f"the adapter has no {ADAPTER_WEIGHTS}")


def _lost(adapter: Adapter) -> str | None:
    if not adapter.tables or any(0 in table.shape for table in adapter.tables):
        return "holds empty tensors" if adapter.tables else "holds no tensor"
    has_rows = adapter.saved_input or adapter.saved_head  # which is stored only once, where the two are tied
    if (adapter.trains_whole() or adapter.trains_whole(head=True)) and not has_rows:
        return "lacks the embeddings or the head that modules_to_save names"
    return None


def _misshapen(checkpoint: Checkpoint, adapter: Adapter) -> Iterator[Problem]:
    of_base = {table.name: table for table in stored_tables(checkpoint.files, weight_files(checkpoint.files))}
    for table in adapter.tables:
        match = _LORA_MATRIX.fullmatch(table.name)
        target = match and of_base.get(f"{match[1]}.weight")
        if not match or not target or not target.read or len(target.shape) != 2 or len(table.shape) != 2:
            continue
        size = table.shape[1] if match[2] == "A" else table.shape[0]
        if size not in target.shape and target not in (checkpoint.embeddings.heads if checkpoint.embeddings else ()):
            yield Problem(
                f"Its LoRA on {match[1]} has a side of {size}, and the base's matrix is {list(target.shape)}. "
                "It was trained on another model.",
                _RIGHT_BASE,
                [Location(table.file, table.name)],
            )
            return
