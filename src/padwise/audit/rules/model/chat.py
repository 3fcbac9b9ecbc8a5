"""Rules on the chat template, and on where generation stops."""

from collections.abc import Iterator

from padwise.audit.edits import AddStop, safe
from padwise.audit.finding import Location
from padwise.audit.rules.rule import Problem, Stage, rule
from padwise.audit.rules.subject import Skip, Subject
from padwise.audit.untrained import untrained_tokens
from padwise.checkpoint.chat.format import Ending
from padwise.checkpoint.files import GENERATION_CONFIG, TEMPLATE_FILE, TOKENIZER_CONFIG
from padwise.checkpoint.stops import configured_stop_ids, stop_setting, unstopped_endings
from padwise.wording import listed


def template_location(subject: Subject) -> Location:
    source = subject.checkpoint.template.source if subject.checkpoint.template else None
    return Location(source, "chat_template" if source == TOKENIZER_CONFIG else None)


@rule("template-fails", Stage.FILES, "error")
def template_fails(subject: Subject) -> Iterator[Problem]:
    """The chat template cannot render a user and assistant exchange.

    It has a syntax error, raises, leaves the messages out or never ends. Templates run in Jinja's sandbox, and are
    stopped after 5 seconds, or when they build a text of more than 64 Mi characters.
    """
    subject.require_readable(TEMPLATE_FILE)
    if isinstance(error := subject.checkpoint.chat, Exception):
        yield Problem(
            f"On one user message and one reply, {error}. No chat can be encoded.",
            "Mend the template, or give another with --chat-template.",
            [template_location(subject)],
        )


@rule("turn-end-not-stop", Stage.FILES, "error", "warning")
def turn_end_not_stop(subject: Subject) -> Iterator[Problem]:
    """The token that ends an assistant's reply or tool call is not a stop id.

    The model ends its turn, generation goes on, and it writes the user's next message too. This is a warning where no
    config gives the stop ids, and where weights on disk show that the token is untrained, as in a base model that ships
    a template. A GGUF file also stops on the spellings that llama.cpp knows. A marker that also stands inside a turn,
    such as gpt-oss's `<|end|>`, need not stop anything. `fix` adds the id to the others.
    """
    chat, spec = subject.chat, subject.spec
    if chat is None or not spec.architecture.generates:
        return
    if chat.reply is None:
        yield Problem(
            "The template ends an assistant's reply with no token, so a model cannot learn to stop.",
            "Write {{ eos_token }} after each reply in the template.",
            [template_location(subject)],
        )
        return
    subject.require_base()
    for ending, what in unstopped_endings(subject.checkpoint, configured_stop_ids(subject.checkpoint)).items():
        yield _unstopped(subject, what, ending)


def _unstopped(subject: Subject, what: str, ending: Ending) -> Problem:
    spec, token_id = subject.spec, subject.checkpoint.id_of(ending.last)
    stops, gguf = stop_setting(subject.checkpoint), subject.checkpoint.gguf
    where = [Location(stops.source, stops.key) if stops else Location(GENERATION_CONFIG, "eos_token_id")]
    ends = f"A {what} ends with {ending.last}"
    if token_id is None:
        if subject.checkpoint.backend is None:  # the vocabulary may well have it
            raise Skip(subject.checkpoint.backend_problem)
        return Problem(
            f"{ends}, which is not one token, so generation cannot stop on it by id.",
            "Use a template made for this vocabulary, or stop on that text when generating.",
            [template_location(subject)],
            None if spec.stop_ids_known and not subject.checkpoint.is_own_code else "warning",
        )
    fixes = [safe(AddStop(token_id))]
    if not spec.stop_ids_known:
        return Problem(
            f"{ends} ({token_id}), which is not the tokenizer's EOS, and no config says where generation stops.",
            f"Make sure that the model's eos_token_id includes {token_id}.",
            where,
            "warning",
            fixes,
        )
    effect, is_mild = "The model", True
    if untrained_tokens(subject.checkpoint, [token_id]):
        effect = "Its row is untrained, so this is a base model; a chat fine-tune of it"
    else:
        is_mild = False
    return Problem(
        f"{ends} ({token_id}), and generation stops on {listed(spec.stop_ids) or 'no id'}. "
        f"{effect} will run on past its turn.",
        f"Set tokenizer.ggml.eot_token_id to {token_id}."
        if gguf
        else f"Set eos_token_id to {[*spec.stop_ids, token_id]} in {GENERATION_CONFIG}.",
        where,
        "warning" if is_mild else None,
        fixes,
    )


@rule("eos-not-stop", Stage.FILES, "warning")
def eos_not_stop(subject: Subject) -> Iterator[Problem]:
    """With no chat template, the tokenizer's EOS is not a stop id.

    A fine-tune learns to end its text with the tokenizer's EOS, and `generate` runs on past it. A generation config
    replaces the model config's ids, so one without `eos_token_id` stops on nothing. `fix` adds the id to the others.
    """
    spec = subject.spec
    if subject.checkpoint.template or not spec.architecture.generates or spec.eos is None:
        return
    stops = stop_setting(subject.checkpoint)
    if stops is None:
        raise Skip("no config gives the stop ids")
    if spec.eos.id not in spec.stop_ids:
        yield Problem(
            f"The tokenizer's EOS is {spec.eos.token} ({spec.eos.id}), and generation stops on "
            f"{listed(spec.stop_ids) or 'no id'}. The model will run on past the end of its text.",
            f"Set eos_token_id to {[*spec.stop_ids, spec.eos.id]}.",
            [Location(stops.source, stops.key)],
            fixes=[safe(AddStop(spec.eos.id))],
        )


@rule("double-bos", Stage.FILES, "note")
def double_bos(subject: Subject) -> Iterator[Problem]:
    """The template and the tokenizer both add BOS.

    This is legitimate, and `apply_chat_template` gives one. But code that renders a chat to text and then tokenizes
    it gets two, a start that the model never saw in training.
    """
    if (chat := subject.chat) and (opening := subject.frame.opening) and chat.sample.lstrip().startswith(opening):
        yield Problem(
            f"The template and the tokenizer both add {opening}. Rendering a chat and then tokenizing it gives two.",
            "Tokenize rendered chats with add_special_tokens=False, or use SafeTokenizer.encode_chat.",
            [template_location(subject)],
        )
