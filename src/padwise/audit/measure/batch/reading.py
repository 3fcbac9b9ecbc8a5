"""Read anyone's batch: its arrays under the names that tools give them, with the labels in line with the ids."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from padwise.audit.measure.batch.observed import Observed
from padwise.audit.measure.batch.parsed_batch import ParsedBatch, among, shifted
from padwise.audit.measure.batch.rollouts.masks import by_loss_mask, sequences_of
from padwise.audit.measure.batch.rollouts.prompts import prompts_of
from padwise.audit.measure.batch.speech import PaddingEffect, Speech
from padwise.audit.measure.reference.reference import Reference
from padwise.audit.measure.reference.roles import RoleIds
from padwise.audit.recorder.calls import has_labels
from padwise.audit.recorder.masks import FLAGS, is_pairwise, pairwise_flags
from padwise.audit.recorder.media import count_images, is_speech, sound_in
from padwise.batch_keys import DECODER_INPUTS, IGNORE_INDEX, LOSS_MASKS, MEDIA_FEATURES, OTHER_ARRAYS, filler_of
from padwise.batching.collator import Task
from padwise.checkpoint.heads import Head
from padwise.checkpoint.spec import TokenSpec
from padwise.errors import PadwiseError
from padwise.records.unpacking import Flags
from padwise.wording import count

_SHORTEST_SAMPLE = 8  # tokens. Shorter answers of one length are more likely the names of classes


def read_batch(
    batch: Mapping[str, Any],
    reference: Reference,
    task: Task | None,
    *,
    is_sampled: bool | None = None,
    absent: Flags | None = None,
    observed: Observed | None = None,
    may_be_for_megatron: bool = False,
) -> ParsedBatch:
    """Parse a batch. `is_sampled` says if the model wrote what is trained, as in GRPO. By default the layout does.

    With `may_be_for_megatron`, shifted labels that come with a `loss_mask` are taken as Megatron's models take them.
    """
    if isinstance(batch, Mapping) and ("sound" in batch or is_speech(batch)):
        return _read_speech(batch, reference, observed or Observed())
    if not isinstance(batch, Mapping) or (ids := _rows(batch, "input_ids")) is None or not ids.size:
        raise PadwiseError("A batch is a mapping with 'input_ids' or with sound, as a collator returns it.")
    spec, given_mask = reference.spec, batch.get("attention_mask")
    has_own_mask = is_pairwise(given_mask, batch["input_ids"])
    mask, sees_next = _read_pairwise(given_mask, ids.shape) if has_own_mask else (_rows(batch, "attention_mask"), None)
    loss_masks = {key: values for key in LOSS_MASKS if (values := _rows(batch, key, as_flags=True)) is not None}
    if task is None and has_labels(batch):
        task = training_task(spec)
    has_token_labels = task in ("causal", "mlm", "seq2seq") or spec.architecture.head is Head.TOKEN_CLASSIFIER
    is_shifted = task == "causal" and batch.get("shift_labels") is not None
    labels = _rows(batch, "shift_labels" if is_shifted else "labels") if has_token_labels else None
    if task == "classify" and labels is not None and labels.shape != ids.shape:
        labels = None
    positions, seq_idx = _positions(batch, ids.shape), _rows(batch, "seq_idx")
    per_token = {"attention_mask": mask, "position_ids": positions, "seq_idx": seq_idx}
    per_token |= {} if task == "seq2seq" else {"labels": labels, **loss_masks}
    for key, values in per_token.items():
        if values is not None and values.shape != ids.shape:
            hint = " For a classifier, pass task='classify'." if key == "labels" else " Pad them alike."
            raise PadwiseError(f"The batch's {key!r} has the shape {values.shape}, and 'input_ids' {ids.shape}.{hint}")

    shifts, targets = np.zeros(len(ids), np.int64), None
    model_shifts: bool | None = True
    is_for_megatron = False
    if task == "causal" and labels is not None:
        is_for_megatron = may_be_for_megatron and "loss_mask" in loss_masks and _are_shifted(labels, ids)
        model_shifts = False if is_shifted or is_for_megatron else reference.shifts_labels
        needed = int(model_shifts is False)
        if needed and "loss_mask" in loss_masks:  # which stands under the labels, and not under the ids
            labels = np.where(loss_masks.pop("loss_mask") != 0, labels, IGNORE_INDEX)
        targets = labels if needed else None
        labels, shifts = _in_line(labels, ids, needed)
        labels = _without_stand_in_endings(labels, ids, reference.roles)
    for values in loss_masks.values() if task in ("causal", "mlm", "seq2seq") else ():
        if labels is None or labels.shape == values.shape:
            labels = np.where(values != 0, ids if labels is None else labels, IGNORE_INDEX)
    parsed = ParsedBatch(
        ids,
        None if mask is None else mask.astype(bool),
        has_own_mask,
        positions,
        _rows(batch, "cu_seq_lens_q"),
        (mask, seq_idx),
        labels,
        batch.get("use_cache"),
        task,
        reference.roles,
        shifts,
        {key: values for key in OTHER_ARRAYS if (values := _rows(batch, key)) is not None},
        any(batch.get(key) is not None for key in MEDIA_FEATURES),
        absent,
        sees_next=sees_next,
        model_shifts_labels=model_shifts,
        predicts_tokens=labels is not None or batch.get("predicts_tokens", True),
        observed=observed or Observed(),
        is_for_transformers=not is_for_megatron,
        axes=_axes(batch, ids.shape),
        image_count=batch.get("image_count") or count_images(batch),
    )
    parsed = parsed if targets is None else _with_last_targets(parsed, targets)
    if is_sampled is None:
        is_sampled = absent is None and parsed.is_trained and _looks_sampled(parsed)
    if is_sampled and task == "causal" and parsed.labels is not None:
        return prompts_of(parsed, by_loss_mask(parsed, sequences_of(parsed)))
    return parsed


def _read_speech(batch: Mapping[str, Any], reference: Reference, observed: Observed) -> ParsedBatch:
    try:
        speech = Speech(**batch.get("sound") or sound_in(batch))
    except (ValueError, TypeError) as error:
        raise PadwiseError("The batch's sound is not rows of numbers, all of one length. Collate it first.") from error
    if "padding" in batch.get("seen", {}):
        speech = replace(speech, padding=PaddingEffect.of(batch["seen"]["padding"]))
    rows = len(speech.lengths)
    labels = _rows(batch, "labels") if len(np.shape(batch.get("labels", 0))) == 2 else None
    others = {key: values for key in DECODER_INPUTS if (values := _rows(batch, key)) is not None}
    if any(len(each) != rows for each in (labels, *others.values()) if each is not None):
        raise PadwiseError(f"The batch has {count(rows, 'sound')}, and another number of transcripts.")
    ids = np.zeros((rows, 1), np.int64) if labels is None else labels
    return ParsedBatch(
        ids,
        mask=None,
        has_own_mask=False,
        positions=None,
        cu_seqlens=None,
        numberings=(None, None),
        labels=labels,
        use_cache=None,
        task="seq2seq",
        roles=reference.roles,
        label_shifts=np.zeros(rows, np.int64),
        others=others,
        has_media=True,
        observed=observed,
        speech=speech,
    )


def read_recorded(batch: Mapping[str, Any], reference: Reference, task: Task | None = None) -> ParsedBatch:
    """Parse a batch with what the recorder saw of it. By default the task is the one that it was used for."""
    seen = batch.get("seen", {})
    if "soft" in seen:
        batch = _without_soft_tokens(batch, min(reference.roles.pads, default=0))
    observed = Observed.of(batch.get("seen", {}))
    task = task or ("generate" if observed.use == "generate" else training_task(reference.spec))
    is_sampled = observed.is_sampled if observed.use == "train" else False
    return read_batch(batch, reference, task, is_sampled=is_sampled, observed=observed)


def _without_soft_tokens(batch: Mapping[str, Any], pad_id: int) -> dict[str, Any]:
    """Take out the vectors of `inputs_embeds` that are no token's, and fill the rows up with pads."""
    soft = np.array(batch["seen"]["soft"])
    order = soft.argsort(1, kind="stable")[:, : (~soft).sum(1).max()]

    def moved(key: str, value: Any) -> Any:
        if isinstance(value, Mapping):
            return {name: moved(name, each) for name, each in value.items()}
        if key == "experiments":
            return [moved("", each) for each in value]
        if key == "rows" or not isinstance(value, list) or np.shape(value) != soft.shape:
            return value
        filled = np.where(
            soft, np.array(pad_id if key == "input_ids" else filler_of(key)).astype(type(value[0][0])), value
        )
        return np.take_along_axis(filled, order, 1).tolist()

    kept: dict[str, Any] = moved(
        "", {"attention_mask": np.ones(soft.shape, int).tolist(), **batch, "position_ids": None}
    )
    return kept


def training_task(spec: TokenSpec) -> Task:
    architecture = spec.architecture
    if architecture.head.classifies:
        return "classify"
    return "causal" if architecture.kind == "decoder" else "mlm" if architecture.kind == "encoder" else "seq2seq"


def _read_pairwise(mask: Any, shape: tuple[int, ...]) -> tuple[NDArray[np.int64] | None, Flags | None]:
    """Turn a 4D mask into one that numbers the sequences, unless they share a start.

    Also flag the tokens that see the next.
    """
    flags = pairwise_flags(mask)
    if not flags or np.shape(flags[FLAGS[0]]) not in (shape, (1, shape[1])):
        return None, None
    itself, previous, earlier, following = (np.broadcast_to(flags[name], shape) for name in FLAGS)
    branches = (itself & shifted(itself) & earlier & ~previous).any()
    return None if branches else np.maximum((itself & ~earlier).cumsum(1), 1) * itself, following


def _in_line(
    labels: NDArray[np.int64], ids: NDArray[np.int64], needed: int
) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Move each label under the token that it is meant for.

    Also return how many columns further left than `needed` each row's labels were.
    """
    tried = [needed + step for step in (0, 1, -1, 2, -2, 3, -3)]
    moved = np.stack([_moved_right(labels, columns) for columns in tried])
    agreed, trained = (moved == ids).sum(2), (moved != IGNORE_INDEX).sum(2)
    is_explained = (agreed >= 0.9 * trained) & (agreed > agreed[0]) & (agreed > 1)
    best = np.where(is_explained, agreed, 0).argmax(0)
    return moved[best, np.arange(len(ids))], np.array(tried)[best] - needed


def _are_shifted(labels: NDArray[np.int64], ids: NDArray[np.int64]) -> bool:
    shifts = _in_line(labels, ids, 0)[1]
    return bool((shifts == 1).any() and (shifts[(labels != IGNORE_INDEX).sum(1) > 2] == 1).all())


def _moved_right(labels: NDArray[np.int64], columns: int) -> NDArray[np.int64]:
    moved = np.roll(labels, columns, 1)
    moved[:, slice(columns) if columns >= 0 else slice(columns, None)] = IGNORE_INDEX
    return moved


def _without_stand_in_endings(labels: NDArray[np.int64], ids: NDArray[np.int64], roles: RoleIds) -> NDArray[np.int64]:
    """Drop or mend EOS labels that stand on the next turn's marker, which is how LLaMA-Factory teaches EOS."""
    trained = labels != IGNORE_INDEX
    is_last = trained & shifted(trained) & ~np.roll(trained, -1, 1)
    found = is_last & (labels != ids) & among(labels, roles.ends) & among(ids, roles.special - roles.pads)
    return np.where(found, np.where(among(ids, roles.ends), ids, IGNORE_INDEX), labels)


def _with_last_targets(batch: ParsedBatch, targets: NDArray[np.int64]) -> ParsedBatch:
    """Note each sequence's last token, which is only a target where inputs are `ids[:-1]` and targets `ids[1:]`."""
    assert batch.labels is not None
    layout = replace(batch, labels=None)
    is_next_sequence = np.roll(layout.firsts, -1, 1) & (np.roll(batch.ids, -1, 1) == targets)
    is_next_sequence[:, -1] = False
    found = layout.lasts & ~is_next_sequence & ~among(targets, batch.only_pads | {IGNORE_INDEX})
    found &= (batch.label_shifts == 0)[:, None]
    if (layout.masked_pads & (targets != IGNORE_INDEX)).any():  # pads are trained, so a text's next token is one too
        found[:, :-1] = False
    labels = np.where(shifted(found), IGNORE_INDEX, batch.labels)
    return replace(batch, labels=labels, last_targets=np.where(found, targets, IGNORE_INDEX))


def _looks_sampled(batch: ParsedBatch) -> bool:
    """Say whether the trained tokens look like the output of `generate`.

    Its samples start in one column, and go on to a stop token or to the last column. If they all stop, nothing is lost
    by judging them as anyone's replies.
    """
    if batch.task != "causal" or batch.labels is None or batch.label_shifts.any():
        return False
    trained = batch.labels != IGNORE_INDEX
    starts = set(trained.argmax(1)[trained.any(1)].tolist())
    if len(starts) != 1 or not 2 <= (column := starts.pop()) <= batch.ids.shape[1] - _SHORTEST_SAMPLE:
        return False
    is_group = len(batch.ids) > 2 and (batch.ids[:, :column] == batch.ids[:1, :column]).all()
    has_both_pads = not batch.attended[:, 0].all() and (len(batch.ids) > 2 or not batch.attended[:, -1].all())
    turns = (trained & ~shifted(trained)).cumsum(1)
    has_stopped = (trained & (turns == turns[:, -1:]) & among(batch.ids, batch.roles.ends)).any(1)
    is_unfinished = trained.any(1) & ~has_stopped
    return bool((is_group or has_both_pads) and is_unfinished.any() and trained[is_unfinished, -1].all())


def _positions(batch: Mapping[str, Any], shape: tuple[int, ...]) -> NDArray[np.int64] | None:
    positions = _rows(batch, "position_ids")
    if positions is not None and len(axes := np.shape(batch["position_ids"])) == 3:
        # Multimodal rotary positions have three axes. Where there are four, the first is the text's.
        positions = positions[: axes[1]] if axes[0] == 4 else None
    return (
        np.broadcast_to(positions, shape) if positions is not None and positions.shape == (1, shape[1]) else positions
    )


def _axes(batch: Mapping[str, Any], shape: tuple[int, ...]) -> NDArray[np.int64] | None:
    positions = _rows(batch, "position_ids")
    has_axes = positions is not None and np.shape(batch["position_ids"])[1:] == shape
    return positions.reshape(-1, *shape) if positions is not None and has_axes else None


def _rows(batch: Mapping[str, Any], key: str, *, as_flags: bool = False) -> NDArray[np.int64] | None:
    """Read one key as rows of integers. `as_flags` reads any number but 0 as 1, since a loss mask may hold weights."""
    if (value := batch.get(key)) is None:
        return None
    value = value.tolist() if hasattr(value, "tolist") else value
    try:
        array = np.atleast_2d(np.asarray(value, bool if as_flags else np.int64)).astype(np.int64, copy=False)
    except (ValueError, TypeError, OverflowError) as error:
        rows = value if isinstance(value, list) and value and isinstance(value[0], list) else [value]
        for number, row in enumerate(rows):
            if isinstance(row, list) and None in row:
                raise PadwiseError(
                    f"The batch's {key}[{number}, {row.index(None)}] is None. That is the id of a token that the "
                    "tokenizer does not have, such as its pad_token_id or bos_token_id. Set it, or leave it out."
                ) from error
        raise PadwiseError(
            f"The batch's {key!r} is not rows of numbers, all of one width. Collate it first."
        ) from error
    return array.reshape(-1, array.shape[-1]) if array.size else array
