"""The bodies of OpenAI's requests, with vLLM's additions. A field that is not declared here is refused."""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from hp_sampling.sequences import MAX_NEW_TOKENS, MAX_TOP_LOGPROBS
from hp_sampling.server.errors import ApiError

# These do not change an answer.
_IGNORED = {
    *("user", "metadata", "store", "service_tier", "safety_identifier"),
    *("prompt_cache_key", "prompt_cache_retention"),
}
# These are taken only with a value that turns them off.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "frequency_penalty": (0,),
    "presence_penalty": (0,),
    "repetition_penalty": (1,),
    "logit_bias": ({},),
    "top_k": (0, -1),
    "min_p": (0,),
    "best_of": (1,),
    "suffix": ("",),
    "modalities": (["text"],),
    "watermarking": (False,),
    "skip_special_tokens": (False,),
    "spaces_between_special_tokens": (False,),
}


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _as_parts(value: Any) -> Any:
    return [{"type": "text", "text": value}] if isinstance(value, str) else value


def _as_prompts(value: Any) -> Any:
    is_one = isinstance(value, str) or (isinstance(value, list) and value and isinstance(value[0], int))
    return [value] if is_one else value


TokenLimit = Annotated[int, Field(ge=1, le=MAX_NEW_TOKENS)]
TopLogprobs = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]
Choices = Annotated[list[str], Field(min_length=1)]
StopString = Annotated[str, Field(min_length=1, max_length=1000)]


class _Object(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        return {k: v for k, v in given.items() if v is not None} if isinstance(given, dict) else given


class _Echoed(_Object):
    """A part of a conversation. Clients send back what they got, with fields of their own."""

    model_config = ConfigDict(extra="ignore")


class TextPart(_Echoed):
    type: Literal["text"]
    text: str


class ImageUrl(_Object):
    url: str
    detail: Literal["auto"] = "auto"


class ImagePart(_Echoed):
    type: Literal["image_url"]
    image_url: ImageUrl


class FunctionCall(_Echoed):
    name: str
    arguments: str


class ToolCall(_Echoed):
    id: str | None = None
    function: FunctionCall


Part = Annotated[TextPart | ImagePart, Field(discriminator="type")]


class ChatMessage(_Echoed):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[list[Part], BeforeValidator(_as_parts)] = []
    name: str | None = None
    reasoning_content: str = ""
    reasoning: str = ""
    tool_calls: list[ToolCall] = []
    tool_call_id: str | None = None

    @model_validator(mode="after")
    def _fits_its_role(self) -> Self:
        if self.role != "assistant" and (self.tool_calls or "content" not in self.model_fields_set):
            raise ValueError(f"a {self.role} turn needs content, and has no tool_calls")
        return self


class Function(_Object):
    name: Annotated[str, Field(pattern=r"^[\w.:/-]{1,128}$")]
    description: str = ""
    parameters: dict[str, Any] = {}
    strict: bool = False


class Tool(_Object):
    type: Literal["function"]
    function: Function


class JsonSchema(_Object):
    name: str = ""
    description: str = ""
    strict: bool = True
    schema_: dict[str, Any] = Field(alias="schema")


class ResponseFormat(_Object):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None

    @model_validator(mode="after")
    def _has_its_schema(self) -> Self:
        if (self.type == "json_schema") != bool(self.json_schema):
            raise ValueError("the type json_schema and the field json_schema go together")
        return self


class StructuredOutputs(_Object):
    choice: Choices | None = None
    json_: dict[str, Any] | None = Field(default=None, alias="json")


class StreamOptions(_Object):
    include_usage: bool = False
    include_obfuscation: bool = False


class _Parsed(_Object):
    @classmethod
    def parse(cls, text: bytes) -> Self:
        try:
            return cls.model_validate_json(text)
        except ValidationError as error:
            fault = error.errors()[0]
            # pydantic also names the member of a union that it tried.
            parts = (str(part) for part in fault["loc"] if part != "str" and "[" not in str(part))
            place = ".".join(parts)[:200]
            if fault["type"] == "extra_forbidden":
                raise ApiError(400, f"{place} is not supported.\nLeave it out.", place) from None
            raise ApiError(400, f"{place or 'the body'}: {fault['msg']:.300}.", place or None) from None


class UnloadRequest(_Parsed):
    lora_name: Annotated[str, Field(min_length=1, max_length=200)]


class LoadRequest(UnloadRequest):
    lora_path: Annotated[str, Field(min_length=1, max_length=4096)]


class Body(_Parsed):
    """What both kinds of request have."""

    model: str | None = None
    max_tokens: TokenLimit | None = None
    max_completion_tokens: TokenLimit | None = None
    temperature: Annotated[float, Field(ge=0, le=100)] | None = None
    top_p: Annotated[float, Field(gt=0, le=1)] | None = None
    n: Annotated[int, Field(ge=1, le=128)] = 1
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    stop: Annotated[list[StopString], Field(max_length=16), BeforeValidator(_listed)] = []
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    return_token_ids: bool = False
    response_format: ResponseFormat = ResponseFormat(type="text")
    structured_outputs: StructuredOutputs = StructuredOutputs()
    guided_choice: Choices | None = None
    guided_json: dict[str, Any] | None = None

    @model_validator(mode="before")
    @classmethod
    def _without_idle_fields(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        return {k: v for k, v in given.items() if k not in _IGNORED and v not in _UNSUPPORTED.get(k, ())}


class ChatRequest(Body):
    messages: Annotated[list[ChatMessage], Field(min_length=1, max_length=2000)]
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0
    tools: Annotated[list[Tool], Field(max_length=128)] = []
    tool_choice: Literal["none", "auto", "required"] | Tool = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    chat_template_kwargs: dict[str, Any] = {}

    @property
    def shown_tools(self) -> tuple[dict[str, Any], ...]:
        """The tools that the model is told of."""
        shown = [] if self.tool_choice == "none" else self.tools
        return tuple(tool.model_dump(exclude_unset=True) for tool in shown)


class CompletionRequest(Body):
    prompt: Annotated[
        list[str | list[int]], Field(min_length=1, max_length=2048), BeforeValidator(_as_prompts)
    ]
    logprobs: TopLogprobs | None = None
    echo: bool = False
    stop_token_ids: Annotated[list[int], Field(max_length=1024)] = []
    ignore_eos: bool = False
