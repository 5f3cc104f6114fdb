"""GPU MODE's `task.yml`. Free of torch."""

import functools
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from kernelloop.errors import ProblemError

from ...plain_yaml import load_yaml

MANIFEST = "task.yml"


class TaskFile(BaseModel):
    name: str = Field(pattern=r"^\w[\w.-]*$")
    source: str


class Manifest(BaseModel):
    model_config = ConfigDict(coerce_numbers_to_str=True)

    files: list[TaskFile] = Field(max_length=100)
    lang: str = "py"
    description: str = ""
    tests: list[dict[str, Any]] = []
    benchmarks: list[dict[str, Any]] = []
    ranking_by: Literal["last", "mean", "geom"] = "last"
    multi_gpu: bool = False
    test_timeout: float = Field(default=180, gt=0)
    benchmark_timeout: float = Field(default=180, gt=0)

    @model_validator(mode="before")
    @classmethod
    def _empty_means_unset(cls, fields: Any) -> Any:
        return (
            {key: value for key, value in fields.items() if value is not None} if isinstance(fields, dict) else fields
        )

    def task_files(self) -> list[TaskFile]:
        return [file for file in self.files if file.source != "@SUBMISSION@"]


@functools.lru_cache(64)
def parse_manifest(text: str) -> Manifest:
    try:
        manifest = Manifest.model_validate(load_yaml(MANIFEST, text))
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"])) or "top level"
        raise ProblemError(f"{MANIFEST} is not a GPU MODE task: {place}: {first['msg']}.") from None
    if manifest.multi_gpu:
        raise ProblemError("This task needs several GPUs at once, and an attempt runs on one.", "unsupported")
    if manifest.lang != "py":
        raise ProblemError(f"Only tasks with lang: py can be judged, and this one has {manifest.lang}.", "unsupported")
    if not manifest.tests and not manifest.benchmarks:
        raise ProblemError(f"{MANIFEST} lists no tests and no benchmarks.")
    return manifest
