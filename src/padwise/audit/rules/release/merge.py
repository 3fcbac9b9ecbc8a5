"""The rule that holds a merged model against the adapter that it was made of."""

from collections.abc import Iterator

from padwise.audit.finding import Location
from padwise.audit.measure.release.merge import share_of_update
from padwise.audit.measure.release.release import Release
from padwise.audit.measure.run.run import NOT_APPLICABLE
from padwise.audit.rules.rule import Problem, Stage, rule
from padwise.audit.rules.subject import Subject
from padwise.checkpoint.files import CONFIG
from padwise.wording import listed

_MERGE_AGAIN = (
    "Merge again: load the adapter's own base in float32, then call PeftModel.from_pretrained(...)"
    ".merge_and_unload(), and save that."
)
_SAME_SCALE = 0.15


@rule("merge-differs", Stage.RELEASE, "error", "warning")
def merge_differs(subject: Subject) -> Iterator[Problem]:
    """With an adapter as the base: the merged model does not give the adapter's logits.

    The merge used the wrong base or the wrong scale, or lost the rows that the adapter trained. padwise allows for the
    rounding that a correct merge leaves, in the precision that the model is stored in. It is a warning if the
    difference is under a quarter of the adapter's whole effect, as when a QLoRA is merged into weights that it was not
    trained on. Without `--run`, the rule finds three faults: a merge that left all the base's tensors unchanged,
    one at the wrong scale, and a LoRA on the head or on the embeddings that was merged while the two were
    tied.
    """
    release = subject.release
    if (adapter := release.base.adapter) and release.is_merged_into_tied:
        yield Problem(
            f"The adapter has a LoRA on the {listed(adapter.tables_with_lora)} alone, and this model's embeddings and "
            "head are still tied. The merge has changed both, so the model is not the one that was trained.",
            "Before you merge, give the head a copy of its matrix, and set config.tie_word_embeddings to False.",
            [Location(CONFIG, "tie_word_embeddings")],
        )
        return
    share = share_of_update(release.model, release.base) if release.is_merge and not release.is_conversion else None
    if share is not None and abs(share - 1) > _SAME_SCALE:
        yield Problem(
            f"The merge has added the adapter's update at {share:.2g} times the scale that it was trained with.",
            f"{_MERGE_AGAIN} A merge of your own must scale by lora_alpha / r, or under use_rslora by "
            "lora_alpha / sqrt(r).",
        )
        return
    if isinstance(subject.run.merge, str) and _is_unmerged(release):
        yield Problem("Every tensor is that of the adapter's base, so the adapter was not merged.", _MERGE_AGAIN)
        return
    if subject.run.merge == NOT_APPLICABLE or not release.base.adapter:
        return
    gap = subject.merge
    if gap.merged > 3 * gap.rounding + 1e-4:
        is_unmerged = abs(gap.merged - gap.base) < 0.02 * gap.base
        yield Problem(
            f"Its outputs are {gap.merged:.2g} from the adapter's, where a right merge leaves {gap.rounding:.1g}. "
            f"The base alone is {gap.base:.2g} from them{', so the adapter was not merged' if is_unmerged else ''}.",
            _MERGE_AGAIN,
            severity="warning" if gap.merged < gap.base / 4 else None,
        )


def _is_unmerged(release: Release) -> bool:
    """Say whether a merge left every tensor as it was, though its LoRA has an effect."""
    if release.base.adapter is None or not (release.is_merge and release.has_same_tensors):
        return False
    return any(table.read and table[:].any() for table in release.base.adapter.tables if ".lora_B." in table.name)
