"""What each route takes. A parameter that is not named here is refused, unless its value asks for nothing."""

from collections.abc import Callable
from itertools import islice
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Discriminator, Field, Tag, model_validator
from pydantic_core import PydanticCustomError

MOST_CHOICES = 128
MOST_INPUTS = 2048
TAG = "\0"  # begins the name of a union's member, which pydantic puts in an error's path

_MOST_KEYS = 1024

_ASKS_FOR_NOTHING: dict[str, list[Any]] = {
    # OpenAI's
    "frequency_penalty": [0],
    "presence_penalty": [0],
    "logit_bias": [{}],
    "best_of": [1],
    "echo": [False],
    "suffix": [""],
    "store": [False],
    "tools": [[]],
    "functions": [[]],
    "tool_choice": ["none", "auto"],
    "function_call": ["none", "auto"],
    "parallel_tool_calls": [True, False],
    "verbosity": ["medium"],
    "response_format": [{"type": "text"}],
    "modalities": [["text"]],
    "service_tier": ["auto", "default"],
    "include_obfuscation": [False],
    "annotations": [[]],
    "refusal": [""],
    # vLLM's
    "min_tokens": [0],
    "use_beam_search": [False],
    "length_penalty": [1],
    "include_stop_str_in_output": [False],
    "skip_special_tokens": [True],
    "spaces_between_special_tokens": [True],
    "bad_words": [[]],
    "include_reasoning": [True],
    "continue_final_message": [False],
    "documents": [[]],
    "priority": [0],
    "return_tokens_as_token_ids": [False],
    "return_token_offsets": [False],
    "return_prompt_text": [False],
    "routed_experts_prompt_start": [0],
    "mm_payload": ["tensors"],
    "mm_processor_kwargs": [{}],
    "media_io_kwargs": [{}],
    "vllm_xargs": [{}],
    "continuous_usage_stats": [False],
    "embed_dtype": ["float32"],
    "endianness": ["native", "little"],
    "max_tokens_per_query": [0],
    "max_tokens_per_doc": [0],
}


def _few_keys(given: Any) -> Any:
    if isinstance(given, dict) and len(given) > _MOST_KEYS:
        raise PydanticCustomError("too_long", f"Object should have at most {_MOST_KEYS:,} keys")
    return given


def _one_of(choose: Callable[[Any], str | None], expected: str) -> Discriminator:
    """Choose one member of a union to try, so that only that one can be blamed."""
    return Discriminator(
        lambda given: (tag := choose(given)) and TAG + tag,
        custom_error_type="type",
        custom_error_message=f"Input should be {expected}",
    )


def _text_or_list(given: Any) -> str | None:
    return "text" if isinstance(given, str) else "list" if isinstance(given, list) else None


def _kind_of_inputs(given: Any) -> str | None:
    match given:
        case [str(), *_]:
            return "texts"
        case [list(), *_]:
            return "rows"
        case list():
            return "ids"
    return _text_or_list(given)


Item = TypeVar("Item")
# Left to itself, pydantic describes every bad item of a list, which for a million takes gigabytes.
Many = Annotated[list[Item], Field(fail_fast=True)]
Keyed = Annotated[dict[str, Item], BeforeValidator(_few_keys)]

Id = Annotated[int, Field(ge=0, lt=2**32)]
Stop = Annotated[str, Field(min_length=1, max_length=200)]
Stops = Annotated[
    Annotated[Stop, Tag(TAG + "text")] | Annotated[Many[Stop], Field(max_length=16), Tag(TAG + "list")],
    _one_of(_text_or_list, "a text or a list of texts"),
]
Inputs = Annotated[
    Annotated[str, Tag(TAG + "text")]
    | Annotated[Many[str], Field(min_length=1, max_length=MOST_INPUTS), Tag(TAG + "texts")]
    | Annotated[Many[Id], Tag(TAG + "ids")]
    | Annotated[Many[Many[Id]], Field(min_length=1, max_length=MOST_INPUTS), Tag(TAG + "rows")],
    _one_of(_kind_of_inputs, "a text, a list of texts, a list of ids or a list of such lists"),
]


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _without_idle_values(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        known = cls.model_fields
        unknown = (key for key, value in given.items() if key not in known and not cls._is_idle(key, value))
        kept = [*filter(given.__contains__, known), *islice(unknown, 1)]  # one is enough to refuse
        return {key: given[key] for key in kept if given[key] is not None}

    @classmethod
    def _is_idle(cls, key: str, value: Any) -> bool:
        return value is None or value in _ASKS_FOR_NOTHING.get(key, ())


class Body(_Strict):
    model: str | None = None
    # Labels for the caller's own use.
    user: str | None = None
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None
    request_id: str | None = None
    metadata: Keyed[str] | None = None

    @classmethod
    def _is_idle(cls, key: str, value: Any) -> bool:
        """Also accept what is done anyway: a text gets the tokenizer's frame and no prompt, and a chat no frame."""
        is_chat = "messages" in cls.model_fields
        done_anyway = {"add_special_tokens": not is_chat, "add_generation_prompt": False}
        return value is done_anyway.get(key) or super()._is_idle(key, value)


class TextPart(_Strict):
    type: Literal["text"]
    text: str


Content = Annotated[
    Annotated[str, Tag(TAG + "text")] | Annotated[Many[TextPart], Tag(TAG + "list")],
    _one_of(_text_or_list, "a text or a list of parts"),
]


class Message(_Strict):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Content | None = None
    name: str | None = None
    tool_calls: Many[dict[str, Any]] | None = None
    tool_call_id: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    function_call: dict[str, Any] | None = None


class ChatSettings(Body):
    """What decides, beside its messages, how a chat is rendered."""

    tools: Many[dict[str, Any]] | None = None
    chat_template_kwargs: Keyed[bool] | None = Field(None, description="Switches such as enable_thinking.")
    reasoning_effort: str | None = Field(None, pattern=r"^[a-z]{1,16}$", description="If the template reads it.")
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = Field(None, description="Go on with the assistant's last message.")


class StreamOptions(_Strict):
    include_usage: bool = False


class GenerationBody(Body):
    max_tokens: int | None = Field(None, ge=1, lt=2**32)
    n: int = Field(1, ge=1, le=MOST_CHOICES)
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = Field(None, ge=-1, lt=2**32, description="0 and -1 keep all tokens.")
    min_p: float | None = Field(None, ge=0, le=1)
    repetition_penalty: float | None = Field(None, ge=0.01, le=100)
    seed: int | None = Field(None, ge=-(2**63), lt=2**63)
    stop: Stops | None = None
    stop_token_ids: Many[Id] = Field([], max_length=256, description="Ids to stop at, beside the model's own.")
    ignore_eos: bool = Field(False, description="Go on past the model's own stop ids.")
    stream: bool = False
    stream_options: StreamOptions | None = None
    return_token_ids: bool = False


class ChatBody(GenerationBody, ChatSettings):
    messages: Many[Message] = Field(min_length=1)
    max_completion_tokens: int | None = Field(None, ge=1, lt=2**32)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=20)
    tool_choice: Any = Field("auto", description="'auto' or 'none'.")
    parallel_tool_calls: bool = Field(True, description="If false, only a reply's first call is returned.")


class CompletionBody(GenerationBody):
    prompt: Inputs
    max_tokens: int | None = Field(None, ge=0, lt=2**32)
    echo: bool = Field(False, description="Begin the answer with the prompt, and with its log-probabilities.")
    logprobs: int | None = Field(None, ge=0, le=20)


class EmbeddingBody(Body):
    input: Inputs
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None
    truncate: bool = False


class RerankBody(Body):
    query: str
    documents: Many[str] = Field(min_length=1, max_length=MOST_INPUTS)
    top_n: int | None = Field(None, ge=0, description="0 gives all.")
    return_documents: bool = False
    truncate: bool = True


class TokenizeBody(ChatSettings):
    prompt: str | None = None
    messages: Annotated[Many[Message], Field(min_length=1)] | None = None
    add_special_tokens: bool | None = Field(None, description="For a prompt: whether it gets BOS and the like.")
    return_token_strs: bool = Field(True, description="They are always returned.")


class DetokenizeBody(Body):
    tokens: Many[Id]
