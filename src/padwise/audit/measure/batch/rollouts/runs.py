"""Find a dry run's samples in its batches, and tell a run that reinforces them from one that only imitates them."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from padwise.audit.measure.batch.parsed_batch import ParsedBatch
from padwise.audit.measure.batch.rollout import Likeness, Rollout, Sample
from padwise.audit.measure.batch.rollouts.letters import Speller
from padwise.audit.measure.batch.rollouts.masks import by_loss_mask, sequences_of
from padwise.audit.measure.batch.rollouts.matching import SampleIndex
from padwise.audit.measure.batch.rollouts.prompts import prompts_of
from padwise.audit.measure.reference.reference import Reference

_CLOSING = 3  # tokens that a template may write after a reply


def read_samples(recorded: Iterable[Mapping[str, Any]], model: str, reference: Reference) -> list[Sample]:
    """Read the recorder's samples, for the check of the `model` of this name."""
    endings = reference.roles.special | reference.roles.ends  # A script may well drop a newline that it stops on.
    return [
        Sample(
            tuple(each["prompt"]),
            tuple(each["ids"]),
            each["has_stopped"] and each["ids"][-1] in endings,
            each.get("may_end_in_pad", False),
            each.get("model", model) == model,
        )
        for each in recorded
    ]


def with_samples(
    batches: Sequence[ParsedBatch],
    samples: Sequence[Sample],
    reference: Reference,
    *,
    has_trainer: bool = False,
    teaches_preferences: bool = False,
) -> list[ParsedBatch]:
    """Give each batch the rollouts that are found in it. One that trains on samples is cut down to its prompts."""
    if not samples or not batches or not reference.spec.architecture.is_causal_lm:
        return list(batches)
    roles = reference.roles
    index = SampleIndex(samples, Speller(reference.checkpoint.backend, roles.special), roles, batches[0].only_pads)
    found = [
        list(map(index.locate, sequences_of(batch.whole or batch))) if batch.is_trained or batch.is_prompt else []
        for batch in batches
    ]
    trained = [batch.observed for batch in batches if batch.is_trained]
    is_reinforced = not teaches_preferences and any(each.is_sampled or each.lowers_tokens for each in trained)
    weights = {each.loss_weight for each in trained}
    is_imitated = not is_reinforced and (has_trainer or (len(weights) == 1 and None not in weights))
    # A model may well answer an evaluation's prompt as its data does. That does not make the data a rollout.
    rows = [each for batch, rollouts in zip(batches, found, strict=True) if batch.is_trained for each in rollouts]
    alike = [each for each in rows if all(span.likeness is not Likeness.SIMILAR_TEXT for span in each.spans[-1:])]
    is_related = is_reinforced or 2 * sum(map(_ends_in_sample, alike)) > len(rows)

    def read(batch: ParsedBatch, rollouts: Sequence[Rollout]) -> ParsedBatch:
        if batch.is_trained and not (is_related and any(each.spans for each in rollouts)):
            # It may be RL on a text that the script made of each sample, or training that has nothing to do with them.
            answers_prompts = 2 * sum(map(index.follows_a_prompt, rollouts)) > len(rollouts)
            may_be_rl = not is_imitated and not teaches_preferences and (is_reinforced or answers_prompts)
            return replace(batch, has_unmatched_samples=may_be_rl and not batch.is_sampled)
        if not any(each.spans or each.quotes for each in rollouts):
            return batch
        if not batch.is_trained:
            whole_prompts = [replace(each, prompt_length=each.prompt_length or len(each.ids)) for each in rollouts]
            return replace(batch, rollouts=whole_prompts)
        is_taught = not any(span.sample and span.sample.is_own for each in rollouts for span in each.spans)
        whole = replace(batch.whole or batch, is_imitated=is_imitated or is_taught)
        is_intact = all(each.prompt_length and not each.changed_span for each in rollouts)
        if whole.is_imitated and not (is_intact and all(map(_ends_in_sample, rollouts))):
            # It is data like any other. A loss that follows rewards may have its samples from a copy of the model.
            return batch if is_taught and not is_reinforced else replace(whole, rollouts=rollouts)
        return prompts_of(whole, by_loss_mask(whole, rollouts))

    return [replace(read(*each), has_seen_sampler=True) for each in zip(batches, found, strict=True)]


def _ends_in_sample(rollout: Rollout) -> bool:
    """Say whether a sequence has samples, and trains little or nothing after its last."""
    if not rollout.spans:
        return False
    return rollout.trained is None or int(rollout.trained[rollout.spans[-1].end :].sum()) <= _CLOSING
