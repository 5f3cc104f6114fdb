"""Which of the files in a workload's folder a process may read once it holds a kernel."""

import itertools
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

_DATA = {
    *(".safetensors", ".pt", ".pth", ".ckpt", ".gguf", ".onnx", ".npy", ".npz", ".h5", ".parquet", ".arrow", ".model"),
    *(".png", ".jpg", ".jpeg", ".webp", ".tif", ".tiff", ".wav", ".flac", ".mp3", ".ogg", ".mp4"),
    "tokenizer.json",
}
"""Native code opens these where Python cannot see it, or a run picks among them by chance."""
_MOST_ENTRIES = 20_000


def files_for_kernels(folder: Path, needed: Iterable[Path], allowed: Iterable[Path]) -> list[Path]:
    """What the plain workload `needed`, and tensors and media outside hidden folders, as far as they are `allowed`."""
    roots = set(allowed)
    data = (x for x in itertools.islice(_visible_files(folder), _MOST_ENTRIES) if {x.suffix.lower(), x.name} & _DATA)
    found = {each.resolve() for each in (*needed, *data)}
    return sorted(x for x in found if x.is_file() and not roots.isdisjoint([x, *x.parents]))


def _visible_files(folder: Path) -> Iterator[Path]:
    for parent, subfolders, names in os.walk(folder):
        subfolders[:] = [x for x in subfolders if x[0] != "." and not Path(parent, x, "pyvenv.cfg").exists()]
        yield from (Path(parent, name) for name in names if name[0] != ".")
