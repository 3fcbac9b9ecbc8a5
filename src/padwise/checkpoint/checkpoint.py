"""What a model says about its tokens, without judging it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from gguf import TokenType
from tokenizers import Tokenizer

from padwise.checkpoint.chat.form import MessageForm
from padwise.checkpoint.chat.format import ChatFormat, learn_format
from padwise.checkpoint.chat.template import ChatTemplate
from padwise.checkpoint.conventions import Conventions
from padwise.checkpoint.copying import fresh_backend, own_copy
from padwise.checkpoint.files import (
    CONFIG,
    PROCESSOR_TEMPLATE,
    TEMPLATE_FILE,
    TOKEN_MAP,
    TOKENIZER_CONFIG,
    ModelFiles,
    unreadable_error,
    with_weights,
    without_weights,
)
from padwise.checkpoint.gguf.file import Gguf
from padwise.checkpoint.gguf.vocabulary import Vocabulary
from padwise.checkpoint.origin import model_origin
from padwise.checkpoint.sentence_modules import MODULES, SentenceModules, read_sentence_modules
from padwise.checkpoint.weights.adapter import Adapter
from padwise.checkpoint.weights.embeddings import Embeddings, find_embeddings
from padwise.checkpoint.weights.shards import stored_tables, weight_files
from padwise.checkpoint.weights.tensors import Table, tables_in_model
from padwise.errors import ModelError, TemplateError

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase


ROLES = ("pad", "bos", "eos", "unk", "cls", "sep", "mask")
UNPADDED = "padwise_ragged"  # the attribute in which `unpad` keeps its state on a module


@dataclass(frozen=True)
class AddedToken:
    id: int
    special: bool


@dataclass(frozen=True)
class Checkpoint:
    """A model's configs, tokenizer and template. Any of them may be missing or broken."""

    files: ModelFiles
    tokenizer_files: ModelFiles
    config: "PreTrainedConfig | None" = None
    tokenizer: "PreTrainedTokenizerBase | None" = None  # may be the caller's own: encode with `require_tokenizer`
    model: "PreTrainedModel | None" = None  # the caller's own, if they passed a loaded model
    unreadable: Mapping[str, str] = field(default_factory=dict)  # file name -> reason
    tokenizer_problem: str = ""  # why there is no tokenizer
    given_template: str | None = None
    revision: str | None = None
    trust_remote_code: bool = False
    adapter: Adapter | None = None  # `files` are then its base's
    gguf: Gguf | None = None
    base_problem: str = ""  # why an adapter's base cannot be read. `files` are then empty
    reads_weights: bool = True
    declared: Conventions = field(default_factory=Conventions)
    processor: Any = None  # the caller's own, if they passed a loaded one

    @property
    def name(self) -> str:
        return self.named_files.name

    @property
    def named_files(self) -> ModelFiles:
        """The files that the user named. Those of an adapter are its own, and `files` are its base's."""
        return (self.adapter or self).files

    @property
    def all_files(self) -> list[ModelFiles]:
        return [self.files, self.tokenizer_files, *([self.adapter.files] if self.adapter else [])]

    @cached_property
    def without_adapter(self) -> "Checkpoint":
        """An adapter's base, with the tokenizer that is in use."""
        return replace(self, adapter=None) if self.adapter else self

    @property
    def core_model(self) -> "PreTrainedModel | None":
        """The loaded model, without its wrappers."""
        core = inside_wrappers(self.model)
        return self.model if core is None else core

    @cached_property
    def own_files(self) -> ModelFiles:
        """The model's files. For a loaded model, these are the files that it came from."""
        return self.files if self.model is None else model_origin(self.model, self.revision)

    @cached_property
    def sentence_modules(self) -> SentenceModules:
        """The model's sentence-transformers modules. Reading them raises `ModelError` if their files are broken."""
        return read_sentence_modules(self.sentence_files)

    @property
    def sentence_files(self) -> ModelFiles:
        """Where sentence-transformers' modules are listed, if anywhere. An adapter may have its own."""
        return self.adapter.files if self.adapter and MODULES in self.adapter.files.paths else self.files

    @cached_property
    def embeddings(self) -> Embeddings | None:
        """Find the embedding tables among the weights that are in memory or on disk."""
        if not self.reads_weights:
            return None
        if self.model is not None:
            return find_embeddings(tables_in_model(self.model))
        return find_embeddings(self.gguf.tables if self.gguf else stored_tables(self.files, weight_files(self.files)))

    @cached_property
    def input_rows(self) -> Table | None:
        """The input embeddings as the model runs with them, under its adapter too. None if they cannot be read."""
        table = self.embeddings.input if self.embeddings else None
        table = self.adapter.applied_to(table) if self.adapter else table
        return table if table and table.read else None

    @cached_property
    def head_rows(self) -> Table | None:
        """Return the rows of an output head that is not tied, under the adapter too. None if they cannot be read."""
        table = self.embeddings.own_head if self.embeddings and not self.embeddings.quantised else None
        table = self.adapter.applied_to(table, head=True) if self.adapter and table else table
        return table if table and table.read else None

    def with_weights(self) -> "Checkpoint":
        """Download a hub model's safetensors, and return a checkpoint that has them."""
        return self._with_files(with_weights) if self.reads_weights else self

    def without_weights(self) -> "Checkpoint":
        """Return a checkpoint whose weights are left unread, whatever state they are in."""
        return replace(self._with_files(without_weights), reads_weights=False)

    def _with_files(self, change: Callable[[ModelFiles], ModelFiles]) -> "Checkpoint":
        changed = {id(each): change(each) for each in (self.files, self.named_files)}
        return replace(
            self,
            files=changed[id(self.files)],
            tokenizer_files=changed.get(id(self.tokenizer_files), self.tokenizer_files),
            adapter=self.adapter and Adapter(changed[id(self.adapter.files)]),
        )

    @property
    def needs_tokenizer_code(self) -> bool:
        """Whether the tokenizer is code that may not run. A tokenizer that was loaded all the same is a stand-in."""
        return self.tokenizer_files.has_tokenizer_code and not self.trust_remote_code

    @property
    def is_own_code(self) -> bool:
        """Whether the model's class comes with it, and not with transformers."""
        is_native = self.config is not None and type(self.config).__module__.startswith("transformers.")
        return "auto_map" in self.files.document(CONFIG) and not is_native

    @cached_property
    def token_count(self) -> int | None:
        """The highest id, plus 1."""
        return None if self.backend is None else max(self.backend.get_vocab().values()) + 1

    @cached_property
    def backend(self) -> Tokenizer | None:
        """The `tokenizers` pipeline, with no state from any call. None without one, as in a Python tokenizer."""
        backend = getattr(self.tokenizer, "backend_tokenizer", None)
        return None if backend is None else fresh_backend(backend)

    @cached_property
    def _own_tokenizer(self) -> "PreTrainedTokenizerBase":
        return own_copy(self.tokenizer)

    @cached_property
    def _gguf_vocabulary(self) -> Vocabulary | None:
        """A GGUF file's vocabulary, which names its special tokens and template even if no tokenizer can be built."""
        return Vocabulary(self.gguf) if self.gguf and self.tokenizer_files is self.files else None

    @cached_property
    def role_texts(self) -> dict[str, str]:
        """The text of each role that has a token."""
        if self.tokenizer is not None:
            named = {role: getattr(self.tokenizer, f"{role}_token") for role in ROLES}
        elif self._gguf_vocabulary:
            return self._gguf_vocabulary.role_texts
        else:
            documents = map(self.tokenizer_files.document, (TOKEN_MAP, TOKENIZER_CONFIG))
            merged = {key: value for document in documents for key, value in document.items()}
            named = {role: token_text(merged.get(f"{role}_token")) for role in ROLES}
        return {role: str(text) for role, text in named.items() if text}

    @cached_property
    def added_tokens(self) -> dict[str, AddedToken]:
        """The tokens that are matched in text before the vocabulary is."""
        if self.tokenizer is None and (own := self._gguf_vocabulary):
            return {
                text: AddedToken(i, own.type_of(i) != TokenType.USER_DEFINED) for i, text in own.added_tokens.items()
            }
        if self.tokenizer is None:
            declared = self.tokenizer_files.document(TOKENIZER_CONFIG).get("added_tokens_decoder", {})
            return {t["content"]: AddedToken(int(i), bool(t.get("special"))) for i, t in declared.items()}
        named = set(self.tokenizer.all_special_tokens)
        return {
            token.content: AddedToken(index, token.special or token.content in named)
            for index, token in self.tokenizer.added_tokens_decoder.items()
        }

    def id_of(self, text: str) -> int | None:
        if text in self.added_tokens:
            return self.added_tokens[text].id
        return None if self.backend is None else self.backend.token_to_id(text)

    @property
    def chat_format(self) -> ChatFormat | None:
        """What the template writes. It is None if there is no template, or the template cannot render a chat."""
        return self.chat if isinstance(self.chat, ChatFormat) else None

    @property
    def chat_form(self) -> MessageForm | None:
        return self.chat_format.form if self.chat_format else None

    def text_of(self, token_id: int) -> str | None:
        if self.backend is not None:
            return self.backend.id_to_token(token_id) if 0 <= token_id < 2**32 else None
        return next((text for text, token in self.added_tokens.items() if token.id == token_id), None)

    @cached_property
    def template(self) -> ChatTemplate | None:
        files = self.tokenizer_files
        source = next((f for f in (TEMPLATE_FILE, TOKENIZER_CONFIG) if "chat_template" in files.document(f)), None)
        source = self.gguf.path.name if self.gguf and files.gguf else source
        stored: Any
        if self.given_template is not None:
            stored, source = self.given_template, "the given template"
        elif getattr(self.processor, "chat_template", None):
            stored, source = self.processor.chat_template, "the loaded processor"
        elif files.document(PROCESSOR_TEMPLATE).get("chat_template"):
            stored, source = files.document(PROCESSOR_TEMPLATE)["chat_template"], PROCESSOR_TEMPLATE
        elif self.tokenizer is not None:
            stored = self.tokenizer.chat_template
        elif self._gguf_vocabulary:
            stored = self._gguf_vocabulary.template
        else:
            stored = files.document(source or "").get("chat_template")
        if isinstance(stored, list):
            stored = {entry.get("name"): entry.get("template") for entry in stored if isinstance(entry, dict)}
        if not stored:
            return None
        by_name = stored if isinstance(stored, dict) else {"default": stored}
        if self.tokenizer is not None:
            variables = self.tokenizer.special_tokens_map
        else:
            variables = {f"{role}_token": text for role, text in self.role_texts.items()}
        default = by_name.get("default") or "{{ raise_exception('none of its named templates is the default') }}"
        return ChatTemplate(str(default), by_name.get("tool_use"), variables, source or "the loaded tokenizer")

    @cached_property
    def chat(self) -> ChatFormat | TemplateError | None:
        """What the template writes, or why it cannot; None without one."""
        try:
            return None if self.template is None else learn_format(self.template, self.added_tokens.keys())
        except TemplateError as error:
            return error

    def require_readable(self) -> None:
        """Raise if a file is broken: values read around it could be wrong without a sign."""
        for file, reason in self.unreadable.items():
            raise unreadable_error(self.name, file, reason)

    def require_runnable(self) -> None:
        if self.gguf:
            raise ModelError(f"{self.name}: padwise does not run GGUF files. Run the model that it was made from.")
        if self.base_problem:
            raise ModelError(self.base_problem)
        if self.config is None:
            is_code = "auto_map" in self.files.document(CONFIG)
            remedy = "Pass --trust-remote-code" if is_code else "Give a whole model to run"
            raise ModelError(f"{self.name}: has no config.json of a model that transformers knows. {remedy}.")

    def require_backend(self) -> Tokenizer:
        if self.backend is None:
            raise ModelError(f"{self.tokenizer_files.name}: {self.backend_problem}. {_OTHER_TOKENIZER}")
        return self.backend

    def require_tokenizer(self) -> "PreTrainedTokenizerBase":
        """Return a copy of the tokenizer that is safe to call, or raise `ModelError` if it has no backend."""
        self.require_backend()
        return self._own_tokenizer

    @property
    def backend_problem(self) -> str:
        return self.tokenizer_problem or f"{type(self.tokenizer).__name__} is not built on the tokenizers library"


NO_VOCABULARY = "there is no vocabulary file"
NO_BASE = "the adapter's base cannot be read"
OWN_TOKENIZER = "the tokenizer is code that comes with the model"
TRUST_CODE = "Read that code, then pass --trust-remote-code (trust_remote_code=True in Python)."
_OTHER_TOKENIZER = "Name another tokenizer with --tokenizer (tokenizer= in Python)."


def inside_wrappers(model: object) -> "PreTrainedModel | None":
    """Return the transformers model inside any wrappers, such as PEFT's and torch.compile's, or else None."""
    modules = model.modules() if hasattr(model, "modules") else ()
    return next((module for module in modules if hasattr(type(module), "can_generate")), None)


def token_text(value: object) -> str | None:
    """Return the text of a token that a config stores as a string, or as an object with a `content`."""
    text = value.get("content") if isinstance(value, dict) else value
    return text if isinstance(text, str) else None
