"""A program that follows a release's docs keeps working. interface.txt lists what those docs show."""

from compatibility.interface import MODEL, STORED, interface
from serving import serving

from padwise.audit.rules.registry import RULES

# Each released line that was changed on purpose, and what it is now. CHANGELOG.md has the upgrade step.
CHANGED = {
    f"command generate {flag}: a switch, default True": f"command generate {flag}: a switch, default False"
    for flag in ("--row-settings", "--no-row-settings")
}


def test_all_that_was_documented_is_still_there():
    released = {CHANGED.get(line, line) for line in (STORED / "interface.txt").read_text("utf-8").splitlines()}
    with serving(MODEL) as server:
        assert sorted(released - interface(server, [rule.name for rule in RULES])) == []
