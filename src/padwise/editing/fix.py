"""`fix`: apply the rules' fixes one at a time, checking each, then write the copy and check that."""

import os
import shutil
import tempfile
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import partial, reduce
from pathlib import Path
from typing import Any

from typing_extensions import Unpack

from padwise.audit.checks.model import check
from padwise.audit.finding import Finding
from padwise.audit.fixes import Edit, Fix
from padwise.audit.ignores import for_a_copy
from padwise.audit.measure.release.tensors import has_weights
from padwise.audit.report.report import Report
from padwise.audit.rules.registry import RULES, known_rules
from padwise.checkpoint.checkpoint import Checkpoint
from padwise.checkpoint.reading import read_with_original
from padwise.editing.change import CannotEdit, FileChange
from padwise.editing.folder.draft import FolderDraft
from padwise.editing.folder.edits import edit_folder
from padwise.editing.gguf.draft import GgufDraft
from padwise.editing.source import files_under, inputs_of, require_files, require_whole
from padwise.encoding.sample_texts import SAMPLES
from padwise.errors import PadwiseError
from padwise.options import ModelOptions, require_among, with_options
from padwise.records.outputs.file import atomic_file, check_target
from padwise.records.outputs.folder import atomic_folder, check_folder_target

Draft = FolderDraft | GgufDraft

_SLOW_RULES = [rule.name for rule in RULES if rule.is_slow]


@dataclass(frozen=True)
class Fixed:
    finding: Finding
    is_safe: bool
    changes: tuple[FileChange, ...]


@dataclass(frozen=True)
class FixResult:
    """What `fix` did, or would do.

    Attributes:
        fixed: Each `finding` that was repaired, with its `changes`, and whether the fix `is_safe`.
        changes: Every edit, with its `file`, `key`, `before` and `after`.
        refusals: For each rule whose fix could not be applied, the reason.
        report: The check of the repaired model.
    """

    fixed: list[Fixed]
    changes: list[FileChange]
    refusals: dict[str, str]
    report: Report


@with_options
def fix(
    model: str | os.PathLike[str],
    output: str | os.PathLike[str] | None = None,
    *,
    diff: bool = False,
    unsafe: bool = False,
    against: str | os.PathLike[str] | None = None,
    base: str | os.PathLike[str] | None = None,
    weights: bool = True,
    ignore: Collection[str] = (),
    overwrite: bool = False,
    **options: Unpack[ModelOptions],
) -> FixResult:
    """Write a repaired copy of a model. Its own files are never changed.

    >>> [(change.key, change.after) for change in fix("openai-community/gpt2").changes]
    [('pad_token', '<|endoftext|>')]

    Args:
        model: A hub id, a folder, an adapter or a GGUF file.
        output: The folder to write, or for a GGUF model a file. With None, only say what would change.
        diff: Only say what would change.
        unsafe: Also apply fixes that may change the ids of ordinary text, or the model's logits.
        against: The model that it was made from, out of which a lost template, stop id or pooling is restored.
        base: An adapter's base, in place of the one that it names.
        weights: Whether to read the weights. Without them, their files are copied as they are, even LFS pointers.
        ignore: Names of rules whose findings are left alone. "missing-pad:old/*" names one for some files.
        overwrite: Replace `output` if it exists, with all that is in it.
    """
    require_among(options, ModelOptions)
    ignore = known_rules(ignore)
    require_files(model, options.get("tokenizer"))
    source, original = read_with_original(model, against, base, options)
    source = source if weights else source.without_weights()
    require_whole(source)
    ignore = for_a_copy(ignore, source.name)
    if original and not (has_weights(original) and has_weights(source)):  # no fix needs them, so none are downloaded
        original = original.without_weights()
    target = None if output is None or diff else Path(output).expanduser()
    if target:
        is_file = source.gguf and target.suffix == ".gguf"
        (check_target if is_file else check_folder_target)(
            target,
            overwrite=overwrite,
            inputs=[*inputs_of(source, options.get("chat_template")), *(inputs_of(original, None) if original else ())],
        )
        source = source.with_weights()

    with tempfile.TemporaryDirectory(prefix="padwise-") as scratch:
        start: Draft = GgufDraft.of(source) if source.gguf else FolderDraft.of(source, Path(scratch))
        recheck = partial(
            check, against=original, ignore=ignore, weights=weights, trust_remote_code=source.trust_remote_code
        )
        quick = partial(recheck, against=_for_each_edit(original, source, unsafe), ignore=[*ignore, *_SLOW_RULES])
        draft, fixed, refusals = _repaired(start, unsafe, quick)
        if target:
            report = _write(draft, target, source, partial(recheck, base=base if source.adapter else None), overwrite)
        else:  # the rows that it would start are not written anywhere
            is_stale = isinstance(draft, FolderDraft) and draft.fresh_ids
            report = recheck(draft.checkpoint, ignore=[*ignore, *(["weights-do-not-fit"] if is_stale else [])])
    left = {finding.rule for finding in report.findings}
    refusals = {rule: reason for rule, reason in refusals.items() if rule in left}
    report = replace(report, model=str(target or source.name), _known_paths=None)
    return FixResult(fixed, list(draft.changes), refusals, report)


def _for_each_edit(original: Checkpoint | None, source: Checkpoint, unsafe: bool) -> Checkpoint | None:
    """Return the original to check each edit against, if possible without its weights, which are slow to compare.

    Only a replaced template needs them, to show that it was not trained with.
    """
    if original is None:
        return None
    old, new = (each.template and each.template.whole_text for each in (original, source))
    return original if unsafe and old and new and old != new else original.without_weights()


def _repaired(
    draft: Draft, unsafe: bool, recheck: Callable[[Checkpoint], Report]
) -> tuple[Draft, list[Fixed], dict[str, str]]:
    """Apply fixes until none is left to try, since one fix can cause or cure another finding."""
    fixed, refusals, tried = list[Fixed](), dict[str, str](), list[tuple[str, Fix]]()
    findings = recheck(draft.checkpoint).findings
    while open_fixes := [
        (finding, each)
        for finding in findings
        for each in finding._fixes
        if (each.is_safe or unsafe) and (finding.rule, each) not in tried
    ]:
        finding, chosen = open_fixes[0]
        tried.append((finding.rule, chosen))
        try:
            candidate = reduce(_edited, chosen.edits, draft)
            remaining = recheck(candidate.checkpoint).findings
            if finding in remaining or candidate.checkpoint.unreadable:
                raise CannotEdit("transformers does not follow the edit for this model. Mend it by hand.")
            if chosen.is_safe and _ordinary_ids(candidate.checkpoint) != _ordinary_ids(draft.checkpoint):
                raise CannotEdit("The edit would change the ids of ordinary text. Mend it by hand.")
        except CannotEdit as refusal:
            refusals[finding.rule] = str(refusal)
            continue
        fixed.append(Fixed(finding, chosen.is_safe, candidate.changes[len(draft.changes) :]))
        draft, findings = candidate, remaining
    return draft, fixed, refusals


def _edited(draft: Draft, edit: Edit) -> Draft:
    return draft.edited(edit) if isinstance(draft, GgufDraft) else edit_folder(draft, edit)


def _ordinary_ids(checkpoint: Checkpoint) -> Any:
    tokenizer = checkpoint.tokenizer
    return None if tokenizer is None else tokenizer(list(SAMPLES), add_special_tokens=False, verbose=False)["input_ids"]


def _write(
    draft: Draft, target: Path, source: Checkpoint, recheck: Callable[[Path], Report], overwrite: bool
) -> Report:
    if isinstance(draft, GgufDraft) and target.suffix == ".gguf":
        if draft.other_parts:
            raise PadwiseError(f"{source.name}: is split into several files. Give a folder as the output.")
        with atomic_file(target, overwrite=overwrite) as file:
            draft.write(file)
        return recheck(target)
    with atomic_folder(target, overwrite=overwrite) as folder:
        if isinstance(draft, FolderDraft):
            draft.write(folder)
            return recheck(folder)
        path = draft.gguf.path
        for other in files_under(path.parent) if Path(source.name).is_dir() else draft.other_parts:
            if other != path:
                (copy := folder / other.relative_to(path.parent)).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(other, copy)
        with (folder / path.name).open("wb") as file:
            draft.write(file)
        return recheck(folder / path.name)
