"""Rules on the images of the data's rows."""

from collections.abc import Iterator

from padwise.audit.rules.rule import Problem, Stage, rule
from padwise.audit.rules.subject import Needs, Subject
from padwise.checkpoint.settings import image_id
from padwise.wording import count, share


@rule("bad-image", Stage.DATA, "error", needs=Needs.DATA_AT_REST)
def bad_image(subject: Subject) -> Iterator[Problem]:
    """A row's image is missing or cannot be read, or the model takes no images.

    A training run would crash on the row, or skip it. A relative path starts in the data file's folder, or else in the
    working folder. An image that is given by its address is fetched only with `--fetch-images`, and is an error without
    that, since the row's length is then unknown.
    """
    if bad := subject.scan.bad_images:
        yield Problem(
            f"{count(bad.rows, 'row')} of {subject.scan.rows:,} cannot be encoded with their images. "
            f"Row {bad.locations[0].row}: {bad.locations[0].excerpt}.",
            "Mend or remove these rows: a training run would crash on them, or skip them.",
            bad,
        )


@rule("placeholder-mismatch", Stage.DATA, "error", "warning", needs=Needs.DATA_AT_REST)
def placeholders_in_data(subject: Subject) -> Iterator[Problem]:
    """A row has more placeholders than images, or fewer.

    A placeholder is an image part, an `<image>` tag, or what the chat template writes for either. Some trainers crash
    on such a row, and others put an image in the wrong place. It is a warning if the model takes images, and a
    row has a tag and no image.
    """
    scan = subject.scan
    if found := scan.unmatched_images:
        yield Problem(
            f"The images of {count(found.rows, 'row')} do not match their placeholders. "
            f"Row {found.locations[0].row}: {found.locations[0].excerpt}.",
            "Mend or remove these rows.",
            found,
        )
    if image_id(subject.checkpoint) is not None and (found := scan.bare_tags):
        yield Problem(
            f"There is an image's tag and no image in {count(found.rows, 'row')}, so the tag is trained as text.",
            "Give these rows their images in a column `images`, or remove the tags.",
            found,
            "warning",
        )


@rule("image-cut", Stage.DATA, "error", needs=Needs.DATA_AT_REST)
def image_cut(subject: Subject) -> Iterator[Problem]:
    """A cut to `--max-length` takes some of an image's placeholders.

    A trainer that truncates the ids keeps the pixels, so the model finds more features than placeholders and crashes.
    `SafeTokenizer` cuts before such an image, and leaves its pixels out.
    """
    scan = subject.scan
    if found := scan.cut_images:
        yield Problem(
            f"A cut to {scan.limit:,} tokens goes through or before an image in {count(found.rows, 'row')} "
            f"({share(found.rows, scan.rows)}).",
            "Raise the length, have the processor make fewer tokens of an image, or drop these rows.",
            found,
        )
