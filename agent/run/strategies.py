"""Every way of searching: a list of proposers, which are asked in order."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from ...problems.formats.captured.format import recording_of
from ..brief import Brief
from ..conversation.proposer import Conversations
from ..ledger import Ledger, Memory
from ..models.base import LanguageModel
from ..prompts.rendering import Prompts
from ..proposers.asker import Asker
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
    ledger: Ledger
    note: Callable[[str], None]


@dataclass(frozen=True)
class Strategy:
    applies: Callable[[RunSetup], bool]
    proposers: Callable[[RunSetup], list[Proposer]]


def _one_shot(run: RunSetup) -> tuple[Asker, ModelProposer]:
    assert run.model
    memory = run.ledger.memory(run.brief.device_kind) if run.settings.memory else Memory()
    brief = replace(run.brief, memory=memory, against_compile=run.settings.against_compile)
    asker = Asker(run.model, run.settings, run.prompts, brief)
    return asker, ModelProposer(asker)


def _ask_model(run: RunSetup) -> list[Proposer]:
    return [Tuner(run.settings.beam), _one_shot(run)[1]]


def _converse(run: RunSetup) -> list[Proposer]:
    asker, one_shot = _one_shot(run)
    compiled = partial(run.ledger.describe, compiled=True)
    return [Tuner(run.settings.beam), Conversations(asker, one_shot, compiled, run.note)]


def _can_converse(run: RunSetup) -> bool:
    return run.model is not None and run.model.api is not None and run.settings.tools is not False


def _builtin_on_gpu(run: RunSetup) -> list[Proposer]:
    return [Starters(run.brief, run.settings.backend), Wrappers(run.brief), Tuner(run.settings.beam)]


def _builtin_on_cpu(run: RunSetup) -> list[Proposer]:
    """The proposers without a model on the CPU.

    torch.compile comes last, since it takes the cores on which all else is timed.
    """
    return [Starters(run.brief, run.settings.backend), Tuner(run.settings.beam), Wrappers(run.brief)]


STRATEGIES = {
    "conversation": Strategy(_can_converse, _converse),
    "model": Strategy(lambda run: run.model is not None, _ask_model),
    "builtin-gpu": Strategy(lambda run: run.brief.device_kind == "cuda", _builtin_on_gpu),
    "builtin-cpu": Strategy(lambda run: run.brief.device_kind == "cpu", _builtin_on_cpu),
}


def proposers_for(run: RunSetup) -> list[Proposer]:
    """The user's own kernel, and then those of the first strategy that applies."""
    strategy = next(each for each in STRATEGIES.values() if each.applies(run))
    # A model begins where the library ends.
    first = [Starters(run.brief, run.settings.backend)] if run.model and recording_of(run.brief.problem) else []
    return [Given(run.settings.start_from), *first, *strategy.proposers(run)]
