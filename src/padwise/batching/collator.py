"""`Collator`: pad examples into a batch in which each gets the result that it gets alone."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from padwise.batching.padding import Layout, choose_pad_id, model_inputs
from padwise.encoding.example import IGNORED
from padwise.errors import PadwiseError, PadwiseWarning, missing_extra
from padwise.tokens.checkpoint import read_checkpoint
from padwise.tokens.spec import TokenSpec, build_spec

Task = Literal["causal", "generate", "classify"]
Side = Literal["left", "right"]

_PER_TOKEN = ("input_ids", "token_type_ids", "labels")


class Collator:
    """Builds batches that `model(**batch)` takes as they stand: ids, mask, positions and labels.

    >>> collate = Collator("openai-community/gpt2", task="generate", return_tensors="np")
    >>> collate([{"input_ids": [7, 8, 9]}, {"input_ids": [5]}])["position_ids"].tolist()
    [[0, 1, 2], [0, 0, 0]]

    Masks come from lengths and never from ids, so any token can be the pad, EOS included. A collator keeps no
    reference to the model, and pickles to a DataLoader's workers.
    """

    def __init__(
        self,
        model: Any,
        task: Task = "causal",
        padding_side: Side | None = None,
        flat: bool = False,
        pad_to_multiple_of: int | None = None,
        pad_to: int | None = None,
        return_tensors: Literal["pt", "np"] = "pt",
        *,
        tokenizer: Any = None,
        revision: str | None = None,
        trust_remote_code: bool = False,
    ) -> None:
        _require_one_of("task", task, ("causal", "generate", "classify"))
        _require_one_of("padding_side", padding_side, ("left", "right", None))
        _require_one_of("return_tensors", return_tensors, ("pt", "np"))
        for name, size in (("pad_to", pad_to), ("pad_to_multiple_of", pad_to_multiple_of)):
            if size is not None and size < 1:
                raise PadwiseError(f"{name} must be at least 1, not {size}.")
        if pad_to and pad_to_multiple_of and pad_to % pad_to_multiple_of:
            raise PadwiseError(f"pad_to={pad_to} is no multiple of {pad_to_multiple_of}. Pass only one of the two.")
        if flat:
            raise PadwiseError(
                "flat=True needs a model whose attention padwise.unpad has made ragged, or its sequences would see "
                "each other; and a classifier needs one row for each. Use padded batches."
            )
        checkpoint = read_checkpoint(model, tokenizer=tokenizer, revision=revision, trust_remote_code=trust_remote_code)
        checkpoint.require_readable()
        self.spec: TokenSpec = build_spec(checkpoint)
        self.task = task
        self.padding_side = _safe_side(self.spec, task, padding_side)
        self.pad_id = _pad_id(self.spec, task)
        self.pad_to, self.pad_to_multiple_of, self.return_tensors = pad_to, pad_to_multiple_of, return_tensors

    def __call__(self, examples: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        if not isinstance(examples, Sequence) or not examples:
            raise PadwiseError("A batch is a list of at least one example, each with its own 'input_ids'.")
        rows = [self._real_tokens(example, index) for index, example in enumerate(examples)]
        layout = Layout.of(
            [len(row["input_ids"]) for row in rows], self.padding_side, self.pad_to, self.pad_to_multiple_of
        )
        batch = model_inputs(self.spec, layout, [row["input_ids"] for row in rows], self.pad_id)
        if any("token_type_ids" in row for row in rows):
            segments = [row.get("token_type_ids", np.zeros_like(row["input_ids"])) for row in rows]
            batch["token_type_ids"] = layout.pad(segments, 0)
        if self.task == "causal":
            batch["labels"] = layout.pad([row.get("labels", row["input_ids"]) for row in rows], IGNORED)
            if self.padding_side == "left" and self.spec.architecture.kind == "decoder":
                # The position before a first token is a pad, which must not be taught to predict it.
                batch["labels"][np.arange(len(rows)), layout.starts] = IGNORED
        elif self.task == "classify" and (labels := _class_labels(examples)) is not None:
            batch["labels"] = labels
        if self.return_tensors == "np":
            return batch
        try:
            import torch
        except ImportError as error:
            raise missing_extra("torch", "return_tensors='pt'") from error
        return {key: torch.from_numpy(array) for key, array in batch.items()}

    def _real_tokens(self, example: Mapping[str, Any], index: int) -> dict[str, NDArray[Any]]:
        """An example's per-token values, without the pads that it may have brought."""
        if not isinstance(example, Mapping) or example.get("input_ids") is None:
            raise PadwiseError(f"Example {index} has no 'input_ids'. Encode it first, with SafeTokenizer.")
        keys = [key for key in (*_PER_TOKEN, "attention_mask", "position_ids") if example.get(key) is not None]
        row = {key: np.asarray(example[key]) for key in keys if key != "labels" or self.task == "causal"}
        for key, values in row.items():
            if (
                values.ndim != 1
                or values.shape != row["input_ids"].shape
                or (values.size and values.dtype.kind not in "iub")
            ):
                raise PadwiseError(f"In example {index}, {key!r} should be a flat list with an integer for each token.")
        if "attention_mask" in row:
            real = row.pop("attention_mask").astype(bool)
            row = {key: values[real] for key, values in row.items()}
        if not row["input_ids"].size:
            raise PadwiseError(f"Example {index} has no tokens. Remove empty rows from the data.")
        lengths = example.get("seq_lengths")
        if (lengths is not None and len(lengths) > 1) or (np.diff(row.pop("position_ids", [0])) < 1).any():
            raise PadwiseError(
                f"Example {index} is several packed sequences, which would see each other without padwise.unpad. "
                "Give one sequence an example."
            )
        return row


def _require_one_of(name: str, value: object, choices: tuple[object, ...]) -> None:
    if value not in choices:
        raise PadwiseError(f"{name} is {' or '.join(map(repr, choices))}, not {value!r}.")


def _safe_side(spec: TokenSpec, task: Task, asked: Side | None) -> Side:
    architecture = spec.architecture
    name = architecture.name or "This model"
    if task == "causal" and architecture.kind == "encoder-decoder":
        raise PadwiseError(f"{name} is an encoder-decoder, and task='causal' would train it to copy its input.")
    # An encoder-decoder generates from its own start token, so either side will do for its input.
    needs_left = task == "generate" and (architecture.can_pad_left or architecture.kind == "decoder")
    side = asked or ("left" if needs_left else "right")
    if side == "left" and not architecture.can_pad_left:
        raise PadwiseError(
            f"{name} has absolute positions and takes no position_ids, so left padding would change its results. "
            "Pad on the right, and generate from one prompt at a time."
        )
    if side == "left" and task == "classify" and architecture.pools_first_token:
        raise PadwiseError(f"{name} classifies from its first token, which left padding makes a pad. Pad on the right.")
    if side == "right" and task == "generate" and architecture.kind == "decoder":
        message = "With right padding, generate() continues the shorter prompts from a pad. Pad on the left for it."
        warnings.warn(message, PadwiseWarning, stacklevel=3)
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


def _class_labels(examples: Sequence[Mapping[str, Any]]) -> NDArray[Any] | None:
    """Each example's `label`, or its `labels` where that is the name under which it brings one."""
    labels: list[Any] = [example.get("label") for example in examples]
    if all(label is None for label in labels):
        labels = [example.get("labels") for example in examples]
        are_per_token = all(np.shape(each.get("labels", 0)) == (len(each["input_ids"]),) for each in examples)
        if are_per_token or all(label is None for label in labels):
            return None
    for index, label in enumerate(labels):
        if np.asarray(label).dtype.kind not in "iubf" or np.shape(label) != np.shape(labels[0]):
            raise PadwiseError(f"Example {index} has the label {label!r:.40}. Give each a class index or a score.")
    array = np.stack([np.asarray(label) for label in labels])
    return array.astype(np.float32 if array.dtype.kind == "f" else np.int64)
