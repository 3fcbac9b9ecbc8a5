"""Where the files are that findings name: an adapter's base and a given tokenizer have folders of their own."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from padwise.checkpoint.checkpoint import Checkpoint
from padwise.checkpoint.files import ADAPTER_CONFIG, CONFIG, TOKENIZER_CONFIG, ModelFiles

_STANDING_FOR_THE_MODEL = (ADAPTER_CONFIG, CONFIG, TOKENIZER_CONFIG)


@dataclass(frozen=True)
class ModelPaths:
    """The path of each of a model's files. A hub model's file has the path `owner/name/file`."""

    by_name: Mapping[str, str]
    main: str  # takes the findings that name no file, or one that the model lacks

    def __getitem__(self, name: str | None) -> str:
        return self.by_name.get(name or "", self.main)

    @staticmethod
    def of(checkpoint: Checkpoint) -> "ModelPaths":
        own, tokenizer = checkpoint.named_files, checkpoint.tokenizer_files
        by_name = _paths(checkpoint.files) | _paths(own)
        by_name |= {name: path for name, path in _paths(tokenizer).items() if name in tokenizer.tokenizer_names}
        return ModelPaths(by_name, _main(_paths(own), own.name))

    @staticmethod
    def in_folder(model: str) -> "ModelPaths":
        """List the paths of a model that was not read from its files, and is known only by its name."""
        folder = Path(model).expanduser()
        by_name = {path.name: str(path) for path in sorted(folder.glob("*"))} if model else {}
        return ModelPaths(by_name, _main(by_name, model))


def _paths(files: ModelFiles) -> dict[str, str]:
    return {name: str(path) if files.is_local else f"{files.name}/{name}" for name, path in files.paths.items()}


def _main(by_name: Mapping[str, str], model: str) -> str:
    return next((by_name[name] for name in _STANDING_FOR_THE_MODEL if name in by_name), model)
