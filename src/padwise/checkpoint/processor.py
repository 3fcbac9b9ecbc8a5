"""Find and load a model's processor, which makes its arrays of images or sound."""

import copy
from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any

from padwise.checkpoint.checkpoint import Checkpoint
from padwise.checkpoint.files import PROCESSOR_CONFIGS, ModelFiles
from padwise.checkpoint.loading import quiet_transformers
from padwise.errors import ModelError, first_line, missing_extra


def processor_files(checkpoint: Checkpoint) -> ModelFiles | None:
    """Return the folder that has a processor's config: the tokenizer's, an adapter's or the model's."""
    folders = (checkpoint.tokenizer_files, checkpoint.named_files, checkpoint.own_files)
    return next((each for each in folders if each.folder and each.paths.keys() & PROCESSOR_CONFIGS), None)


def image_processor_loader(checkpoint: Checkpoint) -> Callable[[], Any] | None:
    """Return a function that gives a new processor, in any process. None if the model has no processor's files."""
    if hasattr(checkpoint.processor, "image_processor"):
        return partial(copy.copy, checkpoint.processor)
    files = processor_files(checkpoint)
    return None if files is None else partial(_load, files, checkpoint.trust_remote_code)


def _load(files: ModelFiles, trust_remote_code: bool) -> Any:
    try:
        import_module("PIL")
    except ImportError as error:
        raise missing_extra("images", "An image") from error
    from transformers import AutoProcessor

    is_here = files.folder is not None and files.folder.exists()  # A cluster's worker has a hub cache of its own.
    source = {} if is_here else {"revision": files.commit, "subfolder": files.subfolder}
    try:
        with quiet_transformers():
            name = files.folder if is_here else files.name
            processor = AutoProcessor.from_pretrained(name, trust_remote_code=trust_remote_code, **source)
    except Exception as error:  # processor classes raise anything on files or libraries that they lack
        is_library = isinstance(error, ImportError) or "torchvision" in str(error).lower()
        remedy = "Install the library that it names, such as torchvision" if is_library else "Repair its files"
        cause = first_line(error).partition(". ")[0]
        raise ModelError(f"{files.name}: its processor cannot be loaded ({cause}). {remedy}.") from error
    if not hasattr(processor, "image_processor"):
        raise ModelError(f"{files.name}: its processor, {type(processor).__name__}, takes no images. Remove them.")
    return processor
