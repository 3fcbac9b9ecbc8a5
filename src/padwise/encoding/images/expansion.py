"""What a model's processor makes of a chat's images.

The processor never sees a user's text, in which it would take a spelled placeholder for a real one. It gets only
the placeholders and the kinds of character beside them, between separators. What it then hands its tokenizer shows what
each one expands to.
"""

import copy
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from importlib.util import find_spec
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from padwise.checkpoint.architecture import modeling_source
from padwise.checkpoint.checkpoint import Checkpoint
from padwise.checkpoint.loading import quiet_transformers
from padwise.checkpoint.processor import image_processor_loader
from padwise.encoding.annotated_text import SECRET, AnnotatedText, Span
from padwise.encoding.control import ControlTokens
from padwise.encoding.images.opening import ImageOpener
from padwise.encoding.tokenizing.pipeline import Pipeline
from padwise.errors import ImageError, ModelError, PadwiseError, first_line
from padwise.messages.images import ImageSource

Sizes = tuple[tuple[int, int], ...]
_SEPARATOR = f"{SECRET}3"
_MOST_REMEMBERED = 2**14


class Site(NamedTuple):
    """A place for an image in a text; or for several in a row, if the processor joins those."""

    images: int = 1
    before: str = ""  # a character of the kind that stands there
    after: str = ""


@dataclass(frozen=True)
class Expansion:
    """The processor's result for some images."""

    sizes: Sizes  # each image's width and height
    texts: tuple[str, ...]  # what it puts before the whole text, at each site, and after the whole
    cores: tuple[Span, ...]  # in each site's text, from its first control token to its last
    # For each array of token types: the type of plain text, and those of each core's tokens.
    token_types: Mapping[str, tuple[int, tuple[NDArray[np.int8], ...]]]
    types_the_answer: bool  # it gives the answer a type of its own, as for a model that reads its prompt both ways
    arrays: Mapping[str, NDArray[Any]] = field(default_factory=dict)


class ImageExpander:
    def __init__(
        self, checkpoint: Checkpoint, control: ControlTokens, pipeline: Pipeline, opener: ImageOpener, *, decodes: bool
    ) -> None:
        """Without `decodes`, an expansion has no arrays, and is that of blank images of the same sizes."""
        self._name, self._load = checkpoint.name, image_processor_loader(checkpoint)
        self._tokenizer = checkpoint.require_tokenizer() if self._load else None
        self._control, self._pipeline, self._opener, self._decodes = control, pipeline, opener, decodes
        self.placeholder = checkpoint.chat_format.image_placeholder if checkpoint.chat_format else None
        source = modeling_source(checkpoint.config) if decodes and self._load and checkpoint.config else ""
        self._takes_type_ids = re.search(r"\btoken_type_ids: ", source) is not None
        self._of_sizes: dict[tuple[Sizes, tuple[Site, ...]], Expansion] = {}
        self._size_of: dict[tuple[str, str | None], tuple[int, int]] = {}

    def __getstate__(self) -> dict[str, Any]:
        # So that a data set's fingerprint does not depend on past use.
        cached = {name for name, each in vars(ImageExpander).items() if isinstance(each, cached_property)}
        kept = {name: value for name, value in vars(self).items() if name not in cached}
        return kept | {"_of_sizes": {}, "_size_of": {}}

    @property
    def has_processor(self) -> bool:
        return self._load is not None

    @cached_property
    def processor(self) -> Any:
        if self._load is None:
            raise ImageError(
                f"it has an image, and {self._name} has no processor for images. If the model takes them, save its "
                "processor beside it, or pass a loaded one as tokenizer="
            )
        return self._load()

    @cached_property
    def blank(self) -> Expansion:
        """The expansion of one blank image, with its arrays."""
        return self.of_blank((224, 224))

    @cached_property
    def types_each_answer(self) -> bool:
        """Whether a chat with no image needs token types too, since only they hide its answer from its prompt."""
        with suppress(PadwiseError):  # Text alone must not need the processor's libraries.
            return bool(self._takes_type_ids and self.placeholder and self.blank.types_the_answer)
        return False

    def of_blank(self, size: tuple[int, int]) -> Expansion:
        _ = self.processor  # which says so if Pillow is lacking
        return self._expand([_blank_image(size)], [Site()])

    @cached_property
    def joins_images(self) -> bool:
        """Whether the processor writes two images in a row otherwise than each by itself, as with a shared marker."""
        images = [_blank_image((224, 224))] * 2
        return self._expand(images, [Site(2)]).texts[1] != "".join(self._expand(images, [Site()] * 2).texts[1:-1])

    def require_support(self) -> None:
        """Raise unless the model has a processor for images, and a chat template that writes them."""
        if self.processor and self.placeholder is None:
            raise ImageError(
                "it has an image, and the model has no chat template that writes a placeholder for one. "
                "Give such a template with --chat-template (chat_template= in Python)"
            )

    def __call__(self, sources: Sequence[ImageSource], sites: Sequence[Site]) -> Expansion:
        if self._decodes:
            return self._expand([self._opener.decode(each, number) for number, each in enumerate(sources, 1)], sites)
        sizes = tuple(self._size(each, number) for number, each in enumerate(sources, 1))
        if (key := (sizes, tuple(sites))) not in self._of_sizes:
            _remember(self._of_sizes, key, replace(self._expand(list(map(_blank_image, sizes)), sites), arrays={}))
        return self._of_sizes[key]

    def _size(self, source: ImageSource, number: int) -> tuple[int, int]:
        if not str(source):  # It is no name.
            return self._opener.measure(source, number)
        if (key := (source.value, source.folder)) not in self._size_of:
            _remember(self._size_of, key, self._opener.measure(source, number))
        return self._size_of[key]

    def _expand(self, images: Sequence[Any], sites: Sequence[Site]) -> Expansion:
        text, output = self._process(images, sites)
        pieces = text.split(_SEPARATOR)
        tokens, ids = self._pipeline.tokenize([AnnotatedText(text)])[0], output.pop("input_ids")
        at_sites = list(zip(pieces[1:-1], sites, strict=False))
        is_kept = all(piece.startswith(site.before) and piece.endswith(site.after) for piece, site in at_sites)
        if len(pieces) != len(sites) + 2 or not is_kept or tokens.ids != ids[0].tolist():
            raise self._unfit("does more than put text in place of each placeholder")
        texts = [piece.removeprefix(site.before).removesuffix(site.after) for piece, site in at_sites]
        starts = list(accumulate((len(each) + len(_SEPARATOR) for each in pieces), initial=0))
        cores = tuple(map(self._core_of, texts))
        places = [
            slice(
                tokens.locate(start + len(site.before) + first)[0], sum(tokens.locate(start + len(site.before) + last))
            )
            for start, site, (first, last) in zip(starts[1:], sites, cores, strict=False)
        ]
        types_the_answer = output.pop("labels", None) is not None
        output.pop("attention_mask", None)
        per_token = {name: output.pop(name)[0] for name in list(output) if output[name].shape[:2] == ids.shape}
        if wide := [name for name, values in per_token.items() if values.ndim > 1]:
            raise self._unfit(f"ties text to images through {wide[0]}")
        plain = tokens.locate(starts[1] - len(_SEPARATOR) // 2)[0]
        token_types = {
            name: (int(values[plain]), tuple(values[place].astype(np.int8) for place in places))
            for name, values in per_token.items()
        }
        sizes = tuple(image.size for image in images)
        return Expansion(sizes, (pieces[0], *texts, pieces[-1]), cores, token_types, types_the_answer, output)

    def _process(self, images: Sequence[Any], sites: Sequence[Site]) -> tuple[str, dict[str, NDArray[Any]]]:
        """Return the text that the processor tokenizes for these images, and its arrays."""
        processor, listener = self.processor, _Listener(self._tokenizer)
        if not getattr(processor.image_processor, "do_convert_rgb", False):
            images = [image.convert("RGB") for image in images]
        placeholder = self.placeholder or str(getattr(processor, "image_token", ""))
        skeleton = _SEPARATOR.join(["", *(before + placeholder * count + after for count, before, after in sites), ""])
        given = [list(images)] if images[1:] else list(images)  # Some would take each of a flat list for a chat's.
        listening = copy.copy(processor)
        listening.tokenizer = listener
        try:
            with quiet_transformers():
                kind = "pt" if find_spec("torch") else "np"
                output = listening(text=[skeleton], images=given, add_special_tokens=False, return_tensors=kind)
            return listener.text, {name: _as_numpy(value) for name, value in output.items() if value is not None}
        except Exception as error:  # such as for an image that is far wider than high
            raise ImageError(f"the model's processor refuses its images ({first_line(error)})") from error

    def _core_of(self, text: str) -> Span:
        marks = list(self._control.pattern.finditer(text))
        return (marks[0].start(), marks[-1].end()) if marks else (0, len(text))

    def _unfit(self, what: str) -> ModelError:
        return ModelError(f"{self._name}: its processor {what}, which padwise cannot follow. Use the processor itself.")


class _Listener:
    """A tokenizer that keeps the last text with separators that it was called on."""

    def __init__(self, tokenizer: Callable[..., Any] | None) -> None:
        self._tokenizer: Any = tokenizer
        self.text = ""

    def __call__(self, text: Any = None, *args: Any, **options: Any) -> Any:
        texts = [text] if isinstance(text, str) else text or ()
        self.text = next((each for each in texts if _SEPARATOR in each), self.text)
        return self._tokenizer(text, *args, **options)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._tokenizer, name)


def _blank_image(size: tuple[int, int]) -> Any:
    from PIL import Image

    return Image.new("RGB", size, (90, 120, 150))


def _as_numpy(value: Any) -> NDArray[Any]:
    is_half = "float16" in str(getattr(value, "dtype", "")) and hasattr(value, "float")  # numpy has no bfloat16
    array: NDArray[Any] = (
        value.float().numpy() if is_half else value.numpy() if hasattr(value, "numpy") else np.asarray(value)
    )
    return array


def _remember(cache: dict[Any, Any], key: Any, value: Any) -> None:
    if len(cache) == _MOST_REMEMBERED:
        cache.clear()
    cache[key] = value
