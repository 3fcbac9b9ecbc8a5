"""Which of a model's files are broken, and which of those matter."""

from padwise.checkpoint.checkpoint import Checkpoint
from padwise.checkpoint.files import ADAPTER_WEIGHTS, TOKENIZER_JSON, ModelFiles, is_lfs_pointer
from padwise.checkpoint.vocabulary import damaged_vocabularies
from padwise.checkpoint.weights.shards import damaged_weights


def damaged_files(checkpoint: Checkpoint, *, is_json_whole: bool = False) -> dict[str, str]:
    """Return the reason for each damaged file but the spare pointers. `is_json_whole` skips tokenizer.json."""
    # transformers reads only one copy of the vocabulary, and other tools read the others.
    damaged = damaged_vocabularies(checkpoint.tokenizer_files, skip=[TOKENIZER_JSON] if is_json_whole else [])
    spare = spare_pointers(checkpoint)
    damaged = {file: reason for file, reason in damaged.items() if file not in spare}
    return damaged | dict(checkpoint.unreadable) | damaged_model_weights(checkpoint)


def damaged_model_weights(checkpoint: Checkpoint) -> dict[str, str]:
    """Return the damaged files that hold the model's weights or its adapter's, each with the reason."""
    damaged = damaged_weights(checkpoint.adapter.files) if checkpoint.adapter else {}
    damaged |= damaged_weights(checkpoint.files)
    spare = spare_pointers(checkpoint)
    return {file: reason for file, reason in damaged.items() if file not in spare}


def spare_pointers(checkpoint: Checkpoint) -> list[str]:
    """List the Git LFS pointers to a second copy of the vocabulary or the weights, which loaders pass over."""
    files = checkpoint.tokenizer_files
    has_whole_json = checkpoint.tokenizer is not None and TOKENIZER_JSON in files.paths.keys() - checkpoint.unreadable
    copies = [name for name in (*files.vocabularies, "merges.txt") if name in files.paths and has_whole_json]
    spare = [name for name in copies if name not in checkpoint.unreadable and is_lfs_pointer(files.paths[name])]
    spare += _spare_weights(checkpoint.files, [*checkpoint.files.weights_entries, *checkpoint.files.shard_names])
    spare += _spare_weights(checkpoint.adapter.files, [ADAPTER_WEIGHTS]) if checkpoint.adapter else []
    return list(dict.fromkeys(spare))


def _spare_weights(files: ModelFiles, loaded: list[str]) -> list[str]:
    if files.paths.keys().isdisjoint(loaded):
        return []
    others = damaged_weights(files).keys() - {*loaded, ADAPTER_WEIGHTS, *files.shard_names}
    return sorted(name for name in others if is_lfs_pointer(files.paths[name]))
