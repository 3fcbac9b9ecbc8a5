"""What llama.cpp makes of a GGUF file's vocabulary, with its defaults and its overrides."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from gguf import Keys, TokenType

from padwise.checkpoint.chat.matching import MARKER_SHAPE, any_of
from padwise.checkpoint.gguf.file import MERGES, PRE, ROLE_KEYS, TEMPLATE, Gguf
from padwise.checkpoint.gguf.spellings import FIM_ROLES, llama_cpp_stop_ids, overridden_types
from padwise.checkpoint.gguf.word_splitting import PRE_TOKENIZERS, PreTokenizer

ID_KEYS = ROLE_KEYS | {role: f"tokenizer.ggml.{role}_token_id" for role in ("eot", "eom", *FIM_ROLES)}
_OLD_ID_KEYS = {f"fim_{name[:3]}": f"tokenizer.ggml.{name}_token_id" for name in ("prefix", "suffix", "middle")}
BPE_KINDS = ("gpt2", "gemma4", "whitespace", "hybriddna")
SPECIAL_TYPES = (TokenType.UNKNOWN, TokenType.CONTROL, TokenType.USER_DEFINED)
_DEFAULT_IDS = {
    "llama": {"bos": 1, "eos": 2, "unk": 0},
    "bert": {"bos": 101, "unk": 100, "sep": 102, "pad": 0, "mask": 103},
    "t5": {"eos": 1, "unk": 2, "pad": 0},
    **{kind: {"bos": 11, "eos": 11} for kind in ("gpt2", "whitespace", "hybriddna")},
    **{kind: {"bos": 1, "eos": 2, "unk": 0, "pad": 3} for kind in ("plamo2", "plamo3")},
}


@dataclass(frozen=True)
class Vocabulary:
    gguf: Gguf

    @property
    def kind(self) -> str:
        return self.gguf.vocabulary_kind

    def option(self, name: str, default: Any) -> Any:
        return self.gguf.metadata.get(f"tokenizer.ggml.{name}", default)

    @property
    def pre_name(self) -> str:
        """The pre-tokenizer's name. It is empty for a kind of vocabulary that has none."""
        if self.kind not in BPE_KINDS:
            return ""
        return "gemma4" if self.kind == "gemma4" else str(self.gguf.metadata.get(PRE) or "default")

    @property
    def pre(self) -> PreTokenizer | None:
        return PRE_TOKENIZERS.get(self.pre_name)

    @cached_property
    def role_ids(self) -> dict[str, int]:
        """Each role's id. Where a key is missing or out of range, llama.cpp has a default for the vocabulary's kind."""
        defaults = dict(_DEFAULT_IDS.get(self.kind, {}))
        if self.pre and not self.pre.has_default_bos:
            defaults.pop("bos", None)
        stored = [(role, self.gguf.metadata.get(key)) for role, key in (*ID_KEYS.items(), *_OLD_ID_KEYS.items())]
        return {r: i for r, i in (*defaults.items(), *stored) if type(i) is int and 0 <= i < len(self.gguf.tokens)}

    @cached_property
    def role_texts(self) -> dict[str, str]:
        """The text of each role's token. A key that points at an ordinary word gives it no role."""
        ids = {role: i for role, i in self.role_ids.items() if role in ROLE_KEYS and not self.is_ordinary(i)}
        if self.is_encoder and "bos" in ids:  # llama.cpp keeps [CLS] there, and ignores the key for it
            ids["cls"] = ids.pop("bos") if self.kind == "bert" else ids["bos"]
        return {role: self.gguf.tokens[token_id] for role, token_id in ids.items()}

    @property
    def is_encoder(self) -> bool:
        return self.kind == "bert" or self.gguf.setting("attention.causal")[0] is False

    @property
    def stop_ids(self) -> tuple[int, ...]:
        if self.is_encoder:  # which generates nothing, though llama.cpp would stop on its [PAD]
            return (self.role_ids["eos"],) if "eos" in self.role_ids else ()
        return llama_cpp_stop_ids(self.gguf.ids, self.role_ids, self.pre_name)

    @cached_property
    def overridden_types(self) -> dict[int, int]:
        return overridden_types(self.gguf.ids, self.role_ids, self.pre_name)

    @property
    def template(self) -> str | dict[str, str] | None:
        """Return the template as transformers keeps it: by name, where there is one for chats with tools."""
        default, tool_use = (self.gguf.metadata.get(key) for key in (TEMPLATE, f"{TEMPLATE}.tool_use"))
        return {"default": default or tool_use, "tool_use": tool_use} if tool_use else default

    def type_of(self, token_id: int) -> int:
        return self.overridden_types.get(token_id, self.gguf.types[token_id])

    def is_ordinary(self, token_id: int) -> bool:
        """Tell whether a token is neither typed nor spelled as a special one."""
        return self.type_of(token_id) not in SPECIAL_TYPES and not MARKER_SHAPE.fullmatch(self.gguf.tokens[token_id])

    def is_printed(self, token_id: int) -> bool:
        """Tell whether llama.cpp writes anything for this token in a reply."""
        return self.type_of(token_id) in (TokenType.NORMAL, TokenType.USER_DEFINED, TokenType.BYTE)

    @cached_property
    def added_tokens(self) -> dict[int, str]:
        """The tokens that llama.cpp finds whole in a text, before it tokenizes the rest."""
        return {i: text for i, text in enumerate(self.gguf.tokens) if self.type_of(i) in SPECIAL_TYPES}

    @cached_property
    def merges(self) -> list[tuple[str, str]]:
        """List the merges that text can reach. Of a merge that is listed twice, the first counts."""
        ids, added = self.gguf.ids, any_of(self.added_tokens.values())
        listed = dict.fromkeys(self.gguf.metadata.get(MERGES, ()))
        pairs = ((merge[:cut], merge[cut + 1 :]) for merge in listed if (cut := merge.find(" ", 1)) > 0)
        # The converter writes an added token's ▁ as a space, and leaves the merges that made it.
        return [
            (left, right)
            for left, right in pairs
            if (left in ids or len(left) == 1) and (right in ids or len(right) == 1)
            if left + right in ids or not added.search((left + right).replace("▁", " "))
        ]

    def adds(self, role: str) -> bool:
        """Tell whether "bos" goes before each text, "eos" after it, or "sep" between two."""
        if self.kind == "bert":
            return role != "eos"
        if role == "bos" and self.pre and self.pre.forces_bos:
            return True
        defaults = {
            "bos": self.pre.adds_bos if self.pre else self.kind == "llama",
            "eos": self.kind == "t5",
            "sep": bool(self.pre and self.pre.adds_sep),
        }
        return bool(self.option(f"add_{role}_token", defaults[role]))

    def strips(self, text: str) -> tuple[bool, bool]:
        """Tell whether an added token takes the whitespace before it, and after it.

        No key says so. llama.cpp goes by the names of the pre-tokenizer, the architecture and the model.
        """
        pre, family, name = (
            str(self.gguf.metadata.get(k)) for k in (PRE, Keys.General.ARCHITECTURE, Keys.General.NAME)
        )
        by_pre = any(each in pre for each in ("jina-v2-de", "jina-v2-es", "jina-v2-code", "mmbert"))
        if by_pre or any(each in family for each in ("nomic-bert-moe", "jina-bert-v3")):
            return text == "<mask>", False
        if "phi-3" in name.lower() or "phi3" in name.lower():
            return False, text not in ("<unk>", "<s>", "<|endoftext|>")
        return "modern-bert" in name.lower() and text == "[MASK]", False
