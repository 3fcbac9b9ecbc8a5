"""How sentence-transformers' first module turns a text into tokens, by its settings."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from padwise.checkpoint.sentence_modules import TEXT_SETTINGS, SentenceModules
from padwise.errors import PadwiseError
from padwise.runtime.pooling.unsupported import UnsupportedError, require_known

TASKS = ("query", "document")

_STRATEGIES = {True: "longest_first", False: None, "do_not_truncate": None} | {
    name: name for name in ("longest_first", "only_first", "only_second")
}
_SIZES = {"max_length", "truncation", "padding", "return_tensors"}
# They shape a padded batch, and a text gets the same without one.
_PADDING = {"padding_side", "pad_to_multiple_of", "return_attention_mask", "logits_to_keep"}
_LOADING = {"trust_remote_code", "dtype", "torch_dtype", "attn_implementation", "use_cache", "use_fast"}
# Options of `apply_chat_template` itself. Any other name is a variable for the template.
_NOT_VARIABLES = {"chat_template", "continue_final_message", "return_assistant_tokens_mask", "sanitize_control_tokens"}


@dataclass(frozen=True)
class TemplateSettings:
    """The settings of a model whose texts go through its chat template."""

    has_parts: bool | None = None  # content is a list of typed parts, and not a text. None if the files do not say
    add_generation_prompt: bool = False
    tools: Any = None
    variables: Mapping[str, Any] = field(default_factory=dict)
    keeps_ending: bool = True  # a cut leaves what the template writes after the last text


@dataclass(frozen=True)
class TextSettings:
    max_length: int | None = None  # None leaves it to the model and the tokenizer
    task_lengths: Mapping[str, int] = field(default_factory=dict)
    strategy: str | None = "longest_first"  # which text of a pair is cut. None cuts nothing
    side: str | None = None  # which end is cut off. None leaves it to the tokenizer
    lower_case: bool = False
    expands_queries: bool = False
    template: TemplateSettings | None = None
    prompts: Mapping[str, str] = field(default_factory=dict)
    default_prompt: str | None = None  # a key of `prompts`

    def prompt(self, given: str | None = None, name: str | None = None, task: str | None = None) -> str:
        if given is not None:
            return given
        if name is None and task:
            return self.prompts.get(task, "")
        if not (name := name or self.default_prompt):
            return ""
        if name not in self.prompts:
            raise PadwiseError(f"The model has no prompt {name!r}. It has: {', '.join(self.prompts) or 'none'}.")
        return self.prompts[name]


def read_text_settings(found: SentenceModules) -> TextSettings:
    saved = found.text_settings
    tokenizer = saved.get("tokenizer_args") or saved.get("processor_kwargs") or {}
    require_known(
        tokenizer, {*_LOADING, "model_max_length", "truncation_side", "padding_side"}, _place("processor_kwargs")
    )
    for key in ("model_args", "model_kwargs", "config_args", "config_kwargs"):
        require_known(saved.get(key) or {}, _LOADING, _place(key))

    processing = saved.get("processing_kwargs") or {}
    text, common, chat = (dict(processing.get(key) or {}) for key in ("text", "common", "chat_template"))
    for key, options in (("text", text), ("common", common)):
        if options.get("add_special_tokens") is True:
            del options["add_special_tokens"]
        require_known(options, _SIZES | _PADDING, _place(f"processing_kwargs.{key}"))
    message = (saved.get("modality_config") or {}).get("message")
    text = {"truncation": True} | text
    sizes = text | common if message is None else common | text | chat
    if sizes["truncation"] not in _STRATEGIES:
        raise UnsupportedError(f"the truncation {sizes['truncation']!r} in {_place('processing_kwargs')}")

    lengths = (sizes.get("max_length"), tokenizer.get("model_max_length"), saved.get("max_seq_length"))
    by_task = {task: length for task in TASKS if (length := _length(saved.get(f"{task}_length")))}
    return TextSettings(
        next(filter(None, map(_length, lengths)), None),
        {} if sizes.get("max_length") else by_task,
        _STRATEGIES[sizes["truncation"]],
        tokenizer.get("truncation_side"),
        bool(saved.get("do_lower_case")),
        bool(saved.get("query_expansion")),
        None if message is None else _template_settings(message, chat),
        {name: str(text or "") for name, text in found.prompts.items()},
        found.model_settings.get("default_prompt_name"),
    )


def _template_settings(message: Mapping[str, Any], options: Mapping[str, Any]) -> TemplateSettings:
    require_known(options, options.keys() - _NOT_VARIABLES, _place("processing_kwargs.chat_template"))
    own = {*_SIZES, *_NOT_VARIABLES, "add_generation_prompt", "tools", "restore_suffix"}
    return TemplateSettings(
        {"flat": False, "structured": True}.get(message.get("format", "auto")),
        bool(options.get("add_generation_prompt")),
        options.get("tools"),
        {name: value for name, value in options.items() if name not in own},
        bool(options.get("restore_suffix", True)),
    )


def _length(value: object) -> int | None:
    if value is not None and (type(value) is not int or value < 1):
        raise UnsupportedError(f"the length {value!r} in {TEXT_SETTINGS}")
    return value


def _place(key: str) -> str:
    return f"{key} of {TEXT_SETTINGS}"
