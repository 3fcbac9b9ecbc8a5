"""Open an image from where a row says it is, or raise `ImageError`. A size is read without decoding the pixels."""

import base64
import io
import re
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any
from urllib.parse import urlsplit
from urllib.request import url2pathname

import numpy as np

from padwise.errors import DataError, ImageError, first_line
from padwise.locations.remote import is_uri
from padwise.messages.images import ImageSource

if TYPE_CHECKING:
    from PIL.Image import Image

MAX_PIXELS = 80_000_000
MAX_FETCHED_BYTES = 64 * 2**20
_FETCH_SECONDS = 30
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM", "JPEG2000")  # Pillow gives EPS to Ghostscript.
_BASE64 = re.compile(r"[A-Za-z0-9+/\s]{32,}=*\s*")
_JPEG_END = b"\xff\xd9"
_ORIENTATION, _TURNED = 0x0112, (5, 6, 7, 8)  # EXIF's tag, and its values for a quarter turn


@dataclass(frozen=True)
class ImageOpener:
    folder: Path | None = None  # where relative paths start, in place of the data file's folder
    fetches: bool = False

    @staticmethod
    def of(options: Mapping[str, Any]) -> "ImageOpener":
        """Take the settings from a caller's keywords."""
        folder = None if (named := options.get("image_folder")) is None else Path(named).expanduser().absolute()
        if folder and not folder.is_dir():
            raise DataError(f"{named}: is no folder. Name the one in which the images' paths start.")
        return ImageOpener(folder, options.get("fetch_images", False))

    def decode(self, source: ImageSource, number: int) -> "Image":
        """Return the image. That of a file is turned as its EXIF says, as transformers and `datasets` turn it."""
        from PIL import ImageOps

        with self._opened(source, number) as (image, file):
            image.load()
            return ImageOps.exif_transpose(image) if file else image

    def measure(self, source: ImageSource, number: int) -> tuple[int, int]:
        """Return the width and height that `decode` would give. It decodes only a file that may be cut short."""
        with self._opened(source, number) as (image, file):
            if file and image.format == "PNG":
                # Pillow would decode a PNG in search of EXIF after its pixels.
                turned = "exif" in image.info and image.getexif().get(_ORIENTATION) in _TURNED
                image.verify()
                return image.size[::-1] if turned else image.size
            if file and image.format in ("JPEG", "MPO") and _ends_as_jpeg(file):
                _require_sound_tables(file)
            else:
                image.load()
            return image.size[::-1] if file and image.getexif().get(_ORIENTATION) in _TURNED else image.size

    @contextmanager
    def _opened(self, source: ImageSource, number: int) -> Iterator[tuple["Image", IO[bytes] | None]]:
        import PIL.Image

        try:
            with warnings.catch_warnings(), self._file(source) as file:
                warnings.simplefilter("ignore")  # The limit here is lower than the one that Pillow warns of.
                PIL.Image.init()
                formats = [each for each in _FORMATS if each in PIL.Image.OPEN]
                image = PIL.Image.open(file, formats=formats) if file else _in_memory(source.value)
                if image.width * image.height > MAX_PIXELS:
                    raise PIL.Image.DecompressionBombError
                yield image, file
        except PIL.Image.DecompressionBombError as error:
            raise ImageError(f"image {number}{source} has over {MAX_PIXELS:,} pixels. Scale it down") from error
        except PIL.UnidentifiedImageError as error:
            raise ImageError(f"image {number}{source} is not an image in a format such as JPEG or PNG") from error
        except ImageError as error:
            raise ImageError(f"image {number}{source} {error}") from None
        except Exception as error:  # Pillow's decoders raise anything on a damaged file.
            raise ImageError(f"image {number}{source} cannot be read ({first_line(error)}). Replace it") from error

    @contextmanager
    def _file(self, source: ImageSource) -> Iterator[IO[bytes] | None]:
        value = source.value
        if not isinstance(value, str):
            yield io.BytesIO(value) if isinstance(value, bytes | bytearray) else None
        elif value.startswith("data:"):
            yield io.BytesIO(base64.b64decode(value.partition(",")[2]))
        elif is_uri(value) and not value.startswith("file:"):
            yield io.BytesIO(self._fetched(value))
        elif path := self._path(url2pathname(urlsplit(value).path) if is_uri(value) else value, source.folder):
            with path.open("rb") as file:
                yield file
        elif _BASE64.fullmatch(value):
            yield io.BytesIO(base64.b64decode(value))
        else:
            start = f"It was looked for in {self.folder or source.folder or Path.cwd()}"
            hint = f"{start}: name another folder with --image-folder (image_folder= in Python)"
            raise ImageError("is missing" + ("" if Path(value).is_absolute() else f". {hint}"))

    def _path(self, name: str, of_data: str | None) -> Path | None:
        """Find a file. Some trainers start a relative path at the data file, and others at the working folder."""
        folders = [self.folder] if self.folder else [Path(of_data or ""), Path()]
        if len(name) > 4096 or any(len(part) > 255 for part in name.split("/")):
            return None
        paths = (folder / Path(each).expanduser() for each in (name, name.replace("\\", "/")) for folder in folders)
        return next(filter(Path.is_file, paths), None)

    def _fetched(self, address: str) -> bytes:
        import httpx

        if not address.lower().startswith(("http:", "https:")):
            raise ImageError("is in a store that padwise fetches no images from. Download it, and give its path")
        if not self.fetches:
            raise ImageError("is an address, which is fetched only with --fetch-images (fetch_images=True in Python)")
        body = bytearray()
        with httpx.stream("GET", address, follow_redirects=True, timeout=_FETCH_SECONDS) as response:
            for chunk in response.raise_for_status().iter_bytes():
                body += chunk
                if len(body) > MAX_FETCHED_BYTES:
                    raise ImageError(f"is larger than {MAX_FETCHED_BYTES >> 20} MiB. Download it, and scale it down")
        return bytes(body)


def _in_memory(value: Any) -> "Image":
    import PIL.Image
    from transformers.image_transforms import to_pil_image

    if isinstance(value, PIL.Image.Image):
        return value
    if not hasattr(value, "shape"):
        raise ImageError(f"is of the type {type(value).__name__}. Give a path, a file's bytes or a PIL image")
    pixels = np.asarray(value)
    image: Image = PIL.Image.fromarray(pixels) if pixels.ndim == 2 else to_pil_image(pixels)
    return image


def _ends_as_jpeg(file: IO[bytes]) -> bool:
    """Tell whether a JPEG has its last marker. Its decoder passes over most other damage to the pixels."""
    place = file.tell()
    file.seek(-2, io.SEEK_END)
    ending = file.read()
    file.seek(place)
    return ending == _JPEG_END


def _require_sound_tables(file: IO[bytes]) -> None:
    """Give the decoder an opened JPEG's header without its pixels, since only the decoder reads the tables there."""
    import PIL.Image

    size = file.tell()
    file.seek(0)
    with PIL.Image.open(io.BytesIO(file.read(size) + _JPEG_END), formats=["JPEG"]) as header:
        header.draft(None, (1, 1))
        header.load()
