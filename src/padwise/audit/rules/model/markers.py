"""The markers that a template means as tokens and the vocabulary lacks, and how to add them."""

import shlex

from padwise.audit.rules.subject import Subject
from padwise.checkpoint.stops import turn_ends


def missing_markers(subject: Subject) -> list[str]:
    """List the template's markers that should be tokens and are not in the vocabulary, turn ends first."""
    markers, ends = subject.spec.markers, turn_ends(subject.checkpoint)
    unknown = [marker.token for marker in markers if marker.id is None]
    missing = [text for text in unknown if text.startswith("<") and (text in ends or set(text) & set("|｜_"))]
    # A template with a heading for each role, and with no token but BOS and EOS, means the headings as text.
    others = {marker.token for marker in markers if marker.id is not None} | set(ends)
    has_text_headings = len(missing) > 1 and others <= set(subject.checkpoint.role_texts.values())
    return [] if has_text_headings else sorted(missing, key=lambda text: text not in ends)


def adding_markers(subject: Subject) -> str:
    """Say how to add the missing markers. A missing turn end becomes EOS, unless the template writes the old EOS."""
    checkpoint, missing = subject.checkpoint, missing_markers(subject)
    otherwise = "use a template made for this vocabulary"
    if not missing or checkpoint.template is None:
        return f"Stop on that text when generating, or {otherwise}."
    if checkpoint.gguf or checkpoint.adapter:
        return f"Add them to the base model before you train it, or {otherwise}."
    options = ["--chat-template", "FILE"] if checkpoint.given_template else []
    if missing[0] in turn_ends(checkpoint) and "eos_token" not in checkpoint.template.text:
        options += ["--role", "eos"]
    return f"Run `padwise add-tokens MODEL {shlex.join([*missing, *options])} -o DIR` and train it, or {otherwise}."
