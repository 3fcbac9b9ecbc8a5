"""Rules on what a model has lost of its base's template, stop ids, pooling and config."""

from collections.abc import Iterator

from padwise.audit.finding import Location, Severity
from padwise.audit.fixes import AddStop, CopyFiles, Fix, SetKey, SetTemplate, safe, unsafe
from padwise.audit.measure.evidence import excerpt
from padwise.audit.measure.release.configs import LABELS
from padwise.audit.measure.release.release import Release
from padwise.audit.rules.model.chat import template_location
from padwise.audit.rules.model.pooling import modules_of
from padwise.audit.rules.release.tokens import restoring_command
from padwise.audit.rules.rule import Problem, Stage, rule
from padwise.audit.rules.subject import Skip, Subject
from padwise.checkpoint.chat.matching import shared_length
from padwise.checkpoint.chat.template import ChatTemplate
from padwise.checkpoint.files import CONFIG, GENERATION_CONFIG, TEMPLATE_FILE
from padwise.checkpoint.gguf.file import TEMPLATE
from padwise.checkpoint.pooling import GGUF_POOLINGS, gguf_pooling_key, pooling_steps
from padwise.checkpoint.sentence_modules import MODEL_SETTINGS, MODULES, TEXT_SETTINGS, SentenceModules
from padwise.checkpoint.settings import config_value
from padwise.checkpoint.stops import output_ends, stop_setting, turn_ends
from padwise.wording import listed

_PUT_IN_BY_HAND = "Put in the template that it was trained with, by `padwise fix --chat-template`."


def _restore(release: Release, fixes: list[Fix], otherwise: str) -> str:
    if not fixes:
        return otherwise
    return f"Restore it: `{restoring_command(release)}{'' if fixes[0].is_safe else ' --unsafe'}`."


@rule("template-lost", Stage.RELEASE, "error", "warning")
def template_lost(subject: Subject) -> Iterator[Problem]:
    """The base has a chat template, and the model has none.

    Servers then refuse chats, or fall back to a format that the model never learned. Usually `chat_template.jinja` was
    not copied. It is a warning if the model does not generate, or if only the template for tools is lost. `fix` writes
    the base's template, if its markers have kept their ids.

    The rule also covers a template that renders a chat differently. `fix --unsafe` restores the base's.
    - It is an error if nothing was trained: after a merge or a conversion, and in a copy of the base's weights.
    - After training, it is a warning if only chats with tools differ, as few runs train on such chats.
    - Any other difference after training is only listed as a change.
    """
    release, model = subject.release, subject.checkpoint
    old, new = release.base.template, model.template
    subject.require_readable(TEMPLATE_FILE)
    if old is None:
        return
    fits = all(model.id_of(each.token) == each.id for each in release.base_spec.markers)
    edits = [SetTemplate(old.text, old.tool_text)] if fits else []
    if new and (new.tool_text or not old.tool_text or new.text != old.text):
        yield from _rendered_otherwise(subject, old, new, list(map(unsafe, edits)))
        return
    fixes = list(map(safe, edits))
    is_mild = (new and not release.trains_nothing) or not subject.spec.architecture.generates
    yield Problem(
        "The base's template for chats with tools is gone, so tools never reach the model."
        if new
        else "The base's chat template is gone. Servers will refuse chats, or use a format of their own.",
        _restore(release, fixes, _PUT_IN_BY_HAND),
        [Location(model.gguf.path.name, TEMPLATE) if model.gguf else Location(TEMPLATE_FILE)],
        "warning" if is_mild else None,
        fixes,
    )


def _rendered_otherwise(subject: Subject, old: ChatTemplate, new: ChatTemplate, fixes: list[Fix]) -> Iterator[Problem]:
    release, where = subject.release, [template_location(subject)]
    differing = [each for each in release.chats if each.differs]
    if not differing:
        return
    chat, before, after = differing[0].chat, differing[0].before or "", differing[0].after
    if after is None:
        change = f"It refuses {chat.name}."
    else:
        place = shared_length(before, after)
        change = f"In {chat.name}, it writes {excerpt(after, place)!r} for {excerpt(before, place)!r}."
    if new.whole_text == old.whole_text:
        if release.trains_nothing or old.variables.keys() - new.variables.keys():
            message = f"The chat template is the base's, and the special tokens that it names are not. {change}"
            yield Problem(message, "Give those roles the tokens that they have in the base.", where)
    elif release.trains_nothing or all(each.chat.has_tools for each in differing):
        is_error = release.trains_nothing and subject.spec.architecture.generates
        yield Problem(
            f"The chat template is not the one in {release.base.name}. {change}",
            f"If the model was trained with the new one, ignore this rule. {_restore(release, fixes, _PUT_IN_BY_HAND)}",
            where,
            None if is_error else "warning",
            fixes,
        )


@rule("stop-id-lost", Stage.RELEASE, "error", "warning")
def stop_id_lost(subject: Subject) -> Iterator[Problem]:
    """The base stops on a token, and the model no longer does.

    Wherever the model still writes that token, generation runs on. A model that was given a new ending, by a template
    or an EOS of its own, may drop the old ending. A GGUF file has room for few stop ids, so losing a token that the
    template never ends with is only a warning there. `fix` adds the token to the stop ids.
    """
    release, spec, model = subject.release, subject.spec, subject.checkpoint
    if not spec.architecture.generates or not release.base_spec.architecture.generates:
        return
    subject.require_base()
    if not spec.stop_ids_known or not release.base_spec.stop_ids_known:
        raise Skip("no config gives the stop ids")
    base, still_ends = release.base, output_ends(model)
    lost = {i: text for i in _stop_ids(release) if i not in spec.stop_ids and (text := base.text_of(i))}
    lost = {i: text for i, text in lost.items() if model.text_of(i) == text and text in base.added_tokens}
    if _has_new_ending(subject):
        lost = {token_id: text for token_id, text in lost.items() if text in still_ends}
    if lost:
        stops = stop_setting(model)
        fixes = [safe(*map(AddStop, lost))]
        yield Problem(
            f"The base stops on {listed(f'{text} ({i})' for i, text in lost.items())}, and this model only on "
            f"{listed(spec.stop_ids) or 'no id'}. Where it writes that token, it will run on.",
            _restore(release, fixes, ""),
            [Location(stops.source, stops.key) if stops else Location(GENERATION_CONFIG)],
            "warning" if release.is_conversion and still_ends.isdisjoint(lost.values()) else None,
            fixes,
        )


def _stop_ids(release: Release) -> list[int]:
    """List the base's stop ids. A folder need not keep those that llama.cpp adds only for their spelling."""
    ids, base = release.base_spec.stop_ids, release.base
    if base.gguf and not release.model.gguf:
        return [each for each in ids if base.text_of(each) in (base.role_texts.get("eos"), *turn_ends(base))]
    return list(ids)


def _has_new_ending(subject: Subject) -> bool:
    """Say whether the model stops on an ending that the base does not have."""
    new = output_ends(subject.checkpoint) - output_ends(subject.release.base)
    return any(subject.checkpoint.id_of(text) in subject.spec.stop_ids for text in new)


@rule("pooling-lost", Stage.RELEASE, "error", "warning")
def pooling_lost(subject: Subject) -> Iterator[Problem]:
    """The base is a sentence-transformers model, and this model has lost a module, its prompts or its length.

    `save_pretrained` and a merge write none of those files. sentence-transformers then falls back to mean pooling, with
    no normalising and no prompts, and the vectors silently change. A different pooling, a lost prompt or a lost length
    is only a warning if the model may have been trained that way. A classifier that was made from the base needs none
    of these files. `fix` copies the base's files. It needs `--unsafe` for a Dense module, whose weights may have been
    trained since.
    """
    release, model = subject.release, subject.checkpoint
    if subject.spec.architecture.head.classifies or not (model.gguf or CONFIG in model.files.paths):
        return
    old_modules, new_modules = modules_of(release.base), modules_of(model)
    before, after = pooling_steps(release.base), pooling_steps(model)
    if release.is_conversion:  # llama.cpp normalises on request, and has no key for it
        before, after = before[:1], after[:1]
    where = [Location(model.gguf.path.name, gguf_pooling_key(model.gguf)) if model.gguf else Location(MODULES)]
    fixes = _with_base_pooling(release)
    remedy = _restore(release, fixes, "Save it with sentence-transformers, with the modules that it was trained with.")
    if before and after != before and after[: len(before)] != before:
        is_lost = len(after) < len(before)
        yield Problem(
            f"The base has {listed(before)}, and this model {listed(after) or 'no pooling'}. It gives other vectors.",
            remedy if is_lost else "If it was not trained so, copy the base's modules.json and its modules' folders.",
            where,
            None if is_lost or release.trains_nothing else "warning",
            fixes if is_lost else [],
        )
    elif before and not model.gguf:
        severity: Severity | None = None if release.trains_nothing else "warning"
        for message, file, edits in _lost_settings(subject, old_modules, new_modules):
            fixes = [safe(*edits)]
            yield Problem(message, _restore(release, fixes, ""), [Location(file)], severity, fixes)


def _lost_settings(
    subject: Subject, old: SentenceModules, new: SentenceModules
) -> Iterator[tuple[str, str, list[SetKey]]]:
    """Yield each lost setting's message, file and restoring edits. A setting with a new value is not lost."""
    lost = {name: text for name, text in old.prompts.items() if text and not new.prompts.get(name)}
    edits = [SetKey(MODEL_SETTINGS, "prompts", new.prompts | lost)] if lost else []
    if old.prompts.get(old.default_prompt or "") and not new.default_prompt:
        edits.append(SetKey(MODEL_SETTINGS, "default_prompt_name", old.default_prompt))
    if edits and not new.model_settings:
        edits = [SetKey(MODEL_SETTINGS, key, value) for key, value in old.model_settings.items()]
    if edits:
        what = f"prompt for {listed(lost)}" if lost else "default prompt"
        yield f"The base's {what} is gone, so those texts are embedded without it.", MODEL_SETTINGS, edits
    if old.max_length and not new.text_settings and old.max_length != subject.spec.context_length:
        message = (
            f"The base cuts a text at {old.max_length:,} tokens, and that is gone. Longer texts get other vectors."
        )
        yield message, TEXT_SETTINGS, [SetKey(TEXT_SETTINGS, key, value) for key, value in old.text_settings.items()]


def _with_base_pooling(release: Release) -> list[Fix]:
    model, base, modules = release.model, release.base, modules_of(release.base)
    if model.gguf:
        kinds = [number for number, mode in GGUF_POOLINGS.items() if f"{mode} pooling" in pooling_steps(base)]
        return [safe(SetKey(model.gguf.path.name, gguf_pooling_key(model.gguf), kind)) for kind in kinds]
    widths = {config_value(each, "hidden_size") for each in (model, base)}
    if not modules.modules or len(widths) > 1:
        return []
    own, files = modules_of(model), base.sentence_files
    names = [MODULES, *([] if own.text_settings else [TEXT_SETTINGS]), *([] if own.prompts else [MODEL_SETTINGS])]
    missing = [each for each in modules.modules if each.config and not model.files.fetch(each.config_file)]
    names += [each.config_file for each in missing]
    names += [f"{each.folder}/model.safetensors" for each in missing if each.kind != "Pooling"]
    paths = {name: path for name in names if (path := files.fetch(name) if "/" in name else files.paths.get(name))}
    return [Fix((CopyFiles(paths),), is_safe=all(each.kind == "Pooling" for each in missing))]


@rule("config-changed", Stage.RELEASE, "error")
def config_changed(subject: Subject) -> Iterator[Problem]:
    """Nothing was trained, and the config makes the same weights compute something else.

    The rule finds these changes in a copy or a merge:
    - The RoPE base, the activation, an epsilon, the attention window or the number of layers differs.
    - A classifier has different labels.
    - An adapter has a different scale.

    This happens when one version of a library saves what another wrote, or when the config is taken from another model.
    After training, each setting is only listed as a change.
    """
    release = subject.release
    if not (release.trains_nothing or release.is_merge or release.has_same_tensors):
        return
    is_pruned = not isinstance(release.weights, str) and release.weights.having("missing", "reshaped")
    are_classifiers = all(each.architecture.head.classifies for each in (subject.spec, release.base_spec))
    harmful = [
        each
        for each in release.settings
        if each.is_arithmetic or (each.is_count and not is_pruned) or (each.key == LABELS and are_classifiers)
    ]
    if harmful:
        changes = listed(
            f"{each.key} is {excerpt(str(each.model), 0)} for {excerpt(str(each.base), 0)}" for each in harmful
        )
        yield Problem(
            f"Nothing was trained, and {changes}. The same weights now give other results.",
            "Put back the base's values. If the change is meant, as for a longer context, ignore this rule.",
            [Location(each.file, each.key) for each in harmful],
        )
