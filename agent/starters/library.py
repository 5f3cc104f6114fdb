"""Which starters are worth trying on a target of a workload, going by the weights that it holds."""

from collections.abc import Callable
from pathlib import Path
from typing import Literal

from ...problems.formats.captured.format import recording_of
from ...problems.source.catalog import Starter, standalone
from ...problems.spec import Problem

_PARTS = Path(__file__).with_name("parts")
_OPERATIONS = {"cpu": "operations_cpu.py", "cuda": "operations_triton.py"}
_ATTENTION = {f"{name}_proj.weight" for name in "qkvo"}
_MLPS = [("gate_proj", "up_proj", "down_proj"), ("gate_up_proj", "down_proj"), ("w1", "w2", "w3")]


def _is_mlp(names: set[str], within: str = "") -> bool:
    return any(all(f"{within}{each}.weight" in names for each in parts) for parts in _MLPS)


def _is_layer(names: set[str]) -> bool:
    needed = {"input_layernorm.weight", "post_attention_layernorm.weight", *(f"self_attn.{x}" for x in _ATTENTION)}
    return needed <= names and _is_mlp(names, "mlp.")


STARTERS: dict[str, tuple[str, Callable[[set[str]], bool]]] = {
    "decoder layer": ("DecoderLayer", _is_layer),
    "decode attention": ("Attention", lambda names: names >= _ATTENTION),
    "gated MLP": ("GatedMlp", _is_mlp),
    "small-batch projection": ("Projection", lambda names: names >= {"weight", "in_features"}),
    "RMS norm": (
        "RmsNorm",
        lambda names: "weight" in names and "bias" not in names and bool(names & {"eps", "variance_epsilon"}),
    ),
}
"""By label: the class in `parts/blocks.py`, and whether it may suit a module with these weights and settings."""


def library_starters(problem: Problem, device: Literal["cpu", "cuda"]) -> list[Starter]:
    recording = recording_of(problem)
    held = [set(each) for each in recording["configurations"]] if recording else []
    return [
        Starter(label, starter_source(block, device), device)
        for label, (block, suits) in STARTERS.items()
        if held and all(map(suits, held))
    ]


def starter_source(block: str, device: str) -> str:
    """One file: the device's operations, the blocks that are made of them, and the choice of block."""
    return "\n\n".join(
        [standalone(_PARTS / _OPERATIONS[device]), standalone(_PARTS / "blocks.py"), f"ModelNew = {block}\n"]
    )
