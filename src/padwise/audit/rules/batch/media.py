"""Rules on the placeholders of images, video and sound, by their ids and counts alone."""

from collections.abc import Iterator

import numpy as np

from padwise.audit.measure.batch.parsed_batch import among
from padwise.audit.measure.batch.places import Places
from padwise.audit.measure.reference.roles import MEDIA, configs_placeholder, tokenizers_placeholder
from padwise.audit.rules.rule import Problem, Stage, rule
from padwise.audit.rules.subject import Subject
from padwise.batch_keys import IGNORE_INDEX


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
    is_image, grid = batch.ids == image, batch.others.get("image_grid_thw")
    merged = getattr(getattr(checkpoint.config, "vision_config", None), "spatial_merge_size", None)
    remedy = "Let the processor make the batch, from text and images together, and do not truncate it."
    if batch.has_media and not among(batch.ids, batch.roles.media).any():
        yield Problem(
            "The batch has images or the like, and no placeholder for them.", remedy, Places(batch.firsts, "input_ids")
        )
    elif is_image.any() and not batch.has_media:
        yield Problem("The batch has image placeholders, and no image.", remedy, Places(is_image, "input_ids"))
    elif grid is not None and merged and is_image.any() and is_image.sum() != np.prod(grid, 1).sum() // merged**2:
        message = "The number of image placeholders is not the number of features that image_grid_thw gives."
        yield Problem(message, remedy, Places(is_image, "input_ids"))
