"""Rules that hold a model's weights, and what they compute, against its base's."""

from collections.abc import Callable, Collection, Iterator, Mapping

import numpy as np

from padwise.audit.finding import Location
from padwise.audit.release.release import Release
from padwise.audit.release.rows import RowDrift, former_id
from padwise.audit.rules.model.weights import named
from padwise.audit.rules.rule import Problem, Stage, rule
from padwise.audit.rules.subject import Skip, Subject
from padwise.audit.running import NOT_APPLICABLE
from padwise.audit.untrained import untrained_outputs, untrained_tokens
from padwise.checkpoint.checkpoint import Checkpoint
from padwise.checkpoint.files import CONFIG
from padwise.checkpoint.weights.tensors import Table
from padwise.wording import count

_EXPORT_AGAIN = "Merge or save it again from the trained model."
_MOST_JUDGED = 256


@rule("rows-damaged", Stage.RELEASE, "error", "warning")
def rows_damaged(subject: Subject) -> Iterator[Problem]:
    """Rows of the embeddings or of the output head are no longer those that the base learned.

    Tuning turns a row a little. This finds rows that are not numbers, that became zero, changed places or were started
    afresh, and an output head that was replaced by the embeddings, as `resize_token_embeddings` does to flan-t5. Rows
    that the base never learned may change freely. It is a warning where the new rows look trained, and where no row
    resembles the base's, as the model may have been made from another.
    """
    release, model = subject.release, subject.checkpoint
    if model.embeddings is None and release.base.embeddings is not None and not model.base_problem:
        raise Skip("the base has weights, and this model none that can be read")
    if model.input_rows is None:
        subject.require_weights()
        raise Skip("the embeddings are quantised")
    base = release.base
    if base.input_rows is None:
        raise Skip("the base has no weights that can be read" + ("" if base.files.is_local else "; --run fetches them"))
    yield from _damage(subject, "input", base.input_rows, model.input_rows, untrained_tokens)
    if base.head_rows and model.head_rows:
        yield from _damage(subject, "output", base.head_rows, model.head_rows, untrained_outputs)
    elif base.head_rows and subject.spec.architecture.generates and _has_lost_head(release):
        yield Problem(
            f"The base has an output head of its own, {base.head_rows.name}, and this model has none but its input "
            "embeddings. Its predictions are noise.",
            f"{_EXPORT_AGAIN} Keep tie_word_embeddings false, and add tokens with `padwise add-tokens`.",
            [Location(model.gguf.path.name) if model.gguf else Location(CONFIG, "tie_word_embeddings")],
        )


def _has_lost_head(release: Release) -> bool:
    """And the base's was no mere copy of its embeddings."""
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
            yield Problem(message, "Check that --against names the model that it was made from.", where, "warning")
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


@rule("merge-differs", Stage.RELEASE, "error", "warning")
def merge_differs(subject: Subject) -> Iterator[Problem]:
    """With `--run`, and an adapter as the base: the merged model does not give the adapter's logits.

    It was merged into another base, with another scale, or lost the rows that the adapter trained. The difference is
    held against what a right merge leaves, in the precision that the model is stored in. It is a warning where it is
    under a quarter of the adapter's whole effect, as after merging a QLoRA into other weights than it was trained on.
    """
    if subject.run.merge == NOT_APPLICABLE or not subject.release.base.adapter:
        return
    gap = subject.merge
    if gap.merged > 3 * gap.rounding + 1e-4:
        is_unmerged = abs(gap.merged - gap.base) < 0.02 * gap.base
        yield Problem(
            f"Its outputs are {gap.merged:.2g} from the adapter's, where a right merge leaves {gap.rounding:.1g}. "
            f"The base alone is {gap.base:.2g} from them{', so the adapter was not merged' if is_unmerged else ''}.",
            "Merge again: load the adapter's own base in float32, then call PeftModel.from_pretrained(...)"
            ".merge_and_unload(), and save that.",
            severity="warning" if gap.merged < gap.base / 4 else None,
        )
