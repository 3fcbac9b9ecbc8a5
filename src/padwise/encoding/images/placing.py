"""Put the expansions of a chat's images into its text, and then their token types and arrays into its example."""

import re
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, islice, pairwise
from typing import Any

import numpy as np

from padwise.batch_keys import IGNORE_INDEX
from padwise.encoding.annotated_text import AnnotatedText, Span
from padwise.encoding.example import Example
from padwise.encoding.images.expansion import Expansion, ImageExpander, Site
from padwise.encoding.tokenizing.tokens import Tokens
from padwise.errors import ImageError, PlaceholderError
from padwise.messages.images import ImageSource
from padwise.wording import count


@dataclass(frozen=True, eq=False)
class PlacedImages:
    sources: Sequence[ImageSource]
    sites: Sequence[Site]
    expansion: Expansion
    spans: Sequence[Span]  # of each site's core, in the text

    @property
    def names(self) -> list[str]:
        """The words that stand for each site's images in a drawing."""
        sizes = iter(f"{width}x{height}" for width, height in self.expansion.sizes)
        return [f"image {', '.join(islice(sizes, site.images))}" for site in self.sites]

    def places(self, tokens: Tokens, shift: int) -> list[range]:
        """Return each site's tokens, once `shift` others are put before the text's."""
        return [range(shift + tokens.locate(start)[0], shift + sum(tokens.locate(end))) for start, end in self.spans]


def place_images(
    annotated: AnnotatedText, sources: Sequence[ImageSource], expand: ImageExpander
) -> tuple[AnnotatedText, PlacedImages]:
    """Replace each placeholder that the template wrote."""
    text = annotated.text
    spelled = [edge for span in annotated.spelled for edge in span]
    found = re.finditer(re.escape(expand.placeholder), text) if expand.placeholder else ()
    written = [each.span() for each in found if not bisect_right(spelled, each.start()) % 2]
    if len(written) != len(sources):
        raise PlaceholderError(
            f"it has {count(len(sources), 'image')}, and the chat template writes a placeholder for {len(written)}. "
            "Use a template that writes one for each, or move the images into a user's message"
        )
    if any(first[1] == second[0] for first, second in pairwise(written)) and expand.joins_images:
        edges = [edge for span in written for edge in span]
        edges = [edge for edge in edges if edges.count(edge) == 1]
        written = list(zip(edges[::2], edges[1::2], strict=True))
    sites = [
        Site((end - start) // len(expand.placeholder or ""), _kind(text[start - 1 : start]), _kind(text[end : end + 1]))
        for start, end in written
    ]
    expansion = expand(sources, sites)
    head, *texts, tail = expansion.texts
    shifts = list(accumulate((len(x) - (b - a) for x, (a, b) in zip(texts, written, strict=True)), initial=len(head)))
    ends = [end for _, end in written]

    def moved(span: Span) -> Span:
        return span[0] + shifts[bisect_right(ends, span[0])], span[1] + shifts[bisect_right(ends, span[1])]

    between = [
        annotated.text[start:end] for start, end in zip([0, *ends], [*(a for a, _ in written), None], strict=True)
    ]
    expanded = annotated._replace(
        text=head + "".join(kept + added for kept, added in zip(between, [*texts, tail], strict=True)),
        spelled=tuple(map(moved, annotated.spelled)),
        trained=annotated.trained and tuple(map(moved, annotated.trained)),
        parts=tuple((moved(span), name) for span, name in annotated.parts),
    )
    starts = (start + shift for (start, _), shift in zip(written, shifts, strict=False))
    spans = [(start + first, start + last) for start, (first, last) in zip(starts, expansion.cores, strict=True)]
    return expanded, PlacedImages(sources, sites, expansion, spans)


def _kind(character: str) -> str:
    """Return a character that stands for this one. A processor may add a space before a word, and none before a tag."""
    return character if character in ("", "<") or character.isspace() else "x"


def cut_before_image(places: Sequence[range], limit: int) -> int:
    """Move a cut that would go through an image to just before it."""
    return next((place.start for place in places if limit in place), limit)


def with_types(example: Example, expansion: Expansion, places: Sequence[range] = ()) -> Example:
    """Add the token types. `places` are those of the expansion's first images."""
    extras: dict[str, Any] = {}
    for name, (plain, of_images) in expansion.token_types.items():
        types = np.full(len(example.input_ids), plain)
        for place, values in zip(places, of_images, strict=False):
            types[place.start : place.stop] = values
        if expansion.types_the_answer and example.labels:
            types[np.logical_or.accumulate(np.array(example.labels) != IGNORE_INDEX)] = plain + 1
        extras[name] = types.tolist()
    return replace(example, token_type_ids=extras.pop("token_type_ids", None), extras=extras)


def with_arrays(example: Example, images: PlacedImages, places: Sequence[range], expand: ImageExpander) -> Example:
    """Add the token types, and the arrays of those images that a cut has left in the example."""
    kept, expansion = [place for place in places if place.stop <= len(example.input_ids)], images.expansion
    example = with_types(example, expansion, kept)
    if kept and len(kept) < len(places):
        sites = images.sites[: len(kept)]
        expansion = expand(images.sources[: sum(site.images for site in sites)], sites)
        if expansion.texts[1:-1] != images.expansion.texts[1 : len(kept) + 1]:
            raise ImageError("a cut takes some of its images, and the others would then get other tokens. Remove it")
    return replace(example, extras={**example.extras, **(expansion.arrays if kept else {})})
