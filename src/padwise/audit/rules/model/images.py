"""Rules on whether a model's processor agrees with its config and its tokenizer."""

import re
from collections import Counter
from collections.abc import Iterator

from padwise.audit.finding import Location
from padwise.audit.measure.model.images import blank_image
from padwise.audit.rules.rule import Problem, Stage, rule
from padwise.audit.rules.subject import Skip, Subject
from padwise.checkpoint.checkpoint import Checkpoint
from padwise.checkpoint.files import PROCESSOR_TEMPLATE, TEMPLATE_FILE
from padwise.checkpoint.settings import configured_ids, ids_in, image_id

_OF_IMAGES = re.compile(r"(image\w*|vision\w*|boi|eoi)_token_(id|index)")


@rule("placeholder-mismatch", Stage.FILES, "error", is_slow=True)
def placeholder_ids_disagree(subject: Subject) -> Iterator[Problem]:
    """The config, the tokenizer and the processor disagree on the ids that stand for an image.

    The model puts an image's features where the ids are `config.image_token_id`. If the processor writes another id,
    the model crashes or never sees the image. padwise has the processor encode a blank image, and compares the result
    with the config. It also compares the ids that open and close an image.
    """
    checkpoint = subject.checkpoint
    if (wanted := image_id(checkpoint)) is None or checkpoint.backend is None:
        return
    settings = [each for each in configured_ids(checkpoint) if _OF_IMAGES.fullmatch(each.key) and ids_in(each)]
    place = next((Location(each.source, each.key) for each in settings if ids_in(each) == (wanted,)), None)
    blank = blank_image(checkpoint, subject.spec)
    written = None if isinstance(blank, str | None) else Counter(blank.ids)
    if written and written[wanted] < max(written.values()):
        ((commonest, _),) = written.most_common(1)
        yield Problem(
            f"The processor writes {_named(checkpoint, commonest)} for an image's features, and the model looks for "
            f"{_named(checkpoint, wanted)}.",
            f"Set image_token_id to {commonest}, or use the tokenizer and the processor that belong to this model.",
            [place] if place else [],
        )
    for setting in settings:
        role, (configured, *_) = setting.key.rpartition("_")[0], ids_in(setting)
        text = getattr(checkpoint.tokenizer, "special_tokens_map", {}).get(role)
        if text and (own := checkpoint.id_of(str(text))) != configured and not (written and role == "image_token"):
            yield Problem(
                f"The tokenizer's {role} is {text} ({own}), and the config's is {_named(checkpoint, configured)}.",
                f"Set {setting.key} to {own}, or use the tokenizer that belongs to this model.",
                [Location(setting.source, setting.key)],
            )
    if isinstance(blank, str):
        raise Skip(blank)


def _named(checkpoint: Checkpoint, token_id: int) -> str:
    return f"{checkpoint.text_of(token_id) or 'no token'} ({token_id})"


@rule("templates-disagree", Stage.FILES, "warning")
def templates_disagree(subject: Subject) -> Iterator[Problem]:
    """The folder has a `chat_template.jinja` and another template in `chat_template.json`.

    The tokenizer reads the first, and the processor and padwise the second. A template that was edited or saved again
    therefore reaches only some of the tools that train and serve the model.
    """
    files = subject.checkpoint.tokenizer_files
    texts = [files.document(each).get("chat_template") for each in (TEMPLATE_FILE, PROCESSOR_TEMPLATE)]
    if all(isinstance(each, str) for each in texts) and len({str(each).strip() for each in texts}) > 1:
        yield Problem(
            f"The tokenizer's template is {TEMPLATE_FILE}, and the processor's is another, in {PROCESSOR_TEMPLATE}.",
            f"Put the right one into {TEMPLATE_FILE}, and delete {PROCESSOR_TEMPLATE}.",
            [Location(PROCESSOR_TEMPLATE)],
        )
