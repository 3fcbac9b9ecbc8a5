"""Rules on what rows of training data teach: their columns, their tool calls, and their pairs."""

from collections.abc import Iterator

from padwise.audit.finding import Severity
from padwise.audit.measure.evidence import Evidence
from padwise.audit.rules.rule import Problem, Stage, rule
from padwise.audit.rules.subject import Needs, Subject
from padwise.checkpoint.chat.probe import takes_as_it_stands
from padwise.messages.message import Repair
from padwise.records.training import TWO_READINGS_OF_A_LABEL
from padwise.records.unread import Content
from padwise.wording import count, listed, share

_SHARE_OF_BROKEN_LINES = 0.1
_PADWISE_MENDS = "or encode with SafeTokenizer or `padwise pack`, which do so"


def elsewhere(subject: Subject) -> str:
    """Say where a fault takes effect that padwise's own encoding would mend."""
    return "under other tools" if subject.has(Needs.DATA_AT_REST) else "in this run"


def unmended_rows(subject: Subject, repair: Repair) -> Evidence | None:
    """Return the rows that padwise gives this repair, if the template would go wrong on them without it."""
    found, checkpoint = subject.scan.repairs.get(repair), subject.checkpoint
    if not found or checkpoint.template is None or checkpoint.chat_form is None:
        return None
    return None if takes_as_it_stands(checkpoint.template, checkpoint.chat_form, repair) else found


@rule("tool-call-garbled", Stage.DATA, "warning", "error")
def tool_call_garbled(subject: Subject) -> Iterator[Problem]:
    """A rendered tool call does not parse back to the original call.

    OpenAI's format stores the arguments as a string, which most templates encode a second time or reject. Arrow adds
    the arguments of every other call to each call, as nulls. padwise mends both faults, but other tools train on the
    garbled calls. It is an error if the template garbles the call under padwise too, and in a run that is seen to
    give it such calls.
    """
    if found := subject.scan.garbled_calls:
        yield Problem(
            f"The chat template writes the arguments of a call as JSON that does not parse back, "
            f"in {count(found.rows, 'row')}. The model will learn to write calls that cannot be run.",
            "Have the template write the arguments with `tojson`.",
            found,
            "error",
        )
    severity: Severity = "warning" if subject.has(Needs.DATA_AT_REST) else "error"
    forms = ((Repair.STRING_ARGUMENTS, "a string", "an object"), (Repair.OBJECT_ARGUMENTS, "an object", "a string"))
    for repair, given, wanted in forms:
        if unmended := unmended_rows(subject, repair):
            yield Problem(
                f"The arguments of a call are {given} in {count(unmended.rows, 'row')}, and the chat template wants "
                f"{wanted}. So {elsewhere(subject)} it raises, or writes them in a form that does not parse back, such "
                "as JSON that is encoded twice.",
                f"Store them as {wanted}, {_PADWISE_MENDS}.",
                unmended,
                severity,
            )
    if filled := subject.scan.repairs.get(Repair.FILLED_NULLS):
        yield Problem(
            f"Arrow has added null keys to the arguments or the tools of {count(filled.rows, 'row')}. "
            f"The model learns to write them {elsewhere(subject)}.",
            f"Take out the nulls before rendering, {_PADWISE_MENDS}.",
            filled,
            severity,
        )


@rule("unused-column", Stage.DATA, "warning", "note", needs=Needs.DATA_AT_REST)
def unused_column(subject: Subject) -> Iterator[Problem]:
    """A column is not read, so the model never sees it.

    With `choices` left out, a model learns to answer a question whose options it was not shown. Most trainers drop such
    a column silently, and `padwise pack` refuses it. A column of metadata, such as an id or a source, is a note. If you
    name the columns to read, every other column is a note. A `label` of 0 beside an answer is a warning, since it may
    mark that answer as bad.
    """
    others = []
    for name, found in subject.scan.unused_columns.items():
        if found.counts[Content.VERDICT.name] and subject.spec.architecture.generates:
            yield Problem(
                f"The column {name!r} could hold classes, or could mark bad answers, so `padwise pack` refuses it.",
                f"{TWO_READINGS_OF_A_LABEL}.",
                found,
            )
        elif found.counts.keys() - {Content.VERDICT.name}:
            yield Problem(
                f"The column {name!r} is not used in {count(found.rows, 'row')}, so the model will not see it.",
                "Join it into the prompt or the answer, or remove it; or name the columns to read, as with "
                "--prompt-field and --completion-field.",
                found,
            )
        else:
            others.append(repr(name))
    if others:
        yield Problem(
            f"The model will not see the column{'s' * (len(others) > 1)} {listed(others, most=12)}.",
            "Nothing, unless it should.",
            severity="note",
        )


@rule("chosen-equals-rejected", Stage.DATA, "warning", needs=Needs.DATA_AT_REST)
def chosen_equals_rejected(subject: Subject) -> Iterator[Problem]:
    """The two sides of a preference pair have the same tokens, or will once they are cut.

    Such a pair has no gradient under DPO, and a reward model cannot rank it. It still takes its place in the batch.
    """
    if found := subject.scan.same_sides:
        cut = found.counts["same when cut"]
        when = f", in {cut:,} of them only once cut to {subject.scan.limit:,} tokens" if cut else ""
        yield Problem(
            f"Chosen and rejected are the same in {count(found.rows, 'row')}{when}. They teach no preference.",
            "Remove these rows, or raise the length." if cut else "Remove these rows.",
            found,
        )


@rule("prompts-differ", Stage.DATA, "warning")
def prompts_differ(subject: Subject) -> Iterator[Problem]:
    """The two sides of a preference pair answer different prompts.

    A trainer takes what the sides share as the prompt, and the rest as the answers. The model then learns to prefer
    one user's words to another's.
    """
    if found := subject.scan.two_prompts:
        yield Problem(
            f"Chosen and rejected have different prompts in {count(found.rows, 'row')}, so their answers cannot be "
            "compared.",
            "Give both sides the same prompt, or remove these rows.",
            found,
        )


@rule("lines-as-documents", Stage.DATA, "warning", needs=Needs.DATA_AT_REST)
def lines_as_documents(subject: Subject) -> Iterator[Problem]:
    """A file of wrapped prose is read with each line as a row.

    Each line then gets an EOS, and the model learns to stop in mid-sentence.
    """
    for file, found in subject.scan.broken_lines.items():
        lines = subject.scan.text_lines[file]
        if found.rows > 1 and found.rows >= _SHARE_OF_BROKEN_LINES * lines:
            yield Problem(
                f"Each line of this prose is a row, and at least {count(found.rows, 'line')} "
                f"({share(found.rows, lines)}) will get an EOS in mid-sentence.",
                "Pass --documents, to read each file as one row.",
                found,
            )
