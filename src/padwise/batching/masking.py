"""Choose and corrupt the targets of masked language modelling, as BERT does."""

from collections.abc import Sequence

import numpy as np

from padwise.batch_keys import IGNORE_INDEX
from padwise.batching.ranks import rank_and_world_size, worker_seed
from padwise.batching.sequences import MASKABLE, PerToken
from padwise.checkpoint.checkpoint import Checkpoint
from padwise.checkpoint.spec import TokenSpec
from padwise.errors import PadwiseError


class Masker:
    """80% of the targets become the mask token, 10% another token, and 10% stay. No special token is involved."""

    def __init__(self, checkpoint: Checkpoint, spec: TokenSpec, probability: float, seed: int) -> None:
        if not 0 < probability <= 1:
            raise PadwiseError(f"mlm_probability is a share above 0 and up to 1, such as 0.15, not {probability}.")
        self._mask_id = spec.mask and spec.mask.id
        self._special = sorted(token.id for token in checkpoint.added_tokens.values() if token.special)
        tokens = 0 if checkpoint.tokenizer is None else len(checkpoint.tokenizer)
        self._ordinary = np.setdiff1d(np.arange(min(tokens, spec.embedding_rows or tokens)), self._special)
        self._probability, self._seed = probability, seed
        self._streams: dict[tuple[int, int], np.random.Generator] = {}

    def mask(self, sequences: Sequence[PerToken]) -> None:
        """In place, give targets to the sequences that bring none."""
        plain = [each for each in sequences if not self._has_targets(each)]
        if not plain:
            return
        if self._mask_id is None:
            raise PadwiseError("task='mlm' needs a mask token, and there is none. Pass a tokenizer= that has one.")
        random, ids = self._stream(), np.concatenate([each["input_ids"] for each in plain])
        is_maskable = np.concatenate([each[MASKABLE] for each in plain])
        candidates = np.flatnonzero(is_maskable & ~np.isin(ids, self._special))
        targets = candidates[random.random(candidates.size) < self._probability]
        if candidates.size and not targets.size:  # the loss would be NaN
            targets = random.choice(candidates, 1)

        labels = np.full_like(ids, IGNORE_INDEX)
        labels[targets] = ids[targets]
        fate = random.random(targets.size)
        ids[targets[fate < 0.8]] = self._mask_id
        ids[targets[fate >= 0.9]] = random.choice(self._ordinary, int((fate >= 0.9).sum()))
        cuts = np.cumsum([len(each["input_ids"]) for each in plain])[:-1]
        for each, own_ids, own_labels in zip(plain, np.split(ids, cuts), np.split(labels, cuts), strict=True):
            each.update(input_ids=own_ids, labels=own_labels)

    def _has_targets(self, sequence: PerToken) -> bool:
        """Say whether the labels are more than a causal model's copy of the ids, whose first one packing takes away."""
        if "labels" not in sequence:
            return False
        ids, labels = sequence["input_ids"], sequence["labels"]
        is_optional = (np.arange(len(ids)) == 0) | ~sequence[MASKABLE] | np.isin(ids, self._special)
        is_copy = (labels == ids) | (is_optional & (labels == IGNORE_INDEX))
        return not is_copy.all()

    def _stream(self) -> np.random.Generator:
        """Return this rank's and worker's random numbers, so that their copies of the collator draw different masks."""
        owner = (rank_and_world_size()[0], worker_seed())
        if owner not in self._streams:
            self._streams[owner] = np.random.default_rng([self._seed, *owner])
        return self._streams[owner]
