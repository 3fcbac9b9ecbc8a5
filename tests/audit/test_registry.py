"""What holds for the rules as a whole."""

from faults import CASES
from tiny import BOS, EOS

from padwise import check
from padwise.audit.rules.registry import RULES
from padwise.audit.rules.rule import Stage


def test_no_rule_that_is_only_a_note_shares_its_name():
    notes = [rule for rule in RULES if rule.severities == ("note",)]
    assert [note.name for note in notes if sum(rule.name == note.name for rule in RULES) > 1] == []


def test_a_rule_explains_only_warnings_on_batches():
    warnings = {rule.name for rule in RULES if rule.stage is Stage.BATCH and "warning" in rule.severities}
    assert {name for rule in RULES for name in rule.explains} <= warnings


def test_ignoring_a_model_s_notes_silences_no_error_in_its_data(folder):
    for change in CASES["template-adds-bos"][0][1:]:
        change(folder)
    notes = [each.rule for each in check(folder).findings if each.severity == "note"]
    assert "template-adds-bos" in notes
    report = check(folder, [{"input_ids": [BOS, BOS, 5, EOS]}], ignore=notes)
    assert [each.rule for each in report.findings if each.severity == "error"] == ["double-bos"]
