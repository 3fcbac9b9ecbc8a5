"""A program that follows a release's docs keeps working. interface.txt lists what those docs show."""

from compatibility.interface import MODEL, STORED, interface
from serving import serving

from padwise.audit.rules.registry import RULES

# Each released line that was changed on purpose, and what it is now. CHANGELOG.md has the upgrade step.
CHANGED = {
    f"command generate {flag}: a switch, default True": f"command generate {flag}: a switch, default False"
    for flag in ("--row-settings", "--no-row-settings")
}
CHANGED |= {
    line.format(1024): line.format(None)
    for line in [
        f"command {name} --max-batch-tokens: one value, default {{}}" for name in ("classify", "embed", "serve")
    ]
    + [f"python {name} takes max_batch_tokens={{}}, keyword-only" for name in ("Classifier", "Embedder")]
}
CHANGED["python Generator takes max_step_tokens=512, keyword-only"] = (
    "python Generator takes max_step_tokens=None, keyword-only"
)


def test_all_that_was_documented_is_still_there():
    released = {CHANGED.get(line, line) for line in (STORED / "interface.txt").read_text("utf-8").splitlines()}
    with serving(MODEL) as server:
        assert sorted(released - interface(server, [rule.name for rule in RULES])) == []
