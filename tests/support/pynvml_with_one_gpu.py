"""Takes the place of `pynvml` on a Ray node that has no GPU, so that it reports one. Nothing can run on it."""

from types import SimpleNamespace


class NVMLError(Exception):
    pass


_ANSWERS = {
    "nvmlDeviceGetCount": 1,
    "nvmlDeviceGetName": "Make-believe H100",
    "nvmlDeviceGetUUID": "GPU-make-believe",
    "nvmlDeviceGetCudaComputeCapability": (9, 0),
    "nvmlDeviceGetMemoryInfo": SimpleNamespace(total=2**30),
    "nvmlDeviceGetMigMode": [-1, -1],
    "nvmlSystemGetDriverVersion": "0",
}


def __getattr__(name):
    if name.startswith("NVML_"):
        return 0
    if not name.startswith("nvml"):
        raise AttributeError(name)
    return lambda *_: _ANSWERS.get(name, 0)
