"""`add-tokens --verify`: run a model and its copy on the same texts."""

from collections.abc import Collection

import torch
from torch import Tensor

from padwise.audit.measure.release.loss import LossTask, run_task
from padwise.batching.alone import Gap
from padwise.checkpoint.checkpoint import Checkpoint
from padwise.checkpoint.heads import Head
from padwise.checkpoint.spec import build_spec
from padwise.editing.change import CannotEdit
from padwise.encoding.example import Example
from padwise.encoding.sample_texts import SAMPLES, SENTENCES
from padwise.runtime.auto_class import auto_class
from padwise.runtime.models import load_weights


def verify_copy(source: Checkpoint, copy: Checkpoint, fresh_ids: Collection[int]) -> float | None:
    """Return the mean KL divergence of their predictions, or raise if nothing could be compared.

    A model that predicts no tokens must have the hidden states that it had, and gives None.
    """
    spec = build_spec(source)
    limit, rows = min(spec.context_length or 64, 64), spec.embedding_rows or 0
    texts = source.require_tokenizer()([*SENTENCES, *SAMPLES], truncation=True, max_length=limit)["input_ids"]
    texts = [[each for each in text if each < rows and each not in fresh_ids] for text in texts]
    texts = list(filter(None, texts))
    (old, has_head), (new, _) = _outputs(source, texts), _outputs(copy, texts)  # one model in memory at a time
    if not all(each.amax(1).isfinite().all() for each in (old, new)):
        raise CannotEdit(
            f"{source.name}: its output is not a number, so the copy cannot be verified. Go back to a checkpoint from "
            "before the overflow, or leave out --verify."
        )
    if has_head:
        kept = [index for index in range(old.shape[1]) if index not in fresh_ids]
        expected, found = old[:, kept].double().log_softmax(1), new.double().log_softmax(1)[:, kept]
        return max(float((expected.exp() * (expected - found)).nansum(1).mean()), 0.0)  # a banned token adds nothing
    if (gap := Gap.between(new, old, torch.float32)).differs.any():
        raise CannotEdit(
            f"{source.name}: with the new tokens, its hidden states on other text move by up to {gap.largest:.2g}. If "
            "that is meant, leave out --verify."
        )
    return None


@torch.inference_mode()
def _outputs(checkpoint: Checkpoint, texts: list[list[int]]) -> tuple[Tensor, bool]:
    """Return each token's logits and True, or for a model with no language head its hidden states and False."""
    spec = build_spec(checkpoint)
    head = Head.MASKED_LANGUAGE_MODEL if spec.architecture.kind == "encoder" else Head.LANGUAGE_MODEL
    head = head if auto_class(checkpoint, spec.architecture, head) else Head.UNSTATED
    model, missing = load_weights(checkpoint, spec.architecture, head, torch.float32)
    if missing or head is Head.UNSTATED:
        task = LossTask(
            "hidden states", tuple(map(Example, texts)), is_from_data=False, is_imitated=False, mask_id=None
        )
        return torch.from_numpy(run_task(model, checkpoint, task)), False
    rows = (torch.tensor([text]) for text in texts)
    logits = [model(input_ids=ids, **({"labels": ids} if spec.decoder_start else {})).logits[0] for ids in rows]
    return torch.cat(logits), True
