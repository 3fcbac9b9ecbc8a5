"""On an adapter, many faults lie in its base's files. Their remedies have to say so."""

import shlex
from dataclasses import replace

from padwise.audit.finding import Finding
from padwise.audit.fixes import AddStop, AddToken, Edit, GrowRows, SetKey, SetRoleId
from padwise.checkpoint.checkpoint import Checkpoint
from padwise.checkpoint.files import CONFIG, GENERATION_CONFIG

_CONFIGS = (CONFIG, GENERATION_CONFIG)


def with_owner(finding: Finding, checkpoint: Checkpoint, against: Checkpoint | None) -> Finding:
    """Drop the fixes that an adapter's folder cannot take, and point the remedy at the base instead."""
    adapter, base = checkpoint.adapter, checkpoint.files
    if adapter is None or adapter.files.folder == base.folder or checkpoint.base_problem:
        return finding
    has_tokenizer = checkpoint.tokenizer_files is not base
    own = tuple(fix for fix in finding._fixes if has_tokenizer and not any(map(_edits_model, fix.edits)))
    if own:
        return replace(finding, _fixes=own)
    if finding._fixes:
        command = ["padwise", "fix", base.name]
        command += ["--tokenizer", checkpoint.tokenizer_files.name] if has_tokenizer else []
        command += ["--against", against.name] if against else []
        command += ["--unsafe"] if finding.fix == "unsafe" else []
        remedy = (
            f"The file to change is the base's. Write a repaired base with `{shlex.join(command)} -o DIR`, and load "
            "or merge the adapter on that (--base DIR)."
        )
        return replace(finding, remedy=remedy, _fixes=())
    of_base = {*_CONFIGS, *base.paths} - ({*checkpoint.tokenizer_files.paths} - {*_CONFIGS} if has_tokenizer else set())
    if finding.locations and all(location.file in of_base for location in finding.locations):
        return replace(finding, remedy=f"{finding.remedy} That file is in the base, {base.name}.")
    return finding


def _edits_model(edit: Edit) -> bool:
    """Say whether an edit changes the model's configs or weights, and not only its tokenizer."""
    if isinstance(edit, SetKey):
        return edit.file in _CONFIGS
    return isinstance(edit, SetRoleId | AddStop | GrowRows | AddToken)
