"""What a model's processor makes of a blank image."""

from dataclasses import dataclass

from padwise.checkpoint.checkpoint import Checkpoint
from padwise.checkpoint.processor import image_processor_loader
from padwise.checkpoint.spec import TokenSpec
from padwise.encoding.annotated_text import AnnotatedText
from padwise.encoding.images.expansion import Expansion, ImageExpander
from padwise.encoding.images.opening import ImageOpener
from padwise.encoding.record_encoder import RecordEncoder
from padwise.errors import PadwiseError, first_line


@dataclass(frozen=True)
class BlankImage:
    expand: ImageExpander
    encoder: RecordEncoder

    @property
    def ids(self) -> list[int]:
        return self.ids_of(self.expand.blank)

    def ids_of(self, expansion: Expansion) -> list[int]:
        """Return the ids of the first image, from the token that opens it to the one that closes it."""
        return self.encoder.pipeline.tokenize([AnnotatedText(expansion.texts[1][slice(*expansion.cores[0])])])[0].ids


def blank_image(checkpoint: Checkpoint, spec: TokenSpec) -> BlankImage | str | None:
    """Have the processor encode an image. Returns why it cannot, or None for a model with no processor's files."""
    if checkpoint.backend is None or image_processor_loader(checkpoint) is None:
        return None
    encoder = RecordEncoder(checkpoint, spec, images=ImageOpener(), decodes_images=True)
    assert encoder.images is not None
    try:
        _ = encoder.images.blank
    except PadwiseError as error:
        return first_line(error).removeprefix(f"{checkpoint.name}: ")
    return BlankImage(encoder.images, encoder)
