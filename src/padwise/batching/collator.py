"""`Collator`: put examples into a batch in which each gets the result that it gets alone."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, get_args

import numpy as np
from numpy.typing import NDArray
from typing_extensions import Unpack

from padwise.batch_keys import IGNORE_INDEX, LOSS_MASKS, TOKEN_TYPES, filler_of
from padwise.batching.flat import boundary_inputs, is_unpadded
from padwise.batching.image_arrays import join_examples
from padwise.batching.lengths import require_count
from padwise.batching.masking import Masker
from padwise.batching.pad_limits import PadLimits
from padwise.batching.padding import Layout, Side, choose_pad_id, model_inputs
from padwise.batching.sequences import PerToken, class_labels, has_token_labels, image_arrays_in, integers, sequences_in
from padwise.batching.trainer_columns import KeepsItsColumns
from padwise.checkpoint.architecture import has_image_positions, shifts_labels
from padwise.checkpoint.conventions import Conventions
from padwise.checkpoint.heads import Head
from padwise.checkpoint.reading import ModelSource, read_checkpoint
from padwise.checkpoint.settings import image_id
from padwise.checkpoint.spec import TokenSpec, build_spec
from padwise.errors import PadwiseError, missing_extra, require_one_of
from padwise.options import ModelOptions, with_options

Task = Literal["causal", "generate", "mlm", "seq2seq", "classify"]

_PACKABLE = ("causal", "mlm")
_NEEDS_UNPAD = "would see each other. Call padwise.unpad(model), then pass that loaded model to Collator."


@with_options
class Collator(KeepsItsColumns):
    """Builds batches that `model(**batch)` takes as they stand: ids, mask, positions and labels.

    >>> collate = Collator("openai-community/gpt2", task="generate", return_tensors="np")
    >>> collate([{"input_ids": [7, 8, 9]}, {"input_ids": [5]}])["position_ids"].tolist()
    [[0, 1, 2], [0, 0, 0]]

    Masks come from lengths and never from ids, so any token can be the pad, EOS included. A collator keeps no reference
    to the model, and pickles to a DataLoader's workers. Trainer keeps the columns that it reads, such as
    `completion_mask` and `seq_lengths`.

    Args:
        model: A hub id, a path, or a loaded transformers model. Flat batches and packed rows need the loaded model,
            after `padwise.unpad`.
        task: What the batches are for, which decides their labels: "causal", "generate", "mlm", "seq2seq" or
            "classify".
        padding_side: "left" or "right". By default left to generate, or where a classifier reads the last column, and
            otherwise right. A side that would change the results is refused.
        flat: Join each batch into one row with no pads. For "causal" and "mlm".
        pad_to_multiple_of: Round a batch's width up to a multiple of this.
        pad_to: Give every batch this width. A longer example raises, and is never cut.
        return_tensors: "pt" for torch tensors, or "np" for numpy arrays.
        mlm_probability: For "mlm", the share of tokens that become targets.
        seed: For "mlm", the seed of their choice.
        conventions: How the model takes positions and labels, for one that is not a transformers class.
    """

    def __init__(
        self,
        model: ModelSource,
        task: Task = "causal",
        padding_side: Side | None = None,
        flat: bool = False,
        pad_to_multiple_of: int | None = None,
        pad_to: int | None = None,
        return_tensors: Literal["pt", "np"] = "pt",
        *,
        mlm_probability: float = 0.15,
        seed: int = 0,
        conventions: Conventions | None = None,
        **options: Unpack[ModelOptions],
    ) -> None:
        super().__init__()
        require_one_of("task", task, get_args(Task))
        require_one_of("padding_side", padding_side, ("left", "right", None))
        require_one_of("return_tensors", return_tensors, ("pt", "np"))
        require_count("seed", seed, least=0)
        for name, size in (("pad_to", pad_to), ("pad_to_multiple_of", pad_to_multiple_of)):
            if size is not None:
                require_count(name, size)
        if pad_to and pad_to_multiple_of and pad_to % pad_to_multiple_of:
            raise PadwiseError(f"pad_to={pad_to} is no multiple of {pad_to_multiple_of}. Pass only one of the two.")
        if flat and task not in _PACKABLE:
            raise PadwiseError(
                f"task={task!r} needs a row for each sequence, even after padwise.unpad. Leave out flat."
            )
        checkpoint = read_checkpoint(model, conventions=conventions, **options)
        self.spec: TokenSpec = build_spec(checkpoint)
        is_causal_decoder = task == "causal" and self.spec.architecture.kind == "decoder"
        self._shifts_for_model = is_causal_decoder and shifts_labels(checkpoint) is False
        self._image_id, self._derives_positions = image_id(checkpoint), has_image_positions(checkpoint.config)
        self._is_unpadded = is_unpadded(checkpoint.model)
        if flat and not self._is_unpadded:
            raise PadwiseError(f"With flat=True, this model's sequences {_NEEDS_UNPAD}")
        _require_fitting_task(self.spec, task)
        self.task, self.flat = task, flat
        self.padding_side = _safe_side(self.spec, task, padding_side)
        self.pad_id = _pad_id(self.spec, task)
        self.pad_to, self.pad_to_multiple_of, self.return_tensors = pad_to, pad_to_multiple_of, return_tensors
        self._pad_limits = None
        if task == "generate" or not self._is_unpadded:  # otherwise the model computes no pad
            self._pad_limits = PadLimits.of(checkpoint.config, self.spec.architecture.name)
            if checkpoint.model is not None:
                from padwise.batching.pad_effect import measure_pad_limits

                self._pad_limits = measure_pad_limits(
                    checkpoint.core_model, self.spec, [self.padding_side], self.pad_id
                )
        self._masker = Masker(checkpoint, self.spec, mlm_probability, seed) if task == "mlm" else None

    def __call__(self, examples: Sequence[Mapping[str, Any] | Sequence[Mapping[str, Any]]]) -> dict[str, Any]:
        """Build one batch.

        Args:
            examples: Each has `input_ids`, and may have `labels`, `label` or `token_type_ids`. A packed row also has
                `seq_lengths` or `position_ids`, and one with images has its processor's arrays. Any other array
                raises, since the batch would lack it. A list of examples, as `encode_turns` makes of one chat, stands
                for each of them.
        """
        if not isinstance(examples, Sequence) or not examples:
            raise PadwiseError("A batch is a list of at least one example, each with its own 'input_ids'.")
        return self._batch([each for item in examples for each in (item if _is_group(item) else [item])])

    def _batch(self, examples: Sequence[Any]) -> dict[str, Any]:
        with_labels = self.task in _PACKABLE or (self.task == "classify" and has_token_labels(examples))
        rows = [
            sequences_in(example, index, with_labels=with_labels, to_mask=self.task == "mlm")
            for index, example in enumerate(examples)
        ]
        sequences = [sequence for row in rows for sequence in row]
        images = [
            self._images_of(example, index, row)
            for index, (example, row) in enumerate(zip(examples, rows, strict=True))
        ]
        if is_packed := len(sequences) > len(rows):
            self._require_packable(next(index for index, row in enumerate(rows) if len(row) > 1))
        if self._masker:
            self._masker.mask(sequences)
        elif self.task == "causal":
            if self.spec.architecture.kind == "encoder":
                self._require_fit_for_encoder(examples[0], sequences[0])
            else:
                self._label(sequences, have_neighbours=self.flat or is_packed or self.padding_side == "left")

        batch = self._packed([sequences] if self.flat else rows) if self.flat or is_packed else self._padded(sequences)
        if any(images):
            batch |= join_examples(images)
            if self._derives_positions and "attention_mask" in batch:  # which it does only if it is given none
                batch.pop("position_ids", None)
        labels = {"classify": class_labels, "seq2seq": self._answers}.get(self.task, lambda _: None)(examples)
        if labels is not None:
            batch["labels"] = labels
        if self.return_tensors == "np":
            return batch
        try:
            import torch
        except ImportError as error:
            raise missing_extra("torch", "return_tensors='pt'") from error
        return {key: torch.from_numpy(each) if isinstance(each, np.ndarray) else each for key, each in batch.items()}

    def _images_of(self, example: Mapping[str, Any], index: int, row: Sequence[PerToken]) -> dict[str, NDArray[Any]]:
        arrays = image_arrays_in(example, index)
        if self._image_id is None:
            return arrays
        if any((sequence["input_ids"] == self._image_id).any() for sequence in row) != bool(arrays):
            has = "an image, and no placeholder for it" if arrays else "an image's placeholders, and no pixel_values"
            raise PadwiseError(f"Example {index} has {has}. Encode it with SafeTokenizer, and keep all its keys.")
        return arrays

    def _require_packable(self, index: int) -> None:
        if self.task not in _PACKABLE:
            raise PadwiseError(f"Example {index} is several packed sequences. For task={self.task!r}, give one each.")
        if not self._is_unpadded:
            raise PadwiseError(f"Example {index} is several packed sequences, which {_NEEDS_UNPAD}")

    def _require_fit_for_encoder(self, example: Mapping[str, Any], sequence: PerToken) -> None:
        """Refuse to make causal labels for an encoder, which sees the token that it should predict."""
        if example.get("label") is not None:
            raise PadwiseError("These examples have a 'label', which task='causal' ignores. Pass task='classify'.")
        if "labels" not in sequence and self.spec.architecture.head not in (Head.FEATURE_EXTRACTOR, Head.UNSTATED):
            raise PadwiseError(
                "task='causal' would train an encoder to copy its input. "
                "Pass task='mlm' to train it, or task='classify' for class labels or none."
            )

    def _label(self, sequences: Sequence[PerToken], *, have_neighbours: bool) -> None:
        for sequence in sequences:
            ids = sequence["input_ids"]
            labels = sequence.setdefault("labels", np.where(ids == self._image_id, IGNORE_INDEX, ids))
            if self._shifts_for_model:
                if ((labels == ids) | (labels == IGNORE_INDEX)).all():  # or they are shifted already
                    sequence["labels"] = np.append(labels[1:], IGNORE_INDEX)
            elif have_neighbours:
                labels[0] = IGNORE_INDEX  # or the pad or the sequence before it would be taught to predict it

    def _padded(self, sequences: Sequence[PerToken]) -> dict[str, Any]:
        ids = [sequence["input_ids"] for sequence in sequences]
        layout = Layout.of(list(map(len, ids)), self.padding_side, self.pad_to, self.pad_to_multiple_of)
        if cause := self._pad_limits and self._pad_limits.problem(layout.mask() != 0):
            remedy = (
                "Batch sequences of equal length"
                if self.task == "generate"
                else "Pass Collator the loaded model after padwise.unpad(model), or batch sequences of equal length"
            )
            raise PadwiseError(
                f"A sequence in this batch will not get the result that it gets alone: {cause}. {remedy}."
            )
        return model_inputs(self.spec, layout, ids, self.pad_id) | _beside_ids(layout, sequences)

    def _packed(self, rows: Sequence[Sequence[PerToken]]) -> dict[str, Any]:
        """Build packed rows with no mask. A row's pads are sequences of their own, no longer than a real one."""
        sizes = [[len(sequence["input_ids"]) for sequence in row] for row in rows]
        if self.flat and self.pad_to and sum(sizes[0]) > self.pad_to:
            raise PadwiseError(
                f"This batch has {sum(sizes[0])} tokens, more than pad_to={self.pad_to}. "
                f"Batch with TokenBudgetSampler(lengths, {self.pad_to}, flat=True)."
            )
        layout = Layout.of(list(map(sum, sizes)), "right", self.pad_to, self.pad_to_multiple_of)
        longest, lengths = max(map(max, sizes)), []
        for real in sizes:
            whole, rest = divmod(layout.width - sum(real), longest)
            lengths += real + [longest] * whole + ([rest] if rest else [])
        sequences = [sequence for row in rows for sequence in row]
        ids = layout.pad([sequence["input_ids"] for sequence in sequences], self.pad_id)
        no_cache = {"use_cache": False} if self.spec.architecture.kind == "decoder" else {}
        boundaries = boundary_inputs(lengths, ids.shape, self.spec.position_offset)
        return {"input_ids": ids, **_beside_ids(layout, sequences), **boundaries, **no_cache}

    def _answers(self, examples: Sequence[Mapping[str, Any]]) -> NDArray[np.int64] | None:
        """Pad an encoder-decoder's labels, always on the right. The model makes its decoder's input from them."""
        if all(example.get("labels") is None for example in examples):
            return None
        answers = []
        for index, example in enumerate(examples):
            if example.get("labels") is None or not len(answer := integers(example, "labels", index)):
                raise PadwiseError(f"Example {index} has no 'labels', and others have. Give each its answer.")
            if name := next((name for name in LOSS_MASKS if example.get(name) is not None), None):
                raise PadwiseError(f"Example {index} has {name!r}, which task='seq2seq' ignores. Put -100 in 'labels'.")
            if self.spec.pad and self.spec.eos and self.spec.pad.id != self.spec.eos.id:
                answer[answer == self.spec.pad.id] = IGNORE_INDEX  # pads that it brought, for which there is no mask
            answers.append(answer)
        return Layout.of(list(map(len, answers)), "right", None, self.pad_to_multiple_of).pad(answers, IGNORE_INDEX)


def _is_group(item: object) -> bool:
    return isinstance(item, list | tuple) and bool(item) and all(isinstance(each, Mapping) for each in item)


def _beside_ids(layout: Layout, sequences: Sequence[PerToken]) -> dict[str, NDArray[np.int64]]:
    return {
        key: layout.pad(
            [each.get(key, np.full_like(each["input_ids"], filler_of(key))) for each in sequences], filler_of(key)
        )
        for key in (*TOKEN_TYPES, "labels")
        if any(key in sequence for sequence in sequences)
    }


def _require_fitting_task(spec: TokenSpec, task: Task) -> None:
    name, kind = spec.architecture.name, spec.architecture.kind
    if kind == "encoder-decoder" and task in _PACKABLE:
        raise PadwiseError(
            f"{name or 'This model'} is an encoder-decoder, and task={task!r} would train it to copy its input. "
            "Use task='seq2seq'."
        )
    # Without a name there is only a tokenizer, and the kind is a guess.
    if name and ((task == "seq2seq" and kind != "encoder-decoder") or (task == "mlm" and kind == "decoder")):
        raise PadwiseError(f"task={task!r} does not fit {name}. Use task={'causal' if kind == 'decoder' else 'mlm'!r}.")


def _safe_side(spec: TokenSpec, task: Task, asked: Side | None) -> Side:
    architecture = spec.architecture
    name = architecture.name or "This model"
    # An encoder-decoder generates from its own start token, so either side will do for its input.
    needs_left = task == "generate" and (architecture.can_pad_left or architecture.kind == "decoder")
    needs_left |= task == "classify" and architecture.pools_last_column
    side = asked or ("left" if needs_left else "right")
    if side == "left" and not architecture.can_pad_left:
        raise PadwiseError(
            f"{name} has absolute positions and takes no position_ids, so left padding would change its results. "
            "Pad on the right, and generate from one prompt at a time."
        )
    if side == "left" and task == "classify" and architecture.pools_first_token:
        raise PadwiseError(f"{name} classifies from its first token, which left padding makes a pad. Pad on the right.")
    if side == "left" and task == "classify" and architecture.kind == "encoder-decoder":
        raise PadwiseError(f"{name} gives its input to its decoder too, with no mask. Pad on the right.")
    if side == "right" and task == "classify" and architecture.pools_last_column:
        raise PadwiseError(f"{name} classifies from its last column, which right padding makes a pad. Pad on the left.")
    if side == "right" and task == "generate" and architecture.kind == "decoder":
        raise PadwiseError(
            "With right padding, generate() continues the shorter prompts from a pad. "
            "Pad on the left, or pass task='causal' for batches that are not for generate()."
        )
    return side


def _pad_id(spec: TokenSpec, task: Task) -> int:
    if task != "classify" or spec.architecture.kind != "decoder":
        return choose_pad_id(spec)
    if spec.architecture.config_pad_id is None:
        raise PadwiseError(
            "A decoder classifier finds each row's last token by config.pad_token_id, and this model has none. "
            f"Set model.config.pad_token_id = {choose_pad_id(spec)}, then pass that model to Collator."
        )
    return spec.architecture.config_pad_id
