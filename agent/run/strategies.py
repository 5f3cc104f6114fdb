"""Every way of searching: a list of proposers, which are asked in order."""

from collections.abc import Callable
from dataclasses import dataclass

from ..brief import Brief
from ..models.base import LanguageModel
from ..prompts.rendering import Prompts
from ..proposers.base import Proposer
from ..proposers.builtin import Given, Starters, Wrappers
from ..proposers.model import ModelProposer
from ..proposers.tuner import Tuner
from ..settings import RunSettings


@dataclass(frozen=True)
class RunSetup:
    brief: Brief
    settings: RunSettings
    prompts: Prompts
    model: LanguageModel | None


@dataclass(frozen=True)
class Strategy:
    applies: Callable[[RunSetup], bool]
    proposers: Callable[[RunSetup], list[Proposer]]


def _ask_model(run: RunSetup) -> list[Proposer]:
    assert run.model
    return [Tuner(run.settings.beam), ModelProposer(run.model, run.prompts, run.brief, run.settings)]


def _builtin_on_gpu(run: RunSetup) -> list[Proposer]:
    return [Starters(run.brief, run.settings.backend), Wrappers(run.brief), Tuner(run.settings.beam)]


def _builtin_on_cpu(run: RunSetup) -> list[Proposer]:
    """torch.compile comes last: it takes the very cores on which everything else is timed."""
    return [Starters(run.brief, run.settings.backend), Tuner(run.settings.beam), Wrappers(run.brief)]


STRATEGIES = {
    "model": Strategy(lambda run: run.model is not None, _ask_model),
    "builtin-gpu": Strategy(lambda run: run.brief.device_kind == "cuda", _builtin_on_gpu),
    "builtin-cpu": Strategy(lambda run: run.brief.device_kind == "cpu", _builtin_on_cpu),
}


def proposers_for(run: RunSetup) -> list[Proposer]:
    """The user's own kernel, and then those of the first strategy that applies."""
    strategy = next(each for each in STRATEGIES.values() if each.applies(run))
    return [Given(run.settings.start_from), *strategy.proposers(run)]
