"""The table of operators, and the files that their kernels need. Free of torch."""

from pathlib import Path

OPERATORS: dict[str, dict[str, list[int]]] = {
    "experts": {},
    "attention": {},
    "self_attention": {},
    "convolution": {},
    "linear": {"block_n": [2, 4, 8]},
    "modulation": {},
    "norm": {},
}
"""Each is a folder here. Their patterns are tried in this order. The values are the knobs of an operator's GPU kernel,
which the tuner searches: a keyword argument, and its choices with the default first."""

_FOLDER = Path(__file__).parent
_COMMON = ["__init__.py", "activations.py", "dispatch.py"]
_COMMON_BY_DEVICE = {"cpu": ["cpu_extension.py", "cpu_common.cpp"], "cuda": ["launching.py"]}


def files_for(device: str) -> dict[str, str]:
    """The text of all kernels for one device, by path. All go together, so that a CPU builds them only once."""
    paths = [_FOLDER / name for name in (*_COMMON, *_COMMON_BY_DEVICE[device])]
    left_out = {"pattern", *_COMMON_BY_DEVICE} - {device}
    paths += [x for name in OPERATORS for x in (_FOLDER / name).glob("*.*") if x.stem.split("_")[0] not in left_out]
    return {path.relative_to(_FOLDER).as_posix(): path.read_text(encoding="utf-8") for path in sorted(paths)}
