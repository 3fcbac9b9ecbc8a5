"""A program that was written against a release keeps working."""

from compatibility.interface import MODEL, STORED, interface
from serving import serving

from padwise.audit.rules.registry import RULES

# Changed on purpose. CHANGELOG.md has the upgrade step for each.
CHANGED = {
    "command generate --no-row-settings: a switch, default True",
    "command generate --row-settings: a switch, default True",
}


def test_all_that_was_released_is_still_there():
    released = set((STORED / "interface.txt").read_text("utf-8").splitlines())
    with serving(MODEL) as server:
        assert sorted(released - CHANGED - interface(server, [rule.name for rule in RULES])) == []
