"""`TokenSpec`: a model's special tokens, each with where it came from."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal

from typing_extensions import Unpack

from padwise.checkpoint.architecture import Architecture, read_architecture
from padwise.checkpoint.checkpoint import ROLES, Checkpoint, token_text
from padwise.checkpoint.conventions import Conventions
from padwise.checkpoint.files import TOKEN_MAP, TOKENIZER_CONFIG, TOKENIZER_JSON
from padwise.checkpoint.reading import ModelSource, read_checkpoint
from padwise.checkpoint.settings import LOADED_MODEL, Setting, class_default, config_setting, generation_setting, ids_in
from padwise.checkpoint.stops import effective_stop_ids, stop_setting
from padwise.options import ModelOptions, with_options

_UNSET_LENGTH = 10**9  # transformers writes about 1e30 for "no limit"


@dataclass(frozen=True)
class Token:
    """The token that plays a role."""

    token: str
    id: int
    sources: tuple[str, ...]


@dataclass(frozen=True)
class Marker:
    """Text with which a chat template gives a chat its structure. Its id is None where it is several tokens."""

    token: str
    id: int | None
    special: bool
    sources: tuple[str, ...]


@dataclass(frozen=True)
class TokenSpec:
    """A model's special tokens and padding facts, as transformers will see them.

    >>> spec = TokenSpec.load("FacebookAI/roberta-base")
    >>> spec.pad.token, spec.pad.id, spec.position_offset
    ('<pad>', 1, 2)

    Each role is a `token` with its `id` and the `sources` that name it, or None if no token has the role.

    Attributes:
        pad: Fills a batch's short rows.
        bos: Starts a text.
        eos: Ends a text.
        unk: Stands for text that the vocabulary lacks.
        cls: Starts an encoder's input.
        sep: Ends each text of an encoder's input.
        mask: Hides a token from a masked language model.
        decoder_start: The first token of an encoder-decoder's answer.
        markers: What the chat template writes around turns, such as <|im_start|>.
        stop_ids: The configured stop ids, on which transformers' `generate` stops.
        padding_side: The tokenizer's own setting.
        position_offset: A first token's position: 0, or the pad id + 1 in RoBERTa's family. 0 if unknown.
        embedding_rows: How many ids the model has rows for. None if unknown.
        context_length: The most tokens in a sequence. None if unknown.
        architecture: What kind of model it is, and how it takes positions.
        sources: Where each field from `stop_ids` to `context_length` came from. Empty if unknown.
        effective_stop_ids: The ids that end an answer in padwise: the configured ones and the chat template's turn
            end, with EOS if the model has no template or no configured ones.
        stop_tokens: The text of each of `stop_ids`. Empty where the vocabulary lacks it.
    """

    pad: Token | None
    bos: Token | None
    eos: Token | None
    unk: Token | None
    cls: Token | None
    sep: Token | None
    mask: Token | None
    decoder_start: Token | None
    markers: tuple[Marker, ...]
    stop_ids: tuple[int, ...]
    padding_side: Literal["left", "right"]
    position_offset: int
    embedding_rows: int | None
    context_length: int | None
    architecture: Architecture
    sources: Mapping[str, tuple[str, ...]]
    effective_stop_ids: tuple[int, ...] = ()
    stop_tokens: tuple[str, ...] = ()

    @staticmethod
    @with_options
    def load(
        model: ModelSource,
        *,
        conventions: Conventions | None = None,
        **options: Unpack[ModelOptions],
    ) -> "TokenSpec":
        """Read a model's files. No weights are downloaded.

        Args:
            model: A hub id, a folder, a GGUF or tokenizer file, or a loaded transformers model or tokenizer.
            conventions: How the model takes positions and labels, for one that is not a transformers class.
        """
        return build_spec(read_checkpoint(model, conventions=conventions, **options))

    @property
    def roles(self) -> dict[str, Token | None]:
        return {role: getattr(self, role) for role in (*ROLES, "decoder_start")}

    @property
    def stop_ids_known(self) -> bool:
        """Whether a config says where generation stops. None does for a tokenizer without a model."""
        return bool(self.sources["stop_ids"])


def build_spec(checkpoint: Checkpoint) -> TokenSpec:
    architecture = read_architecture(checkpoint)
    offset = architecture.position_offset.value if architecture.position_offset else 0
    settings = {
        "stop_ids": stop_setting(checkpoint),
        "padding_side": _padding_side(checkpoint),
        "position_offset": architecture.position_offset,
        "embedding_rows": _embedding_rows(checkpoint),
        "context_length": _context_length(checkpoint, offset if architecture.positions_follow_pad else 0),
    }
    values: dict[str, Any] = {name: setting and setting.value for name, setting in settings.items()}
    values |= {"stop_ids": ids_in(settings["stop_ids"]), "position_offset": offset}
    values |= {role: _role(checkpoint, role) for role in ROLES}
    return TokenSpec(
        **values,
        decoder_start=_decoder_start(checkpoint) if architecture.kind == "encoder-decoder" else None,
        markers=_markers(checkpoint),
        architecture=architecture,
        sources={name: (setting.source,) if setting else () for name, setting in settings.items()},
        effective_stop_ids=effective_stop_ids(checkpoint),
        stop_tokens=tuple(checkpoint.text_of(each) or "" for each in values["stop_ids"]),
    )


def _role(checkpoint: Checkpoint, role: str) -> Token | None:
    text = checkpoint.role_texts.get(role)
    if text is None or (token_id := checkpoint.id_of(text)) is None:
        return None
    files, key = checkpoint.tokenizer_files, f"{role}_token"
    naming = tuple(file for file in (TOKENIZER_CONFIG, TOKEN_MAP) if token_text(files.document(file).get(key)) == text)
    return Token(text, token_id, naming or (_unnamed_source(checkpoint),))


def _unnamed_source(checkpoint: Checkpoint) -> str:
    """Find where a tokenizer's value came from when no config names it."""
    files = checkpoint.tokenizer_files
    if not files.paths:
        return "the loaded tokenizer"
    if files.gguf:
        return files.gguf.name
    if files.is_single_file or type(checkpoint.tokenizer).__name__ == "TokenizersBackend":  # which has no defaults
        return files.paths[TOKENIZER_JSON if TOKENIZER_JSON in files.paths else files.vocabularies[0]].name
    return class_default(checkpoint.tokenizer)


def _decoder_start(checkpoint: Checkpoint) -> Token | None:
    for lookup in (generation_setting, config_setting):
        setting = lookup(checkpoint, "decoder_start_token_id")
        if setting and (ids := ids_in(setting)):
            return Token(checkpoint.text_of(ids[0]) or "", ids[0], (setting.source,))
    return None


def _markers(checkpoint: Checkpoint) -> tuple[Marker, ...]:
    if checkpoint.template is None or checkpoint.chat_format is None:
        return ()
    added, sources = checkpoint.added_tokens, (checkpoint.template.source,)
    return tuple(
        Marker(text, checkpoint.id_of(text), text in added and added[text].special, sources)
        for text in checkpoint.chat_format.markers
    )


def _padding_side(checkpoint: Checkpoint) -> Setting:
    files, tokenizer = checkpoint.tokenizer_files, checkpoint.tokenizer
    saved = files.document(TOKENIZER_CONFIG).get("padding_side")
    if saved in ("left", "right"):
        return Setting(saved, TOKENIZER_CONFIG)
    if tokenizer is None:
        return Setting("right", "class default (PreTrainedTokenizerBase)")
    if not files.paths:
        return Setting(tokenizer.padding_side, "the loaded tokenizer")
    is_default = tokenizer.padding_side == type(tokenizer).padding_side
    return Setting(tokenizer.padding_side, class_default(tokenizer) if is_default else TOKENIZER_JSON)


def _embedding_rows(checkpoint: Checkpoint) -> Setting | None:
    if checkpoint.model is not None:
        with suppress(AttributeError, NotImplementedError):
            return Setting(checkpoint.model.get_input_embeddings().num_embeddings, LOADED_MODEL)
    if checkpoint.adapter and (saved := checkpoint.adapter.saved_input):
        return Setting(len(saved), saved.file or "")
    setting = config_setting(checkpoint, "vocab_size")
    return setting if ids_in(setting) else None


def _context_length(checkpoint: Checkpoint, position_offset: int) -> Setting | None:
    """Return the tighter of the model's limit and the tokenizer's."""
    limits = []
    positions = config_setting(checkpoint, "max_position_embeddings")
    if positions and ids_in(positions):
        limits.append(Setting(positions.value - position_offset, positions.source))
    saved = checkpoint.tokenizer_files.document(TOKENIZER_CONFIG).get("model_max_length")
    length = getattr(checkpoint.tokenizer, "model_max_length", saved)
    if isinstance(length, int | float) and length < _UNSET_LENGTH:
        limits.append(Setting(int(length), TOKENIZER_CONFIG if saved else _unnamed_source(checkpoint)))
    return min((limit for limit in limits if limit.value > 0), key=lambda limit: limit.value, default=None)
