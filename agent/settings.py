"""What a user may ask of a run, and what only the owner of the machine may choose."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from kernelloop.errors import ProblemError

from ..sandbox.languages import LanguageName
from ..sandbox.options import Options


class RunSettings(BaseModel):
    """Safe to take from a request and to store: it names no endpoint, key, path or command."""

    model_config = ConfigDict(frozen=True, extra="forbid", use_attribute_docstrings=True, allow_inf_nan=False)

    options: Options = Options(baselines=("eager", "compile"))
    """How candidates are judged. Baselines other than eager are timed for the winner only."""
    model: str | None = Field(default=None, pattern=r"^(openai|anthropic)/[!-~]{1,200}$")
    """`openai/NAME` or `anthropic/NAME`. Unset, the built-in proposer searches and no key is spent."""
    backend: LanguageName | None = None
    """The language of the kernels. Unset, a model is asked for CUDA on a GPU and for C++ on the CPU."""
    start_from: str | None = Field(default=None, max_length=2_000_000)
    """The source of a candidate to start from."""

    attempts: int | None = Field(default=None, ge=1, le=100_000)
    """The most proposals to make. With no other limit, a model gets 20."""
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
    reply_tokens: int = Field(default=16_000, ge=1, le=1_000_000)
    """The cap on one reply, thinking included."""
    reply_tokens_field: Literal["max_completion_tokens", "max_tokens"] | None = None
    """Its name at an OpenAI-compatible endpoint. Unset: the first at OpenAI, and the second elsewhere."""
    prompt_tokens: int = Field(default=24_000, ge=500, le=2_000_000)
    """Optional parts of a prompt are dropped until it fits this."""
    reply_seconds: float = Field(default=900.0, gt=0, le=86_400)
    """The deadline for one reply, retries included."""
    temperature: float | None = Field(default=None, ge=0, le=2)
    """Sent only if set, and never to Anthropic."""
    effort: str | None = Field(default=None, pattern=r"^[a-z]{1,20}$")
    """Reasoning effort, such as `high`. Sent only if set."""

    @model_validator(mode="after")
    def _can_be_carried_out(self) -> Self:
        if self.dollars is not None and (self.input_price is None or self.output_price is None):
            raise ValueError("a limit in dollars needs the input price and the output price")
        if self.options.stop_after is not None or self.options.seed is not None:
            raise ValueError("a run times every candidate on new inputs, so it takes no stop_after and no seed")
        return self

    def cost(self, input_tokens: int, output_tokens: int) -> float | None:
        """In dollars, or None where no price is set."""
        if self.input_price is None and self.output_price is None:
            return None
        return (input_tokens * (self.input_price or 0) + output_tokens * (self.output_price or 0)) / 1e6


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
