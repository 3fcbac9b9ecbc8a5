"""The bytes that one token stands for. Decoding it alone would lose its leading space, or half of a character."""

import re

from tokenizers import Tokenizer

from padwise.checkpoint.tiktoken import CHARACTER_OF_BYTE

_BYTE = re.compile(r"<0x([0-9A-F]{2})>")
_BYTE_OF = {character: byte for byte, character in CHARACTER_OF_BYTE.items()}


def token_bytes(backend: Tokenizer, token_id: int) -> bytes:
    piece: str = backend.id_to_token(token_id) or ""
    if byte := _BYTE.fullmatch(piece):
        return bytes.fromhex(byte[1])
    text: str = backend.decode([token_id], skip_special_tokens=False)
    if "\ufffd" in text and "\ufffd" not in piece:
        return piece.translate(_BYTE_OF).encode("latin-1", "replace")
    return (piece.replace("▁", " ") if piece.startswith("▁") else text).encode()
