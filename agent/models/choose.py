"""Which model a run asks. The endpoint and the key come from this machine, never from the run's settings."""

import os
from collections.abc import Callable

import httpx

from kernelloop.errors import ProblemError

from ..settings import HostSettings, RunSettings
from .base import KEY_VARIABLES, LanguageModel
from .chat import Chat
from .command import Command
from .endpoint import Address, Api, Endpoint
from .messages import Messages
from .responses import Responses

APIS: dict[str, type[Api]] = {api.name: api for api in (Chat, Responses, Messages)}
_MAKERS = {"openai": "https://api.openai.com/v1", "anthropic": "https://api.anthropic.com/v1"}


def choose_model(settings: RunSettings, host: HostSettings, note: Callable[[str], None]) -> LanguageModel | None:
    """None for a run without a model. Raises `ProblemError` if the model cannot be asked."""
    if host.command is not None:
        if settings.model is not None:
            raise ProblemError("Give a model or a command, not both.")
        return Command(host.command, settings.reply_seconds)
    if settings.model is None:
        if host.base_url is not None:
            raise ProblemError("A base URL needs a model too, such as openai/NAME.")
        return None
    if settings.needs_base_url and not host.base_url:
        message = "Its model was asked at a base URL, which is not stored. Give --base-url again."
        raise ProblemError(message, "needs_base_url")
    provider = settings.model.partition("/")[0]
    base_url = host.base_url or os.environ.get(f"{provider.upper()}_BASE_URL")
    variable = KEY_VARIABLES[provider]
    key = os.environ.get(variable, "").strip()
    if not key and not base_url:
        raise ProblemError(f"{settings.model} needs a key in {variable}, or the base URL of a server.", "missing_key")
    if not (key.isascii() and key.isprintable()):
        raise ProblemError(f"{variable} holds characters that no key has.", "bad_key")
    address = Address(_checked(base_url or _MAKERS[provider]), key)
    at_openai = httpx.URL(address.base_url).host.endswith(".openai.com")
    usual = "messages" if provider == "anthropic" else "responses" if at_openai else "chat"
    return Endpoint(APIS[settings.api or usual](settings, address), note)


def _checked(base_url: str) -> str:
    try:
        url = httpx.URL(base_url)
        if url.scheme in ("http", "https") and url.host:
            # An address is often given without the version.
            return str(url.copy_with(path="/v1")) if url.path == "/" else base_url
    except httpx.InvalidURL:
        pass
    raise ProblemError("The base URL must be like http://127.0.0.1:8080/v1.", "bad_url")
