"""Rules on a running server: whether it gives the model the ids that training did, and stops where the model does."""

from collections import Counter
from collections.abc import Iterator, Sequence

from padwise.audit.finding import Severity
from padwise.audit.measure.server.client import Kind
from padwise.audit.measure.server.differences import IdCause, IdDifference
from padwise.audit.measure.server.served import Basis, SampleGroup, Served, Trial
from padwise.audit.measure.server.stopping import MAX_TOKENS, ServerStopping
from padwise.audit.rules.rule import Problem, Stage, rule
from padwise.audit.rules.subject import Skip, Subject
from padwise.checkpoint.stops import turn_ends
from padwise.wording import count, listed

Cases = Sequence[tuple[Trial, IdDifference]]

_TOKENIZER_OPTIONS = {
    Kind.VLLM: "--tokenizer",
    Kind.SGLANG: "--tokenizer-path",
    Kind.PADWISE: "--tokenizer",
}
_TEMPLATE_OPTIONS = {Kind.LLAMA_CPP: "--jinja --chat-template-file"} | dict.fromkeys(
    _TOKENIZER_OPTIONS, "--chat-template"
)
_CREATE_AGAIN = "and run `ollama create` again"
_EXTENTS = {Basis.IDS: "Only /tokenize was compared", Basis.COUNT: "Only the count of tokens was compared"}
_UNCHECKED = {Basis.IDS: "real requests for ", Basis.COUNT: "the ids of "}
_COUNT_HINTS = {1: ", as an added BOS or EOS would give", -1: ", as a missing BOS or EOS would give"}
_RARE = 0.25  # of the texts, which are chosen to be hard


def _problem(served: Served, cases: Cases, message: str, remedy: str, severity: Severity | None = None) -> Problem:
    trial, first = cases[0]
    where = f"That is so in {served.extent([trial for trial, _ in cases])}, first in {trial.sample}."
    return Problem(f"{message} {where}", remedy, severity=severity, drawing=first.drawing)


def _by_ids(subject: Subject, *causes: IdCause) -> Cases:
    if all(trial.basis is not Basis.IDS for trial in subject.served.trials):
        raise Skip("the server gives no ids")
    return subject.served.having(*causes)


def _stopping(subject: Subject) -> ServerStopping | None:
    if (stopping := subject.served.stopping) and stopping.refusal:
        raise Skip("the server does not generate")
    if subject.served.having(IdCause.VOCABULARY) and subject.served.stopping:
        raise Skip("the server has another vocabulary")
    return stopping


def _override(**values: bool | int) -> str:
    """Write llama-server's option that sets keys of a GGUF file's tokenizer."""
    settings = (f"tokenizer.ggml.{key}={type(value).__name__}:{str(value).lower()}" for key, value in values.items())
    return f"--override-kv {','.join(settings)}"


def _template_option(subject: Subject) -> str:
    if subject.served.kind is Kind.OLLAMA:
        return f"Make the Modelfile's TEMPLATE and SYSTEM write what the model's chat template does, {_CREATE_AGAIN}"
    option = _TEMPLATE_OPTIONS.get(subject.served.kind)
    if option is None:
        return "Give the server the model's chat template"
    return f"Save the model's chat template as FILE, and start the server with {option} FILE"


def _tokenizer_option(subject: Subject) -> str:
    name, kind = subject.checkpoint.tokenizer_files.name, subject.served.kind
    if subject.checkpoint.tokenizer_files.gguf:
        return f"Serve {name} itself"
    if kind in (Kind.LLAMA_CPP, Kind.OLLAMA):
        return f"Convert {name} again with llama.cpp's convert_hf_to_gguf.py, and serve that file"
    if kind is Kind.OTHER:
        return f"Give the server the tokenizer of {name}"
    return f"Start the server with {_TOKENIZER_OPTIONS[kind]} {name}"


def _frame_remedy(subject: Subject, cases: Cases, **keys: bool | int) -> str:
    """Say how to correct BOS or EOS. The tokenizer frames plain texts, so a fault only in chats is the template's."""
    served, causes = subject.served, {difference.cause for _, difference in cases}
    in_texts = any(trial.group is SampleGroup.TEXTS for trial, _ in cases)
    if not in_texts:
        return f"{_template_option(subject)}."
    if served.kind is not Kind.LLAMA_CPP:
        remedy = f"{_tokenizer_option(subject)}."
    else:
        remedy = f"Start the server with {_override(**keys)}."
    return f"{remedy} {_template_option(subject)}." if IdCause.DOUBLED_BOS in causes else remedy


@rule("server-changes-bos", Stage.SERVER, "error", "note")
def server_changes_bos(subject: Subject) -> Iterator[Problem]:
    """The server doubles, adds, drops or replaces the token that starts a prompt.

    Every later token attends to the first, so answers get worse with no other sign. It is a note if the tokenizer adds
    BOS and the template writes none. transformers trains such a chat without BOS, and padwise trains it with BOS.
    """
    cases = _by_ids(subject, IdCause.DOUBLED_BOS, IdCause.ADDED_BOS, IdCause.MISSING_BOS, IdCause.OTHER_BOS)
    prefix, bos = subject.frame.prefix, subject.spec.bos
    as_padwise = [
        (trial, each)
        for trial, each in cases
        if bos and prefix == [bos.id] and (each.cause, each.found) == (IdCause.ADDED_BOS, bos.token)
    ]
    if cases := [case for case in cases if case not in as_padwise]:
        first = cases[0][1]
        messages = {
            IdCause.DOUBLED_BOS: f"BOS is doubled: the server starts with {first.found} twice, and training with one.",
            IdCause.ADDED_BOS: f"BOS is added: the server starts with {first.found}, and training does not. A prompt "
            "that already starts so gets a doubled BOS.",
            IdCause.MISSING_BOS: f"BOS is missing: training starts with {first.expected}, and the server does not.",
            IdCause.OTHER_BOS: f"BOS is wrong: the server starts with {first.found}, and training with "
            f"{first.expected}.",
        }
        keys = {"add_bos_token": bool(prefix)} | ({"bos_token_id": prefix[0]} if prefix else {})
        alike = [case for case in cases if case[1].cause is first.cause]
        yield _problem(subject.served, alike, messages[first.cause], _frame_remedy(subject, cases, **keys))
    if as_padwise and bos:
        message = (
            f"The template writes no {bos.token}, and the server adds it. padwise does the same for training, and "
            "transformers' apply_chat_template does not."
        )
        remedy = "If the model was trained with it, begin the template with {{ bos_token }}, so that every tool agrees."
        yield _problem(subject.served, as_padwise, message, remedy, "note")


@rule("server-changes-eos", Stage.SERVER, "error")
def server_changes_eos(subject: Subject) -> Iterator[Problem]:
    """The server appends EOS to a prompt, or leaves out the EOS that the tokenizer appends.

    After an added EOS, a model starts a new document instead of replying. Without its EOS, a model that pools the last
    token gives different vectors.
    """
    if cases := _by_ids(subject, IdCause.ADDED_EOS, IdCause.MISSING_EOS):
        first = cases[0][1]
        if first.cause is IdCause.ADDED_EOS:
            message = f"EOS is added: the server ends a prompt with {first.found}, and training does not."
        else:
            message = f"EOS is missing: training ends a text with {first.expected}, and the server does not."
        remedy = _frame_remedy(subject, cases, add_eos_token=bool(subject.frame.suffix))
        yield _problem(subject.served, cases, message, remedy)


@rule("server-template-differs", Stage.SERVER, "error")
def server_template_differs(subject: Subject) -> Iterator[Problem]:
    """The server renders a chat differently from the model's template.

    The server has a different or older template, or a fallback such as ChatML. It may also have the right template, and
    give it different variables.
    """
    cases = _by_ids(subject, IdCause.TEMPLATE)
    if cases := [(trial, each) for trial, each in cases if trial.group is SampleGroup.CHATS]:
        remedy = f"{_template_option(subject)}. Take away any option that sets its variables, such as enable_thinking."
        message = "The server has another chat template, or renders it otherwise: the prompt's text is not training's."
        yield _problem(subject.served, cases, message, remedy)


@rule("server-tools-differ", Stage.SERVER, "error", "warning")
def server_tools_differ(subject: Subject) -> Iterator[Problem]:
    """The server drops a request's tools, or renders tools and calls differently from the model's template.

    A model that never sees its tools cannot call them. A difference in key order or spacing is a warning.
    """
    served, remedy = subject.served, f"{_template_option(subject)}."
    if dropped := _by_ids(subject, IdCause.DROPPED_TOOLS):
        yield _problem(served, dropped, "The server drops the tools: the model never sees them.", remedy)
        return
    cases = served.having(IdCause.TEMPLATE)
    if cases and all(trial.group is SampleGroup.TOOL_CHATS for trial, _ in cases):
        remedy += " If it has that template, it rewrites the tools first: train on them in the form that it writes."
        yield _problem(served, cases, "The server renders tools or their calls as other text.", remedy, "warning")


@rule("server-splits-marker", Stage.SERVER, "error")
def server_splits_marker(subject: Subject) -> Iterator[Problem]:
    """The server tokenizes a chat marker as ordinary text.

    Its tokenizer lacks the added token, or a GGUF file gives it the type of a normal token. The model then never sees
    the id that marks a turn.
    """
    if cases := _by_ids(subject, IdCause.SPLIT_MARKER):
        message = f"The server tokenizes markers as text: {cases[0][1].expected} is one token in training."
        yield _problem(subject.served, cases, message, f"{_tokenizer_option(subject)}.")


@rule("server-tokenizer-differs", Stage.SERVER, "error", "warning", "note")
def server_tokenizer_differs(subject: Subject) -> Iterator[Problem]:
    """The server gives different ids for the same text.

    Its merges, its pre-tokenizer or its normaliser are not the model's. These cases are not errors:
    - All the chats and over three quarters of the texts get the right ids. This is a warning.
    - The server follows `tokenizer.json`, and transformers does not. This is a warning.
    - The tokenizer's NFC step composes accents, and the server does not. This is a note if one sample shows it, and a
      warning if more do.
    """
    if cases := _by_ids(subject, IdCause.UNCOMPOSED):
        message = "The tokenizer composes accents, and the server does not."
        remedy = "Normalise prompts to NFC before you send them. Typed text is nearly always so already."
        yield _problem(subject.served, cases, message, remedy, "warning" if cases[1:] else "note")
    if cases := _by_ids(subject, IdCause.LOADER):
        message = "The server splits text as tokenizer.json does, and transformers splits it otherwise."
        remedy = 'Set tokenizer_class to "TokenizersBackend" in tokenizer_config.json, so that training follows it too.'
        yield _problem(subject.served, cases, message, remedy, "warning")
    if cases := _by_ids(subject, IdCause.TOKENIZER):
        served, remedy = subject.served, f"{_tokenizer_option(subject)}."
        if served.kind in (Kind.LLAMA_CPP, Kind.OLLAMA):
            remedy += f" What differs after that is {served.kind.value}'s own way with such text."
        is_rare = cases[0][0].group is SampleGroup.TEXTS and len(cases) < _RARE * len(
            served.compared(SampleGroup.TEXTS)
        )
        message = "The server has the same text, and splits it into other tokens."
        yield _problem(served, cases, message, remedy, "warning" if is_rare else None)


@rule("server-vocabulary-differs", Stage.SERVER, "error")
def server_vocabulary_differs(subject: Subject) -> Iterator[Problem]:
    """The server and the model's tokenizer have different tokens for the same id.

    The server has another model, or the tokenizer from before tokens were added or moved.
    """
    remedy = f"Give the server this model. If it has the right weights already: {_tokenizer_option(subject)}."
    if cases := _by_ids(subject, IdCause.VOCABULARY):
        yield _problem(subject.served, cases, "The server has another vocabulary: its ids mean other text.", remedy)
    elif renamed := subject.served.renamed:
        there = "no token" if renamed.served is None else renamed.served
        message = f"The server has another vocabulary: id {renamed.id} is {renamed.token} here, and {there} there."
        yield Problem(message, remedy)


@rule("server-count-differs", Stage.SERVER, "error", "warning")
def server_count_differs(subject: Subject) -> Iterator[Problem]:
    """The server's count of a prompt's tokens differs from the count in training.

    If a server gives no ids, only the count can be compared. It is a warning where only chats with tools differ.
    """
    if cases := subject.served.having(IdCause.COUNT):
        first = cases[0][1]
        gaps = {int(each.found) - int(each.expected) for _, each in cases}
        hint = _COUNT_HINTS.get(gaps.pop(), "") if len(gaps) == 1 else ""
        message = f"The server counts {count(int(first.found), 'token')} where training has {first.expected}{hint}."
        steps = [_template_option(subject)] if cases[0][0].group is not SampleGroup.TEXTS else []
        if any(trial.group is SampleGroup.TEXTS for trial, _ in cases):
            steps.append(_tokenizer_option(subject))
        only_tools = all(trial.group is SampleGroup.TOOL_CHATS for trial, _ in cases)
        yield _problem(subject.served, cases, message, f"{'. '.join(steps)}.", "warning" if only_tools else None)


def _stop_remedy(subject: Subject, tokens: Sequence[str]) -> str:
    if subject.served.kind is Kind.OLLAMA:
        lines = listed(f'`PARAMETER stop "{token}"`' for token in tokens)
        return f"Add {lines} to the Modelfile, {_CREATE_AGAIN}."
    ids = [token_id for token in tokens if (token_id := subject.checkpoint.id_of(token)) is not None]
    if len(ids) < len(tokens) or not ids:
        return f"Send {listed(tokens)} as `stop` in each request."
    if subject.served.kind is Kind.LLAMA_CPP:
        keys = dict(zip(("eot_token_id", "eom_token_id"), ids, strict=False))
        return f"Start the server with {_override(**keys)}."
    return (
        f"Add {listed(ids)} to eos_token_id in the served model's generation_config.json, and start the server again."
    )


@rule("server-does-not-stop", Stage.SERVER, "error", "warning", "note")
def server_does_not_stop(subject: Subject) -> Iterator[Problem]:
    """The server generates past the end of a turn, or puts the turn end into the reply's text.

    padwise asks the model one question, and then forces its turn end with `logit_bias`. Ollama takes no `logit_bias`,
    so padwise reads its settings instead. A reply that merely reaches the token limit is a note, since a small model
    rambles and a reasoning model needs more tokens.
    """
    if (stopping := _stopping(subject)) is None:
        return
    if stopping.runs_past:
        message = f"The server generates on after {listed(stopping.runs_past)}, where the model's output ends."
        yield Problem(message, _stop_remedy(subject, stopping.runs_past))
    elif stopping.leaked:
        remedy = f"Send {stopping.leaked} as `stop` in each request."
        if subject.served.kind is Kind.LLAMA_CPP:
            remedy = f"Start the server without --special. If it has no such option, send {stopping.leaked} as `stop`."
        yield Problem(f"The server puts {stopping.leaked} into the text of a reply.", remedy, severity="warning")
    elif stopping.hit_limit and subject.served.kind is Kind.LLAMA_CPP and (banned := _banned(subject, stopping)):
        message = f"The server does not let the model write {listed(banned)}, even with logit_bias, so no reply ends."
        remedy = "Start the server without --ignore-eos, and with no --logit-bias against that token."
        yield Problem(message, remedy, severity="warning")
    elif stopping.hit_limit and subject.checkpoint.template:
        known = f"The server does stop at {listed(stopping.stops_at)}. " if stopping.stops_at else ""
        yield Problem(
            f"Asked a short question, the model had not ended its turn after {MAX_TOKENS} tokens: '{stopping.reply}'.",
            f"{known}Pass --run, to measure whether the weights have learned to stop.",
            severity="note",
        )


def _banned(subject: Subject, stopping: ServerStopping) -> list[str]:
    """List the tokens that llama.cpp bans. It always takes `logit_bias`, so a token that is not forced is banned."""
    if stopping.stops_at or subject.served.renamed:
        return []
    return [token for token in stopping.untested if subject.checkpoint.id_of(token) is not None]


@rule("server-wrong-eos", Stage.SERVER, "error", "warning")
def server_wrong_eos(subject: Subject) -> Iterator[Problem]:
    """The server stops at a token that does not end the model's output.

    If the token is ordinary text, replies are cut in the middle. If it is a special token, this is a warning: llama.cpp
    knows the usual turn ends by their spelling, but other programs that read the file do not.
    """
    if (stopping := _stopping(subject)) is None or (token := stopping.wrong_stop) is None:
        return
    checkpoint, eos = subject.checkpoint, subject.spec.eos
    right = eos.token if eos else next(iter(turn_ends(checkpoint)), None)
    if subject.served.kind is Kind.LLAMA_CPP and right and (right_id := checkpoint.id_of(right)) is not None:
        remedy = f"Start the server with {_override(eos_token_id=right_id)}."
    elif subject.served.kind is Kind.OLLAMA:
        remedy = f"{_tokenizer_option(subject)}."
    else:
        ids = list(subject.spec.effective_stop_ids)
        remedy = f"Set eos_token_id to {ids} in the served model's generation_config.json, and start the server again."
    is_special = token in checkpoint.added_tokens and checkpoint.added_tokens[token].special
    effect = f"The model's EOS is {right or 'not set'}" if is_special else "A reply is cut where that text first comes"
    yield Problem(f"The server takes '{token}' for EOS. {effect}.", remedy, severity="warning" if is_special else None)


@rule("server-not-compared", Stage.SERVER, "note", "warning", "error")
def server_not_compared(subject: Subject) -> Iterator[Problem]:
    """Part of the comparison with the server could not be made.

    The report's last line names each part that was left out.
    - It is an error if none of a chat model's chats was compared, or if the server refuses to generate.
    - It is a warning if the server refuses only some of the chats that the model's template takes.
    - It is a note if the server gives counts and no ids, or takes no tools.
    """
    served = subject.served
    by_reason: dict[tuple[Basis, str, bool], list[Trial]] = {}
    for trial in served.trials:
        if trial.reason:
            is_refused_chat = trial.group is SampleGroup.CHATS and trial.refusal is not None
            by_reason.setdefault((trial.basis, trial.reason, is_refused_chat), []).append(trial)
    sent = [
        trial for trial in served.trials if trial.group is SampleGroup.CHATS and trial.basis is not Basis.NO_REFERENCE
    ]
    has_no_chat = not served.compared(SampleGroup.CHATS) or all(each.refusal for each in sent)
    for (basis, reason, is_refused_chat), trials in by_reason.items():
        numbers = Counter(trial.group for trial in trials)
        what = trials[0].sample if len(trials) == 1 else listed(group.counted(n) for group, n in numbers.items())
        said = f" ({trials[0].refusal})" if trials[0].refusal else ""
        message = f"{_EXTENTS.get(basis, 'Nothing was compared')} for {what}: {reason}{said}."
        remedy, unchecked = _how_to_compare(served, basis, trials), f"{_UNCHECKED.get(basis, '')}{what} at the server"
        severity: Severity | None = None
        if is_refused_chat:
            remedy = f"{_template_option(subject)}. If a chat is too long, give the server a longer context."
            severity = "warning"
        if has_no_chat and SampleGroup.CHATS in numbers:
            severity = "error"
        yield Problem(message, remedy, severity=severity, unchecked=unchecked)
    if served.stopping and served.stopping.refusal:
        yield Problem(
            f"Stopping was not tested: the server refuses to generate ({served.stopping.refusal}).",
            "Serve the model for generation, with room for a short reply.",
            severity="error",
            unchecked="whether the server stops",
        )
    elif served.stopping and served.stopping.untested:
        yield Problem(
            f"The server was not seen to stop at {listed(served.stopping.untested)}: the reply does not show that "
            "token, and the model could not be made to write it.",
            "Read a few of its replies, to see that they end.",
            unchecked=f"whether the server stops at {listed(served.stopping.untested)}",
        )


def _how_to_compare(served: Served, basis: Basis, trials: Sequence[Trial]) -> str:
    has_tools = all(trial.group is SampleGroup.TOOL_CHATS for trial in trials)
    if basis is Basis.NO_REFERENCE:
        return "If requests will have such chats, read the prompt that the server makes of one."
    if basis is Basis.COUNT or not has_tools:
        return "For the ids of real requests, give the URL of the server itself, and not of a gateway."
    options = {Kind.LLAMA_CPP: "--jinja", Kind.VLLM: "--enable-auto-tool-choice and a --tool-call-parser"}
    if served.kind is Kind.OLLAMA:
        return f"If requests will have tools, write .Tools in the Modelfile's TEMPLATE, {_CREATE_AGAIN}."
    if served.kind in options:
        return f"If requests will have tools, start the server with {options[served.kind]}."
    return "If requests will have tools, use a server that takes them."
