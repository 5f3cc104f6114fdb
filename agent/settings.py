"""What a user may ask of a run, and what only the owner of the machine may choose."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Self

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

from kernelloop.errors import ProblemError

from ..sandbox.languages import LanguageName
from ..sandbox.options import Options

REPLY_TOKENS, PROMPT_TOKENS, CONVERSATION_TOKENS = 32_000, 24_000, 100_000


class RunSettings(BaseModel):
    """How a run searches. Safe to take from a request and to store: it names no endpoint, key, path or command."""

    model_config = ConfigDict(frozen=True, extra="forbid", use_attribute_docstrings=True, allow_inf_nan=False)

    options: Options = Options(baselines=("eager", "compile"))
    """How candidates are judged. Baselines other than eager are timed for the winner only."""
    against_compile: bool = False
    """Time `torch.compile` with each of a model's candidates too, and tell the model that this is the time to beat."""
    model: str | None = Field(default=None, pattern=r"^(openai|anthropic)/[!-~]{1,200}$")
    """`openai/NAME` or `anthropic/NAME`. Unset, the built-in proposer searches and no key is spent."""
    needs_base_url: bool = False
    """It was given a base URL, which is not stored. Without one it is refused, so that no code goes elsewhere."""
    api: Literal["chat", "responses"] | None = None
    """For `openai/NAME`. Unset: Responses at OpenAI, and Chat Completions elsewhere."""
    tools: bool | None = None
    """Whether the model converses with tools. Unset: it does, unless its server cannot."""
    memory: bool = True
    """Use your earlier winners and failures: a model sees them, and a study tries those of the same structure."""
    backend: LanguageName | None = None
    """The language of the kernels. Unset, a model is asked for CUDA on a GPU and for C++ on the CPU."""
    start_from: str | None = Field(default=None, max_length=2_000_000)
    """The source of a candidate to start from."""

    attempts: int | None = Field(default=None, ge=1, le=100_000)
    """The most proposals to make. With no other limit, a model gets 20."""
    rounds: int | None = Field(default=None, ge=1, le=100_000)
    """The most of those to ask a model for. The tuner goes on after the last."""
    seconds: float | None = Field(default=None, gt=0)
    """Time for the search. Confirming the winner comes after it."""
    tokens: int | None = Field(default=None, ge=1, le=2**53)
    dollars: float | None = Field(default=None, gt=0)
    """Needs both prices."""
    target: float | None = Field(default=None, gt=0)
    """Stop once the speed-up over eager is at least this, by the low end of its interval."""
    plateau: int | None = Field(default=None, ge=1, le=100_000)
    """Stop after this many proposals in a row without a gain on the best."""

    parallel: int = Field(default=3, ge=1, le=64)
    """Proposals being written or judged at once."""
    beam: int = Field(default=3, ge=1, le=32)
    """How many of the best candidates are refined."""
    repairs: int = Field(default=2, ge=0, le=20)
    """How many times in a row a failure goes back to the model before its idea is dropped."""

    input_price: float | None = Field(default=None, ge=0, le=1e6)
    """Dollars for a million input tokens."""
    output_price: float | None = Field(default=None, ge=0, le=1e6)
    """Dollars for a million output tokens."""
    cached_price: float | None = Field(default=None, ge=0, le=1e6)
    """For input read from the cache. Unset: a tenth of the input price for Anthropic, and all of it for others."""
    cache_write_price: float | None = Field(default=None, ge=0, le=1e6)
    """For input written to the cache. Unset: twice the input price for Anthropic, and the same for others."""
    reply_tokens: int = Field(default=REPLY_TOKENS, ge=1, le=1_000_000)
    """The cap on one reply, thinking included. Left at its default, it doubles after a reply is cut off."""
    reply_tokens_field: Literal["max_completion_tokens", "max_tokens"] | None = None
    """Its name at an OpenAI-compatible endpoint. Unset: the first at OpenAI, and the second elsewhere."""
    prompt_tokens: int = Field(default=PROMPT_TOKENS, ge=500, le=2_000_000)
    """Optional parts of a prompt are dropped until it fits this. If it is changed, conversations keep to it too."""
    reply_seconds: float = Field(default=900.0, gt=0, le=86_400)
    """The deadline for one reply, retries included."""
    temperature: float | None = Field(default=None, ge=0, le=2)
    """Sent only if set, and never to Anthropic."""
    effort: str | None = Field(default=None, pattern=r"^[a-z]{1,20}$")
    """Reasoning effort, such as `high`. Sent only if set."""
    thinking: str | None = Field(default=None, pattern=r"^(adaptive|off|[0-9]{4,6})$")
    """`off`, or for Anthropic also `adaptive` or a number of tokens. Sent only if set."""

    @field_validator("options")
    @classmethod
    def _without_target(cls, options: Options) -> Options:
        """Drops the target GPU. A run times its candidates, so it writes for the device that it has."""
        return options.model_copy(update={"target_gpu": None}) if options.target_gpu else options

    @model_validator(mode="after")
    def _can_be_carried_out(self) -> Self:
        if self.dollars is not None and (self.input_price is None or self.output_price is None):
            raise ValueError("a limit in dollars needs the input price and the output price")
        if self.api is not None and (self.model or "").startswith("anthropic/"):
            raise ValueError("the choice of API is for openai/NAME")
        if self.options.stop_after is not None or self.options.seed is not None:
            raise ValueError("a run times every candidate on new inputs, so it takes no stop_after and no seed")
        return self

    @property
    def conversation_tokens(self) -> int:
        return CONVERSATION_TOKENS if self.prompt_tokens == PROMPT_TOKENS else self.prompt_tokens

    def cost(self, input_tokens: int, output_tokens: int, cache_read: int = 0, cache_written: int = 0) -> float | None:
        """In dollars, or None where no price is set. The input includes what the cache read and wrote."""
        if self.input_price is None and self.output_price is None:
            return None
        plain = self.input_price or 0
        read, write = (0.1 * plain, 2 * plain) if (self.model or "").startswith("anthropic/") else (plain, plain)
        cached = cache_read * (read if self.cached_price is None else self.cached_price)
        cached += cache_written * (write if self.cache_write_price is None else self.cache_write_price)
        uncached = max(input_tokens - cache_read - cache_written, 0) * plain
        return (uncached + cached + output_tokens * (self.output_price or 0)) / 1e6

    def worst_cost(self, input_tokens: int, output_tokens: int) -> float | None:
        """The most that these tokens could cost, whatever the cache does with the input."""
        costs = [self.cost(input_tokens, output_tokens, *cached) for cached in ((), (input_tokens,), (0, input_tokens))]
        return None if costs[0] is None else max(cost or 0 for cost in costs)


@dataclass(frozen=True)
class HostSettings:
    """Chosen on the machine where the loop runs. Never stored, and never taken from a request."""

    base_url: str | None = None
    """Unset: `OPENAI_BASE_URL` or `ANTHROPIC_BASE_URL`, and then the provider's own."""
    command: str | None = None
    """A shell command that reads a prompt and writes a reply, in place of a model."""
    prompts: Path | None = None
    """A folder of templates that replace ours of the same name."""

    def __post_init__(self) -> None:
        if self.prompts is not None and not self.prompts.is_dir():
            raise ProblemError(f"{self.prompts} is not a folder of prompt templates")

    def noted_in(self, settings: RunSettings) -> RunSettings:
        """The settings to store for a search with these."""
        return settings.model_copy(update={"needs_base_url": True}) if self.base_url else settings
