"""How far an edit to the embeddings moved a model's predictions."""

from collections.abc import Collection

import torch
from torch import Tensor

from padwise.checkpoint.checkpoint import Checkpoint
from padwise.checkpoint.heads import Head
from padwise.checkpoint.spec import build_spec
from padwise.encoding.sample_texts import SAMPLES, SENTENCES
from padwise.runtime.auto_class import auto_class
from padwise.runtime.models import load_weights


def mean_divergence(before: Checkpoint, after: Checkpoint, fresh_ids: Collection[int]) -> float | None:
    """Average the KL divergence over the positions of some sample texts. Returns None if no tokens are predicted."""
    limit = min(build_spec(before).context_length or 64, 64)
    texts = before.require_tokenizer()([*SENTENCES, *SAMPLES], truncation=True, max_length=limit)["input_ids"]
    old, new = _logits(before, texts), _logits(after, texts)  # one model in memory at a time
    if old is None or new is None:
        return None
    kept = [index for index in range(old.shape[1]) if index not in fresh_ids]
    expected, found = old[:, kept].double().log_softmax(1), new.double().log_softmax(1)[:, kept]
    return max(float((expected.exp() * (expected - found)).sum(1).mean()), 0.0)


@torch.inference_mode()
def _logits(checkpoint: Checkpoint, texts: list[list[int]]) -> Tensor | None:
    spec = build_spec(checkpoint)
    head = Head.MASKED_LANGUAGE_MODEL if spec.architecture.kind == "encoder" else Head.LANGUAGE_MODEL
    has_head = auto_class(checkpoint, spec.architecture, head) is not None
    # With no such head, loading the backbone still shows that the copy is whole.
    model, missing = load_weights(checkpoint, spec.architecture, head if has_head else Head.UNSTATED, torch.float32)
    if missing or not has_head:
        return None
    found = []
    for text in texts:
        ids = torch.tensor([[each for each in text if each < (spec.embedding_rows or 0)]])
        found.append(model(input_ids=ids, **({"labels": ids} if spec.decoder_start else {})).logits[0])
    return torch.cat(found)
