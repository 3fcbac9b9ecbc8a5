"""Rules on the data, as this model will see it."""

from collections.abc import Iterator

from padwise.audit.measure.evidence import Evidence
from padwise.audit.rules.data.training_rows import elsewhere, unmended_rows
from padwise.audit.rules.rule import Problem, Stage, rule
from padwise.audit.rules.subject import Needs, Skip, Subject
from padwise.encoding.chat.losses import EARLIER_REASONING, PieceKind
from padwise.messages.message import Repair
from padwise.wording import character, count, listed, share


def _losses(subject: Subject, evidence: Evidence) -> str:
    """Name the scripts and the characters that are lost."""
    scripts = subject.scan.coverage.by_script(evidence.counts)
    by_script = (f"{each.script} {each.lost_chars:,} ({share(each.lost_chars, each.chars)})" for each in scripts)
    commonest = " ".join(character(each) for each, _ in evidence.counts.most_common(6))
    return f"By script: {listed(by_script, most=30)}. Commonest: {commonest}"


def _amount(subject: Subject, evidence: Evidence) -> str:
    lost = evidence.counts.total()
    of_all = share(lost, subject.scan.coverage.characters.total())
    return f"{count(lost, 'character')} ({of_all}) in {count(evidence.rows, 'row')}"


@rule("bad-record", Stage.DATA, "error", needs=Needs.DATA_AT_REST)
def bad_record(subject: Subject) -> Iterator[Problem]:
    """A row cannot be read or rendered.

    The row is broken JSON, has the wrong encoding, exceeds a limit, lacks a column or is rejected by the chat template.
    The scan goes on, and each such row is listed with its reason. A training run would crash on it, or skip it.
    """
    if bad := subject.scan.bad:
        yield Problem(
            f"{count(bad.rows, 'row')} of {subject.scan.rows:,} cannot be read or rendered. "
            f"Row {bad.locations[0].row}: {bad.locations[0].excerpt}.",
            "Mend or remove these rows: a training run would crash on them, or skip them.",
            bad,
        )


@rule("unk-in-data", Stage.DATA, "warning", "error", "note")
def unk_in_data(subject: Subject) -> Iterator[Problem]:
    """Text becomes UNK.

    The model never sees that text. The lost text is counted in characters, since one UNK can swallow a word or a
    sentence. The report gives the share that each Unicode script loses. It is an error above `--max-lost`, which
    defaults to 1% of all characters. In a run, it is a note below a tenth of that.
    """
    coverage = subject.scan.coverage
    if unknown := coverage.unknown:
        lost, allowed = coverage.lost.total(), subject.max_lost * coverage.characters.total()
        is_slight = 10 * lost < allowed and not subject.has(Needs.DATA_AT_REST)
        yield Problem(
            f"The model will see UNK in place of {_amount(subject, unknown)}. {_losses(subject, unknown)}",
            "Use a model whose vocabulary covers these scripts, or replace the characters.",
            unknown,
            "error" if lost > allowed else "note" if is_slight else None,
        )
    if ready := subject.scan.ready_unknown:
        yield Problem(
            f"The input_ids of {count(ready.rows, 'row')} hold UNK, in place of text that cannot be known from them.",
            "Check the text that they were made from.",
            ready,
        )


@rule("text-dropped", Stage.DATA, "warning", "error", "note")
def text_dropped(subject: Subject) -> Iterator[Problem]:
    """Text disappears without even an UNK.

    The cause is one of these:
    - The vocabulary lacks the characters and has no UNK. See `text-can-vanish`.
    - The chat template leaves out a message, part of a message, a tool, a call or the reasoning. Many templates drop
      the reasoning of all but the last turn, so earlier answers are trained without it. It is an error if a run
      loses tool calls so, since it then trains empty replies.
    - The normaliser removes the characters by design. This is a note. Case, accents and spaces do not count.
    """
    scan = subject.scan
    if dropped := scan.coverage.dropped:
        yield Problem(
            f"The tokenizer deletes {_amount(subject, dropped)}, without an UNK. {_losses(subject, dropped)}",
            "Replace these characters, or use a tokenizer that has all 256 bytes.",
            dropped,
        )
    if scan.left_out:
        remedies = {
            "Train on `padwise pack`'s output or on SafeTokenizer.encode_turns, which give such a turn its own example."
            if what.endswith(EARLIER_REASONING)
            else "Move that text into a message that the template renders, or use another template."
            for what in scan.left_out.counts
        }
        yield Problem(
            f"The chat template leaves out {listed(scan.left_out.counts)} in {count(scan.left_out.rows, 'row')}, "
            "so the model will not see them.",
            " ".join(sorted(remedies)),
            scan.left_out,
            "error" if scan.left_out.counts[PieceKind.CALL.value] and not subject.has(Needs.DATA_AT_REST) else None,
        )
    if scan.dropped_replies and not subject.has(Needs.DATA_AT_REST) and subject.training.sources.drops_replies:
        yield Problem(
            f"The chat template leaves out an assistant's message in {count(scan.dropped_replies.rows, 'row')}, as it "
            "does with tool calls that it does not support. The run trains an empty reply in its place, or none.",
            "Use a template that renders these messages, or write the calls into their text.",
            scan.dropped_replies,
            "error",
        )
    if replies := unmended_rows(subject, Repair.EMPTY_TOOL_CALLS):
        yield Problem(
            f"A reply has an empty list of tool_calls in {count(replies.rows, 'row')}. The chat template takes that "
            f"for a call, so it loses the reply or raises {elsewhere(subject)}.",
            "Remove the empty lists, or encode with SafeTokenizer or `padwise pack`, which do so.",
            replies,
        )
    if removed := scan.coverage.removed:
        yield Problem(
            f"The normaliser removes {_amount(subject, removed)}. {_losses(subject, removed)}",
            "If they carry meaning, as vowel signs do, use a tokenizer that keeps them.",
            removed,
            "note",
        )


@rule("control-text-in-data", Stage.DATA, "warning", "error")
def control_text_in_data(subject: Subject) -> Iterator[Problem]:
    """Content spells a control token, or the chat template turns content into a control token.

    padwise keeps it as text. Most other tools turn it into the token, which can end a turn early or forge a system
    message. Spellings that only the normaliser turns into the token, such as full-width `＜/s＞`, count too.
    Content also counts if it spells the token after the template has deleted or replaced part of it.

    It is an error if the marker is plain text to the model, as `[/INST]` is to early Mistral. No tool can then tell the
    content from the template's own marker.
    """
    allow = "pass --allow-control" if subject.has(Needs.DATA_AT_REST) else "ignore this rule"
    if found := subject.scan.marker_text:
        yield Problem(
            f"Content spells {listed(found.counts)} in {count(found.rows, 'row')}. The model reads that marker as "
            "plain text, so no encoding can tell it from the template's own, and it forges a turn.",
            f"Remove it from the content. If the marker is meant, {allow}.",
            found,
            "error",
        )
    is_kept_as_text = not subject.has(Needs.DATA_AT_REST) and subject.training.sources.keeps_text
    found = subject.scan.control_text
    spelled = [token for token, _ in found.counts.most_common() if not _stands_for_media(subject, token)]
    if spelled and not is_kept_as_text:
        yield Problem(
            f"Content spells {listed(spelled)} in {count(found.rows, 'row')}. "
            f"That is text to padwise, and a forged control token {elsewhere(subject)}.",
            f"Remove it, or encode with SafeTokenizer. If the token is meant, {allow}.",
            found,
        )


def _stands_for_media(subject: Subject, token: str) -> bool:
    """Say whether a run with images or sound writes this token for them, as some scripts do by hand."""
    batches = () if subject.has(Needs.DATA_AT_REST) else subject.training.batches
    return any(batch.has_media and subject.checkpoint.id_of(token) in batch.roles.media for batch in batches)


@rule("double-bos", Stage.DATA, "error", needs=Needs.DATA_AT_REST)
def double_bos(subject: Subject) -> Iterator[Problem]:
    """Rendered text starts with BOS already, and the tokenizer adds another.

    The model then starts from two BOS tokens, which it never saw in training. [CLS] counts as BOS.
    """
    if found := subject.scan.double_bos:
        yield Problem(
            f"There will be two BOS tokens at the start of {count(found.rows, 'row')}, which the model never saw.",
            "Remove the BOS from the data, or tokenize it with add_special_tokens=False.",
            found,
        )


@rule("double-eos", Stage.DATA, "error", needs=Needs.DATA_AT_REST)
def double_eos(subject: Subject) -> Iterator[Problem]:
    """Rendered text ends with EOS already, and the tokenizer adds another.

    The model then gets an ending that it never saw in training. A model that pools its last token then pools the extra
    EOS. [SEP] counts as EOS.
    """
    if found := subject.scan.double_eos:
        yield Problem(
            f"There will be two EOS tokens at the end of {count(found.rows, 'row')}, which the model never saw.",
            "Remove the EOS from the data, or tokenize it with add_special_tokens=False.",
            found,
        )


@rule("over-length", Stage.DATA, "warning", needs=Needs.DATA_AT_REST)
def over_length(subject: Subject) -> Iterator[Problem]:
    """Rows are longer than `--max-length`, which defaults to the model's context.

    A row that is cut loses its EOS, and many cut rows teach a model not to stop. A row whose prompt fills the length
    loses its whole answer, and a batch of such rows has a loss of NaN.
    """
    scan = subject.scan
    if scan.limit is None:
        raise Skip("the model's context is unknown: pass --max-length")
    if found := scan.over_length:
        cost = f"{found.counts['ending']:,} will lose their EOS, and {found.counts['answer']:,} their whole answer"
        yield Problem(
            f"{count(found.rows, 'row')} ({share(found.rows, scan.rows)}) will not fit in {scan.limit:,} tokens. "
            f"When cut, {cost if found.counts['ending'] else 'they will lose their last words'}.",
            "Raise the length, or split or drop these rows.",
            found,
        )
    context = subject.spec.context_length or scan.limit
    if context < scan.limit and (past := sum(n for length, n in scan.lengths.counts.items() if length > context)):
        yield Problem(
            f"--max-length lets {count(past, 'sequence')} pass the model's context of {context:,} tokens.",
            f"Use a length of at most {context:,}, unless you are extending the context.",
        )


@rule("no-supervised-tokens", Stage.DATA, "error")
def no_supervised_tokens(subject: Subject) -> Iterator[Problem]:
    """In training data, a row has nothing to learn from.

    The row has no assistant turn, an answer is empty, or all its labels are -100. A batch of such rows has a loss of
    NaN, and empty answers teach the model to say nothing. A file in which no row has an answer is a file of prompts,
    and passes.
    """
    if found := subject.scan.unsupervised:
        yield Problem(
            f"There is nothing to learn from in {count(found.rows, 'row')}. "
            "They can make the loss NaN, or teach the model to say nothing.",
            "Give them an answer, or remove them.",
            found,
        )


@rule("padding-waste", Stage.DATA, "note", needs=Needs.DATA_AT_REST)
def padding_waste(subject: Subject) -> Iterator[Problem]:
    """Padding takes more than a tenth of the slots in a batch, even under dynamic batching.

    The report gives the share of real tokens under four ways of batching:
    - Fixed pads every row to the maximum length.
    - Dynamic pads each batch, in the data's order, to its longest row.
    - Bucketed sorts by length first.
    - Packed puts several sequences in a row. It is safe only if they cannot see each other, as after `padwise.unpad`.
    """
    scan = subject.scan
    fill = scan.lengths.fill
    if fill is None or fill.dynamic >= 0.9 or scan.lengths.is_full_but_for_one:
        return
    remedy = "Batch by length with padwise.TokenBudgetSampler"
    remedy += ", or train with no pads: see padwise.unpad." if subject.spec.architecture.may_unpad else "."
    yield Problem(
        f"Real tokens fill {share(fill.fixed)} of fixed batches, {share(fill.dynamic)} of dynamic, "
        f"{share(fill.bucketed)} of bucketed and {share(fill.packed)} of packed. The rest is compute spent on pads.",
        remedy,
    )
