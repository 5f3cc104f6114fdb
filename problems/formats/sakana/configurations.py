"""The configurations that a robust-kbench task lists. Free of torch."""

import itertools
from collections.abc import Mapping

from pydantic import BaseModel, ValidationError

from kernelloop.errors import ProblemError

from ..sizes import Configuration, Values


class _RobustConfig(BaseModel):
    single_init_configs: list[Values]
    single_input_configs: list[Values]
    single_shared_configs: list[Values] = []
    multi_init_configs: list[Values] = []
    multi_input_configs: list[Values] = []
    multi_shared_configs: list[Values] = []


def robust_configurations(files: Mapping[str, bytes], entry: str) -> list[Configuration]:
    """Whatever robust-kbench can run of `entry`, under any setting of its two switches. The default is first."""
    name = entry.replace("func_", "config_").removesuffix(".py") + ".json"
    if name not in files:
        return [Configuration({}, {})]
    try:
        config = _RobustConfig.model_validate_json(files[name])
    except ValidationError as error:
        first = error.errors()[0]
        raise ProblemError(": ".join([name, *map(str, first["loc"]), first["msg"]]) + ".") from None
    products = [
        (config.single_init_configs or [{}], config.single_input_configs or [{}], config.single_shared_configs),
        (config.single_init_configs, config.multi_input_configs, config.single_shared_configs),
        (config.multi_init_configs, config.single_input_configs, config.single_shared_configs),
        (config.multi_init_configs, config.multi_input_configs, config.multi_shared_configs),
    ]
    return [
        Configuration(init | shared, inputs | shared)
        for inits, input_list, shared_list in products
        for init, inputs, shared in itertools.product(inits, input_list, shared_list or [{}])
    ]
