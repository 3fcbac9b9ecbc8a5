"""Rules on where generation stops."""

from collections.abc import Iterator

from padwise.audit.finding import Location
from padwise.audit.fixes import AddStop, Fix, SetKey, SetRole, safe
from padwise.audit.measure.model.untrained import surely, untrained_tokens
from padwise.audit.rules.model.chat import template_location
from padwise.audit.rules.model.markers import adding_markers
from padwise.audit.rules.rule import Problem, Stage, rule
from padwise.audit.rules.subject import Needs, Skip, Subject
from padwise.checkpoint.chat.format import Ending
from padwise.checkpoint.files import CONFIG, GENERATION_CONFIG
from padwise.checkpoint.settings import generation_setting, ids_in
from padwise.checkpoint.stops import AS_GGUF, configured_stop_ids, stop_ids_by_runtime, stop_setting, unstopped_endings
from padwise.wording import listed


@rule("turn-end-not-stop", Stage.FILES, "error", "warning", needs=Needs.GENERATING_MODEL | Needs.TEMPLATE_IN_USE)
def turn_end_not_stop(subject: Subject) -> Iterator[Problem]:
    """The token that ends an assistant's reply or tool call is not a stop id.

    The model ends its turn, generation goes on, and it writes the user's next message too. `fix` adds the token to the
    stop ids. It is only a warning in these cases:
    - No config gives the stop ids.
    - The model has custom code.
    - The weights on disk show that the token is untrained, as in a base model that ships a template.

    A GGUF file also stops on the spellings that llama.cpp knows. A marker that also appears inside a turn, such as
    gpt-oss's `<|end|>`, need not be a stop id.
    """
    if (chat := subject.chat) is None:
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
    checkpoint, spec = subject.checkpoint, subject.spec
    token_id, stops = checkpoint.id_of(ending.last), stop_setting(checkpoint)
    where = [Location(stops.source, stops.key) if stops else Location(GENERATION_CONFIG, "eos_token_id")]
    ends = f"A {what} ends with {ending.last}"
    if token_id is None:
        if checkpoint.backend is None:  # the vocabulary may well have it
            raise Skip(checkpoint.backend_problem)
        return Problem(
            f"{ends}, which is not one token, so generation cannot stop on it by id.",
            adding_markers(subject),
            [template_location(subject)],
            None if spec.stop_ids_known and not checkpoint.is_own_code else "warning",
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
    if checkpoint.is_own_code:
        effect = "Unless its own code stops there, the model"
    elif not checkpoint.adapter and surely(untrained_tokens(checkpoint, [token_id])):
        effect = "Its row is untrained, so this is a base model; a chat fine-tune of it"
    else:
        is_mild = False
    stopping, running_on = _runtimes(subject, ending) if _is_folder(subject) else ([], [])
    elsewhere = f" in {listed(running_on)}, though not in {listed(stopping)}" if stopping else " in every runtime"
    return Problem(
        f"{ends} ({token_id}), and generation stops on {listed(spec.stop_ids) or 'no id'}. "
        f"{effect} will run on past its turn{elsewhere if running_on else ''}.",
        f"Set tokenizer.ggml.eot_token_id to {token_id}."
        if checkpoint.gguf
        else f"Set eos_token_id to {[*spec.stop_ids, token_id]} in {GENERATION_CONFIG}.",
        where,
        "warning" if is_mild else None,
        fixes,
    )


@rule("eos-not-stop", Stage.FILES, "warning", needs=Needs.GENERATING_MODEL)
def eos_not_stop(subject: Subject) -> Iterator[Problem]:
    """With no chat template, the tokenizer's EOS is not a stop id.

    A fine-tune learns to end its text with the tokenizer's EOS, and `generate` runs on past it. A generation config
    replaces the model config's ids, so if it lacks `eos_token_id`, the model stops on nothing. `fix` adds EOS to the
    stop ids.
    """
    spec = subject.spec
    if subject.checkpoint.template or spec.eos is None:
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


@rule("stop-suppressed", Stage.FILES, "error", needs=Needs.GENERATING_MODEL)
def stop_suppressed(subject: Subject) -> Iterator[Problem]:
    """The generation config forbids the token that ends a reply or a text.

    `generate` never chooses a token in `suppress_tokens`, so every answer runs to its limit. `fix` takes the id out.
    """
    checkpoint, spec, chat = subject.checkpoint, subject.spec, subject.chat
    if (setting := generation_setting(checkpoint, "suppress_tokens")) is None:
        return
    closing = set(map(checkpoint.id_of, chat.reply.closing)) if chat and chat.reply else set()
    ends = [each for each in spec.stop_ids if each in closing] or list(spec.stop_ids)
    if ends and set(ends) <= set(ids_in(setting)):
        kept = [each for each in ids_in(setting) if each not in ends]
        yield Problem(
            f"The model ends with the id {listed(ends)}, which suppress_tokens forbids. It cannot stop in `generate`.",
            f"Set suppress_tokens to {kept}.",
            [Location(setting.source, setting.key)],
            fixes=[safe(SetKey(setting.source, setting.key, kept))],
        )


@rule("stops-in-one-runtime", Stage.FILES, "warning", "note", needs=Needs.GENERATING_MODEL)
def stops_in_one_runtime(subject: Subject) -> Iterator[Problem]:
    """The model stops in transformers, but a GGUF file made from it will not.

    Each runtime has its own stop ids:
    - transformers stops on the generation config's ids.
    - vLLM adds the tokenizer's EOS.
    - SGLang adds the tokenizer's EOS and the EOS in `config.json`.
    - llama.cpp stops on the tokenizer's EOS and on the spellings that it knows. Its converter never reads the
      generation config.

    It is a note if the next role's marker ends a reply, since the converter has code for such families. `fix` makes the
    turn end the tokenizer's EOS. It needs `--unsafe` if the template or the tokenizer writes the current EOS.
    """
    checkpoint, chat = subject.checkpoint, subject.chat
    if chat is None or chat.reply is None or not _is_folder(subject):
        return
    stopping, running_on = _runtimes(subject, chat.reply)
    text = next((each for each in chat.reply.closing if checkpoint.id_of(each) in subject.spec.stop_ids), None)
    if text and running_on == [AS_GGUF] and text in checkpoint.added_tokens:
        is_written = (
            "eos_token" in (checkpoint.template.whole_text if checkpoint.template else "") or subject.frame.suffix
        )
        yield Problem(
            f"A reply ends with {text}, which only the model's configs name. It stops in {listed(stopping)}, and "
            f"{AS_GGUF} will run on.",
            f"Make {text} the tokenizer's eos_token before you convert it"
            + (", and write the old one out in the template." if is_written else "."),
            [subject.role_location("eos")],
            "note" if chat.reply.is_next_role else None,
            [Fix((SetRole("eos", text),), is_safe=not is_written)],
        )


def _is_folder(subject: Subject) -> bool:
    return CONFIG in subject.checkpoint.files.paths


def _runtimes(subject: Subject, ending: Ending) -> tuple[list[str], list[str]]:
    """Return the runtimes that stop at this ending, and the runtimes that run on."""
    ids = set(map(subject.checkpoint.id_of, ending.closing))
    stops = {name: not ids.isdisjoint(found) for name, found in stop_ids_by_runtime(subject.checkpoint).items()}
    return [name for name in stops if stops[name]], [name for name in stops if not stops[name]]
