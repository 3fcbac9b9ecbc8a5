"""Rules on the placeholders of images, video and sound, and on the arrays that go with images."""

from collections.abc import Iterator

from padwise.audit.measure.batch.parsed_batch import among
from padwise.audit.measure.batch.places import Places
from padwise.audit.measure.reference.roles import MEDIA, configs_placeholder, tokenizers_placeholder
from padwise.audit.rules.rule import Problem, Stage, rule
from padwise.audit.rules.subject import Skip, Subject
from padwise.batch_keys import IGNORE_INDEX
from padwise.checkpoint.settings import image_id


@rule("placeholder-trained", Stage.BATCH, "warning")
def placeholder_trained(subject: Subject) -> Iterator[Problem]:
    """The placeholder of an image, a video or a sound has a label.

    The model never writes placeholders. There are hundreds for each image, so they can make up most of the loss.
    """
    batch, checkpoint = subject.batch, subject.checkpoint
    ids = {read(checkpoint, kind) for kind in MEDIA for read in (configs_placeholder, tokenizers_placeholder)}
    if batch.task != "causal" or batch.labels is None:
        return
    is_placeholder = among(batch.ids, batch.roles.media.intersection(ids))
    if (found := is_placeholder & (batch.labels != IGNORE_INDEX)).any():
        yield Problem(
            "Placeholders of images or the like are trained, as if the model were to write them.",
            "Set their labels to -100.",
            Places(found, "labels"),
        )


@rule("placeholder-mismatch", Stage.BATCH, "error")
def placeholder_mismatch(subject: Subject) -> Iterator[Problem]:
    """A batch's images and its placeholders do not match.

    The model puts an image's features where the ids are `config.image_token_id`. It crashes, or trains on the text
    alone, if the tokenizer writes a different id, the placeholders were cut off or the images were left out.
    """
    batch, checkpoint = subject.batch, subject.checkpoint
    for kind in MEDIA:
        wanted, written = configs_placeholder(checkpoint, kind), tokenizers_placeholder(checkpoint, kind)
        if None not in (wanted, written) and wanted != written and (found := batch.ids == written).any():
            yield Problem(
                f"The tokenizer's {kind} placeholder is {written}, and the model looks for {wanted}.",
                f"Set config.{kind}_token_id to {written}.",
                Places(found, "input_ids"),
            )
            return
    if (image := configs_placeholder(checkpoint, "image")) is None or batch.is_from_file:
        return
    is_image, images = batch.ids == image, subject.examined.images
    remedy = "Let the processor make the batch, from text and images together, and do not truncate it."
    if batch.has_media and not among(batch.ids, batch.roles.media).any():
        yield Problem(
            "The batch has images or the like, and no placeholder for them.", remedy, Places(batch.firsts, "input_ids")
        )
    elif is_image.any() and not batch.has_media:
        yield Problem("The batch has image placeholders, and no image.", remedy, Places(is_image, "input_ids"))
    elif (
        isinstance(images.placeholders, int)
        and (count := ((batch.whole or batch).ids == image).sum()) != images.placeholders
    ):
        message = (
            f"The batch has {'fewer' if count < images.placeholders else 'more'} image placeholders than features."
        )
        yield Problem(message, remedy, Places(is_image, "input_ids"))
    elif images.unlike_grids is not None and images.unlike_grids.any():
        message = "An image's placeholders are not as many as its features, so it gets a part of another image."
        yield Problem(message, "Join the images in the order of their rows.", Places(images.unlike_grids, "input_ids"))
    elif isinstance(images.placeholders, str) and not (subject.examined.alone or batch.observed.is_recorded):
        raise Skip(images.placeholders)  # A model that is run counts them itself.


@rule("wrong-token-types", Stage.BATCH, "error")
def wrong_token_types(subject: Subject) -> Iterator[Problem]:
    """A batch with images lacks its token types, or has other ones than the processor gives these ids.

    They tell the model which tokens are an image's. Gemma lets those attend to each other in both directions, and
    Qwen-VL gives them positions in height and width. Without them, the model treats an image as a line of text.
    """
    batch, images = subject.batch.whole or subject.batch, subject.examined.images
    remedy = "Keep the processor's {}, and pad and cut it as the ids are."
    for name in images.missing_types:
        places = Places(batch.ids == image_id(subject.checkpoint), "input_ids")
        yield Problem(f"The batch has images and no {name}, so they are treated as text.", remedy.format(name), places)
    for name, flags in images.wrong_types.items():
        yield Problem(f"{name} is not what the processor gives these ids.", remedy.format(name), Places(flags, name))


@rule("wrong-image-positions", Stage.BATCH, "error")
def wrong_image_positions(subject: Subject) -> Iterator[Problem]:
    """Under multimodal RoPE, a batch's `position_ids` are not those that the model derives from its ids and images.

    Such a model gives an image's tokens positions in time, height and width, and goes on after the largest. It does so
    only if it is given no `position_ids`. With a text model's, it sees each image as one long line, and raises nothing.
    """
    if isinstance(wrong := subject.examined.images.wrong_positions, str):
        raise Skip(wrong)
    if wrong is not None and wrong.any():
        is_text = (subject.batch.whole or subject.batch).axes is None
        yield Problem(
            "position_ids counts an image's tokens as text, where multimodal RoPE gives them three axes."
            if is_text
            else "position_ids is not what the model's get_rope_index gives these ids and images.",
            "Leave position_ids out of a padded batch. For a packed one, call padwise.unpad(model).",
            Places(wrong, "position_ids"),
        )
