"""Rules that compare a model's weights, and what they compute, with its base's."""

from collections.abc import Callable, Collection, Iterator, Mapping

import numpy as np

from padwise.audit.finding import Location
from padwise.audit.measure.model.untrained import untrained_outputs, untrained_tokens
from padwise.audit.measure.release.configs import LABELS
from padwise.audit.measure.release.missing import lost_from_layers, lost_outside_layers, misshapen, under_wrapper_names
from padwise.audit.measure.release.release import Release
from padwise.audit.measure.release.rows import RowDrift, former_id
from padwise.audit.measure.release.tensors import INDEX, has_weights, lacks_adapter_weights, offers_weights
from padwise.audit.measure.release.weights import DAMAGED, TensorChange, are_as_initialised, have_rows_reordered
from padwise.audit.measure.run.run import NOT_APPLICABLE
from padwise.audit.rules.model.weights import named
from padwise.audit.rules.rule import Problem, Stage, rule
from padwise.audit.rules.subject import Skip, Subject
from padwise.checkpoint.checkpoint import Checkpoint
from padwise.checkpoint.files import ADAPTER_WEIGHTS, CONFIG
from padwise.checkpoint.weights.embeddings import is_head, is_input, module_of, plain_name
from padwise.checkpoint.weights.tensors import Table
from padwise.wording import count, listed

_EXPORT_AGAIN = "Merge or save it again from the trained model."
_RIGHT_BASE = "Check that --against names the model that it was made from."
_MOST_JUDGED = 256
_LIGHTLY_MOVED = 0.45  # of a matrix's norm, which leaves a cosine of 0.9
_MOST_UNMATCHED = 0.25  # of the values
_FEW = 0.1  # of the matrices. Fine-tuning changes more
# Rises of the loss, in nats for each token.
_PAST_ROUNDING = 0.1
_PAST_DRIFT = 0.5
_PAST_TUNING = 1.0
_BETTER_THAN_CHANCE = 1.0
_FAR_STATES = 0.2  # of the norm of the base's hidden states


@rule("rows-damaged", Stage.RELEASE, "error", "warning", is_slow=True)
def rows_damaged(subject: Subject) -> Iterator[Problem]:
    """Rows of the embeddings or of the output head have lost what the base learned.

    Tuning changes a row's direction only a little. The rule finds rows that are NaN, became zero, changed places or
    were initialised anew. It also finds an output head that was replaced by the embeddings, as
    `resize_token_embeddings` does to flan-t5. Rows that the base never learned may change freely.

    It is a warning if the new rows look trained. It is also a warning if a trained model has no row that resembles the
    base's, as the model may have a different base.
    """
    release, model = subject.release, subject.checkpoint
    if model.embeddings is None and release.base.embeddings is not None and not model.base_problem:
        raise Skip("the base has weights, and this model none that can be read")
    if model.input_rows is None:
        subject.require_weights()
        raise Skip("the embeddings are quantised")
    base = release.base
    if base.input_rows is None:
        raise Skip("the base has no weights that can be read")
    # The base's rows are read without their LoRA, which `merge-differs` judges.
    with_lora = base.adapter.tables_with_lora if base.adapter and release.is_merge else set()
    if "embeddings" not in with_lora and not release.is_merged_into_tied:
        yield from _damage(subject, "input", base.input_rows, model.input_rows, untrained_tokens)
    if base.head_rows and model.head_rows and "head" not in with_lora:
        yield from _damage(subject, "output", base.head_rows, model.head_rows, untrained_outputs)
    elif base.head_rows and not model.head_rows and subject.spec.architecture.generates and _has_lost_head(release):
        yield Problem(
            f"The base has an output head of its own, {base.head_rows.name}, and this model has none but its input "
            "embeddings. Its predictions are noise.",
            f"{_EXPORT_AGAIN} Keep tie_word_embeddings false, and add tokens with `padwise add-tokens`.",
            [Location(model.gguf.path.name) if model.gguf else Location(CONFIG, "tie_word_embeddings")],
        )


def _has_lost_head(release: Release) -> bool:
    """Say whether the model has lost its base's own head, one that was no mere copy of the embeddings."""
    base, found = release.base, release.model.embeddings
    if found is None or found.quantised or base.head_rows is None or base.input_rows is None:
        return False
    is_same_shape = base.head_rows.shape == base.input_rows.shape
    return not (is_same_shape and RowDrift.between(base.head_rows, base.input_rows, 4096).is_related)


def _damage(
    subject: Subject,
    kind: str,
    before: Table,
    after: Table,
    untrained: Callable[[Checkpoint, Collection[int]], Mapping[int, object]],
) -> Iterator[Problem]:
    base, where = subject.release.base, [Location(after.file, after.name)]
    is_same_width = before.shape[1:] == after.shape[1:]
    drift = RowDrift.between(before, after, base.token_count or len(before)) if is_same_width else None
    if drift is None or not (drift.is_related or np.isnan(drift.cosines).any()):
        middle = len(after) // 2
        if drift and (former := former_id(after[[middle]][0], before)) not in (None, middle):
            yield Problem(
                f"The {kind} rows have changed places: row {middle} is the base's {former}.", _EXPORT_AGAIN, where
            )
        else:
            message = (
                f"The {kind} rows bear no resemblance to the base's. The model was made from another, or lost them."
            )
            yield Problem(message, _RIGHT_BASE, where, None if subject.release.trains_nothing else "warning")
        return
    if broken := np.flatnonzero(np.isnan(drift.cosines)).tolist():
        message = f"The {kind} row of {named(subject, broken)} is not a number, so the model's output will not be."
        yield Problem(message, "Go back to a checkpoint from before the overflow, or save in bfloat16.", where)
        return
    # A pad's row means nothing, and a token that was renamed is meant to learn anew.
    pads = {token.id for spec in (subject.spec, subject.release.base_spec) if (token := spec.pad) and token != spec.eos}
    lost = [i for i in drift.lost_ids.tolist() if i not in pads and base.text_of(i) == subject.checkpoint.text_of(i)]
    judged = lost[:: len(lost) // _MOST_JUDGED + 1]
    free = untrained(base, judged)
    if learned := [each for each in judged if each not in free]:
        former = former_id(after[learned[:1]][0], before)
        place = f" The first is now the base's row {former}." if former is not None else ""
        rows = count(len(lost) * len(learned) // len(judged), f"{kind} row")
        yield Problem(
            f"{rows} lost what the base had learned, while the others kept it: {named(subject, learned)}.{place}",
            f"{_EXPORT_AGAIN} If you started these rows afresh and trained them, ignore this rule.",
            where,
            None if former is not None or untrained(subject.checkpoint, learned) else "warning",
        )


@rule("weights-damaged", Stage.RELEASE, "error", "warning", is_slow=True)
def weights_damaged(subject: Subject) -> Iterator[Problem]:
    """Tensors have lost what the base had learned: they were initialised anew, are zero or NaN, or are missing.

    transformers initialises a tensor at random when it finds none under the expected name, and the next save keeps the
    random values. A trained matrix still resembles the base's. The rule finds matrices that are no closer to the base's
    than a random matrix is. It is a warning if the other matrices have moved far too and these look trained, as the
    model may have another base. A new head for another task, and the tensors that an adapter trains, may change freely.

    The rule also finds tensors that transformers will not load: those that were saved under a wrapper's names, such as
    `_orig_mod` or `base_layer`, and those that are empty or have lost their shape, as a shard under ZeRO-3 has.
    """
    release = subject.release
    if isinstance(weights := release.weights, str):
        raise Skip(weights)
    damaged = [each for each in weights.having(*DAMAGED) if _must_be_kept(subject, each)]
    for state in DAMAGED:
        if not (tensors := [each for each in damaged if each.state == state]):
            continue
        names, where = listed(each.name for each in tensors), [Location(each.file, each.name) for each in tensors[:20]]
        stands_out = (weights.usual_distance or 0) < _LIGHTLY_MOVED and 2 * len(tensors) < weights.matrices
        if state != "unrelated":
            yield Problem(f"Unlike the base's, the values of {names} are {state}.", _EXPORT_AGAIN, where)
        elif have_rows_reordered(release.model, release.base, tensors):
            yield Problem(
                f"The rows of {names} are the base's, in another order.",
                "Convert it again. A converter that permutes the rotary rows of queries and keys must put them back.",
                where,
            )
        elif release.trains_nothing or stands_out or are_as_initialised(release.model, tensors):
            yield Problem(
                f"Nothing of the base's is left in {count(len(tensors), 'tensor')}, as if initialised anew: {names}.",
                f"{_EXPORT_AGAIN} If you started them afresh and trained them, ignore this rule.",
                where,
            )
        else:
            message = f"{len(tensors):,} of {weights.matrices:,} matrices bear no resemblance to the base's: {names}."
            yield Problem(message, _RIGHT_BASE, where, "warning")
    sides = (release.model, release.base)
    if missing := lost_from_layers(*sides, weights) + lost_outside_layers(*sides, weights):
        yield Problem(
            f"The base has {listed(missing)}, and this model does not. transformers initialises what is missing anew.",
            _EXPORT_AGAIN,
            [Location(release.model.files.weights_entry, name) for name in missing[:20]],
        )
    if wrapped := under_wrapper_names(*sides):
        yield Problem(
            f"A wrapper's name is part of the name of {count(len(wrapped), 'tensor')}, such as {wrapped[0]}. "
            "transformers does not load such a tensor, and initialises its parameter anew.",
            "Save the model from inside its wrappers, as `accelerator.unwrap_model(model, keep_torch_compile=False)` "
            "gives it. Merge an adapter with merge_and_unload() first.",
            [Location(release.model.files.weights_entry, name) for name in wrapped[:20]],
        )
    if unfit := misshapen(release.model, weights):
        yield Problem(
            f"The shape of {listed(unfit)} is not the one that the config gives. The model will not load, or with "
            "ignore_mismatched_sizes will initialise such a tensor anew.",
            f"{_EXPORT_AGAIN} If training sharded the weights, gather them before you save.",
            [Location(release.model.files.weights_entry, name) for name in unfit[:20]],
        )


def _must_be_kept(subject: Subject, tensor: TensorChange) -> bool:
    """Say whether damage to a tensor counts. Training may replace some, and `rows-damaged` judges the embeddings."""
    release, module = subject.release, module_of(tensor.name)
    is_in_a_layer = INDEX.search(tensor.name) is not None
    if not is_in_a_layer and (is_input(module) or is_head(module)) and release.model.input_rows:
        return False
    if tensor.state == "not a number":
        return True
    adapters = [each.adapter for each in (release.model, release.base) if each.adapter]
    if release.model.adapter and tensor.state == "zero" and tensor.file == ADAPTER_WEIGHTS:
        return True
    own = tensor.name.rpartition(".")[0]
    if any(f".{own}." in f".{plain_name(table.name)}" for adapter in adapters for table in adapter.tables):
        return False
    head, base_head = (each.architecture.head for each in (subject.spec, release.base_spec))
    is_for_a_task = not is_in_a_layer and (head.classifies or "pooler" in tensor.name)
    is_same_task = head.classifies and head is base_head and all(each.key != LABELS for each in release.settings)
    if is_for_a_task and not (is_same_task and release.is_copy):
        return False
    return tensor.is_matrix or is_in_a_layer or tensor.state == "unrelated"


@rule("worse-than-base", Stage.RELEASE, "error", "warning")
def worse_than_base(subject: Subject) -> Iterator[Problem]:
    """With `--run`: the model predicts the same text clearly worse than the model that it was made from.

    padwise measures the loss on the first 24 rows of DATA, or on built-in samples. The loss is on the next token, on
    masked tokens or on an encoder-decoder's answer. A copy or a merge trains nothing, so a rise of 0.1 is an error. A
    model with no language head is judged by its hidden states, and only if it is a copy.

    Training may raise the loss on unrelated text, so after training a rise of 0.5 is a warning. Such a rise is an error
    in these cases:
    - The text is DATA with answers to imitate.
    - Under a tenth of the matrices changed, or a matrix is damaged.
    - Half of the base's lead over chance is gone.
    - The loss on the built-in samples rose by 1.
    """
    if subject.run.scores == NOT_APPLICABLE:
        return
    release, scores = subject.release, subject.scores
    is_untrained = release.trains_nothing or release.is_merge
    mend = f"{_EXPORT_AGAIN} If its weights are the base's, compare the two {CONFIG} files."
    if scores.loss is None or scores.base_loss is None or scores.chance is None:
        if is_untrained and (scores.distance or 0) > _FAR_STATES:
            yield Problem(f"{scores.in_short} Nothing was trained, so they should be the same.", mend)
        return
    rise, lead = scores.loss - scores.base_loss, scores.chance - scores.base_loss
    if is_untrained and rise > _PAST_ROUNDING:
        yield Problem(f"{scores.in_short} Nothing was trained, so they should be the same.", mend)
    elif rise > _PAST_DRIFT and scores.is_imitated:
        remedy = f"{_EXPORT_AGAIN} If it was tuned on other text, give that as DATA."
        yield Problem(f"{scores.in_short} Training on such rows would have lowered it.", remedy)
    elif rise > _PAST_DRIFT and lead > _BETTER_THAN_CHANCE:
        remedy = "If it was tuned, give its training rows as DATA, to compare the loss on those."
        if rise > lead / 2 or (rise > _PAST_TUNING and not scores.is_from_data) or not _looks_tuned(release):
            yield Problem(f"{scores.in_short} Sound fine-tuning does not do that.", f"{_EXPORT_AGAIN} {remedy}")
        else:
            yield Problem(f"{scores.in_short} Training on narrow data can do that.", remedy, severity="warning")


def _looks_tuned(release: Release) -> bool:
    """Say whether many matrices have moved and none is damaged. Assume so if the weights were not compared."""
    if isinstance(weights := release.weights, str) or release.model.adapter:
        return True
    moved = [each for each in weights.having("changed", "reshaped", "not compared") if each.is_matrix]
    return len(moved) >= _FEW * weights.matrices and not any(
        INDEX.search(each.name) for each in weights.having(*DAMAGED)
    )


@rule("release-not-compared", Stage.RELEASE, "error")
def release_not_compared(subject: Subject) -> Iterator[Problem]:
    """A part of the comparison with the base could not be made.

    The cause is one of these:
    - Only one of the two models has weights.
    - Their tensors have different names, as after quantising.
    - `--run` cannot run the base.
    - The templates differ, and the base's template renders no chat.

    With `--no-weights`, or with a base that is only a tokenizer, padwise compares just the other files.
    """
    release, scores = subject.release, subject.run.scores
    model, base = release.model, release.base
    has_new_template = base.template and model.template and base.template.whole_text != model.template.whole_text
    if has_new_template and all(chat.before is None for chat in release.chats):
        yield Problem(
            "The chat templates differ, and the base's renders none of the chats, so they were not compared.",
            "Give DATA with chats that it takes. If the base's template is broken, ignore this rule.",
            unchecked="the template against the base's",
        )
    if model.base_problem or base.base_problem or lacks_adapter_weights(base):  # which `incomplete-check` reports
        return
    if isinstance(scores, str) and not isinstance(subject.run.probe, str):
        yield Problem(
            f"The loss was not compared with the base's: {scores}.",
            "Give --against a model that can be run, or leave out --run.",
            unchecked="the loss against the base's",
        )
    elif isinstance(scores, str) and (reason := _why_weights_were_missed(release)):
        yield Problem(
            f"The weights were not compared with the base's: {reason}.",
            (
                "Pass --run, to compare the two models' loss. "
                if has_weights(model) and has_weights(base) and not release.is_conversion
                else ""
            )
            + "To compare only the other files, pass --no-weights.",
            unchecked="the weights against the base's",
        )


def _why_weights_were_missed(release: Release) -> str | None:
    """Say why the weights were not compared. Return None if they were, were left out on purpose, or do not exist."""
    sides, weights = (release.model, release.base), release.weights
    if not isinstance(weights, str):
        # Of a GGUF file, the report lists the tensors that its converter rebuilt. No run could make up for those.
        is_missed = not weights.matrices if release.is_conversion else weights.unmatched > _MOST_UNMATCHED
        return f"{weights.unmatched:.0%} of them have other names, or are quantised" if is_missed else None
    are_models = all(each.reads_weights and (has_weights(each) or CONFIG in each.files.paths) for each in sides)
    return weights if are_models and any(map(offers_weights, sides)) else None
