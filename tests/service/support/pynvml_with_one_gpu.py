"""Takes the place of `pynvml` on a Ray node that has no GPU, so that it reports one. Nothing can run on it."""

from types import SimpleNamespace

NVML_CLOCK_MEM = NVML_MEMORY_ERROR_TYPE_UNCORRECTED = NVML_VOLATILE_ECC = 0


class NVMLError(Exception):
    pass


_ANSWERS = {
    "nvmlDeviceGetCount": 1,
    "nvmlDeviceGetName": "Make-believe H100",
    "nvmlDeviceGetUUID": "GPU-make-believe",
    "nvmlDeviceGetCudaComputeCapability": (9, 0),
    "nvmlDeviceGetMemoryInfo": SimpleNamespace(total=2**30),
    "nvmlSystemGetDriverVersion": "0",
}


def __getattr__(name):
    if not name.startswith("nvml"):
        raise AttributeError(name)
    return lambda *_: _ANSWERS.get(name, 0)
