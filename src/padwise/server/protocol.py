"""What each route takes. A parameter that is not named here is refused, unless its value asks for nothing."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, model_validator

MOST_CHOICES = 128
MOST_INPUTS = 2048

_ASKS_FOR_NOTHING: dict[str, list[Any]] = {
    "frequency_penalty": [0],
    "presence_penalty": [0],
    "logit_bias": [{}],
    "best_of": [1],
    "echo": [False],
    "suffix": [""],
    "store": [False],
    "tools": [[]],
    "tool_choice": ["none", "auto"],
    "parallel_tool_calls": [True, False],
    "response_format": [{"type": "text"}],
    "modalities": [["text"]],
    "service_tier": ["auto", "default"],
    "include_obfuscation": [False],
    "annotations": [[]],
}

Id = Annotated[int, Field(ge=0, lt=2**32)]
Stop = Annotated[str, Field(min_length=1, max_length=200)]
# A text, several, one text's ids, or several texts' ids.
Inputs = str | Annotated[list[str], Field(min_length=1)] | list[Id] | list[list[Id]]


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _without_idle_values(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        return {key: value for key, value in given.items() if value not in [None, *_ASKS_FOR_NOTHING.get(key, ())]}


class Body(_Strict):
    model: str | None = None
    # Labels for the caller's own use.
    user: str | None = None
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None
    metadata: dict[str, str] | None = None


class TextPart(_Strict):
    type: Literal["text"]
    text: str


class Message(_Strict):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[TextPart] | None = None
    name: str | None = None
    tool_calls: list[dict[str, Any]] | None = None
    tool_call_id: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    function_call: dict[str, Any] | None = None


class StreamOptions(_Strict):
    include_usage: bool = False


class GenerationBody(Body):
    max_tokens: int | None = Field(None, ge=1, lt=2**32)
    n: int = Field(1, ge=1, le=MOST_CHOICES)
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = Field(None, ge=0, lt=2**32)
    min_p: float | None = Field(None, ge=0, le=1)
    repetition_penalty: float | None = Field(None, ge=0.01, le=100)
    seed: int | None = Field(None, ge=-(2**63), lt=2**63)
    stop: Stop | Annotated[list[Stop], Field(max_length=16)] | None = None
    stream: bool = False
    stream_options: StreamOptions | None = None
    return_token_ids: bool = False


class ChatBody(GenerationBody):
    messages: list[Message] = Field(min_length=1)
    max_completion_tokens: int | None = Field(None, ge=1, lt=2**32)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=20)
    chat_template_kwargs: dict[str, bool] | None = Field(None, description="Switches such as enable_thinking.")


class CompletionBody(GenerationBody):
    prompt: Inputs
    logprobs: int | None = Field(None, ge=0, le=20)


class EmbeddingBody(Body):
    input: Inputs
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None
    truncate: bool = False


class RerankBody(Body):
    query: str
    documents: list[str] = Field(min_length=1, max_length=MOST_INPUTS)
    top_n: int | None = Field(None, ge=1)
    return_documents: bool = False
    truncate: bool = True


class TokenizeBody(Body):
    prompt: str | None = None
    messages: Annotated[list[Message], Field(min_length=1)] | None = None
    tools: list[dict[str, Any]] | None = None
    add_generation_prompt: bool = True
    chat_template_kwargs: dict[str, bool] | None = None
    add_special_tokens: bool | None = Field(None, description="For a prompt: whether it gets BOS and the like.")
    return_token_strs: bool = Field(True, description="They are always returned.")


class DetokenizeBody(Body):
    tokens: list[Id]
