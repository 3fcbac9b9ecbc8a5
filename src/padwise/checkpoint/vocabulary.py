"""Read vocabulary files with their own libraries, with nothing of transformers in between."""

import json
from collections.abc import Collection
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from padwise.checkpoint.files import TOKENIZER_JSON, ModelFiles, describe_damage, is_lfs_pointer, read_json

# A tokenizer.json on its own names no roles, but these spellings leave no doubt.
_USUAL_SPELLINGS = {
    "pad_token": ("[PAD]", "<pad>", "<|pad|>"),
    "bos_token": ("<s>", "<bos>", "<|begin_of_text|>", "<|startoftext|>"),
    "eos_token": ("</s>", "<eos>", "<|end_of_text|>", "<|endoftext|>"),
    "unk_token": ("[UNK]", "<unk>"),
    "cls_token": ("[CLS]", "<cls>"),
    "sep_token": ("[SEP]", "<sep>"),
    "mask_token": ("[MASK]", "<mask>"),
}


def read_sentencepiece(path: Path) -> Any:
    from sentencepiece import SentencePieceProcessor

    processor = SentencePieceProcessor()
    processor.LoadFromSerializedProto(path.read_bytes())
    return processor


def roles_in_file(name: str, path: Path) -> dict[str, str]:
    """Return the roles that a lone tokenizer.json or SentencePiece file implies, as transformers' arguments."""
    if name == TOKENIZER_JSON:
        added = Tokenizer.from_file(str(path)).get_added_tokens_decoder().values()
        special = {token.content for token in added if token.special}
        return {
            role: spelling
            for role, spellings in _USUAL_SPELLINGS.items()
            for spelling in reversed(spellings)
            if spelling in special
        }
    pieces = read_sentencepiece(path)
    ids = {"pad": pieces.pad_id(), "bos": pieces.bos_id(), "eos": pieces.eos_id(), "unk": pieces.unk_id()}
    return {f"{role}_token": pieces.id_to_piece(index) for role, index in ids.items() if index >= 0}


def damaged_vocabularies(files: ModelFiles, skip: Collection[str] = ()) -> dict[str, str]:
    """Return the vocabulary files that their own library cannot parse, each with the reason."""
    damaged = {}
    for name, path in files.paths.items():
        if name in (*files.vocabularies, "merges.txt") and name not in skip:
            try:
                _parse(name, path)
            except Exception as error:  # tokenizers raises plain Exception
                damaged[name] = describe_damage(path, error)
    return damaged


def _parse(name: str, path: Path) -> None:
    if name.endswith(".json"):
        read_json(path)
    if name == TOKENIZER_JSON:
        Tokenizer.from_file(str(path))
    elif name.endswith((".model", ".spm")) and not _is_tiktoken(path):
        try:
            read_sentencepiece(path)
        except RuntimeError as error:
            raise ValueError("it is not a SentencePiece model") from error
    elif name.endswith(".txt") and (not path.read_text(encoding="utf-8") or is_lfs_pointer(path)):
        raise ValueError("it holds no tokens")


def _is_tiktoken(path: Path) -> bool:
    """Tell a tiktoken file from SentencePiece's of the same name. Its lines are a base64 token and its rank."""
    with path.open("rb") as file:
        return file.readline(64).split()[1:] == [b"0"]


def steps_of(component: Any) -> list[dict[str, Any]]:
    """Return a normaliser's, pre-tokenizer's or post-processor's steps, as tokenizer.json describes them."""
    described = json.loads(component.__getstate__()) if component is not None else {"processors": []}
    lists = [described[key] for key in ("normalizers", "pretokenizers", "processors") if key in described]
    steps: list[dict[str, Any]] = lists[0] if lists else [described]
    return steps


def saved_pipeline(files: ModelFiles) -> Tokenizer | None:
    """Read tokenizer.json with the `tokenizers` library. Return None if it is missing or broken."""
    path = files.paths.get(TOKENIZER_JSON)
    try:
        return path and Tokenizer.from_file(str(path))
    except Exception:  # tokenizers raises plain Exception
        return None
