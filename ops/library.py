"""Which blocks may suit a module, going by the names that it holds, and the files that each needs. Free of torch."""

from collections.abc import Callable
from pathlib import Path

_FOLDER = Path(__file__).parent
_ATTENTION = {f"{name}_proj.weight" for name in "qkvo"}
_MLPS = [("gate_proj", "up_proj", "down_proj"), ("gate_up_proj", "down_proj"), ("w1", "w2", "w3")]


def _is_mlp(names: set[str], within: str = "") -> bool:
    return any(all(f"{within}{each}.weight" in names for each in parts) for parts in _MLPS)


def _is_layer(names: set[str]) -> bool:
    needed = {"input_layernorm.weight", "post_attention_layernorm.weight", *(f"self_attn.{x}" for x in _ATTENTION)}
    return needed <= names and _is_mlp(names, "mlp.")


BLOCKS: dict[str, tuple[str, Callable[[set[str]], bool]]] = {
    "decoder layer": ("DecoderLayer", _is_layer),
    "decode attention": ("Attention", lambda names: names >= _ATTENTION),
    "gated MLP": ("GatedMlp", _is_mlp),
    "small-batch projection": ("Projection", lambda names: names >= {"weight", "in_features"}),
    "RMS norm": (
        "RmsNorm",
        lambda names: "weight" in names and "bias" not in names and bool(names & {"eps", "variance_epsilon"}),
    ),
}
"""By label: the class in `blocks.py`, and whether it may suit a module with these weights and settings."""


def files_for(device: str) -> dict[str, str]:
    """The text of the blocks and of one device's kernels, by path."""
    paths = [
        _FOLDER / "__init__.py",
        _FOLDER / "blocks.py",
        *_FOLDER.glob(f"{device}.*"),
        *_FOLDER.glob(f"{device}/*.py"),
    ]
    return {path.relative_to(_FOLDER).as_posix(): path.read_text(encoding="utf-8") for path in sorted(paths)}
