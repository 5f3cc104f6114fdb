"""Faults for a transformers decoder. `package_with` makes a package whose `accelerate` plants one."""

import shutil
from pathlib import Path

import torch


def small_mlps(model):
    for layer in model.model.layers:
        layer.mlp.register_forward_hook(lambda module, args, output: output * 0.9)


def skipped_layer(model):
    layers = model.model.layers
    layers[len(layers) // 2].register_forward_hook(lambda module, args, output: args[0])


def from_the_tenth_token(model):
    """The MLPs are 10% too small, but only once nine tokens of an answer are there."""
    tokens = [0]

    def count(module, args):
        tokens[0] = 1 if args[0].shape[1] > 1 else tokens[0] + 1

    model.model.embed_tokens.register_forward_pre_hook(count)
    for layer in model.model.layers:
        layer.mlp.register_forward_hook(lambda module, args, output: output * 0.9 if tokens[0] >= 10 else output)


def zeros(model):
    model.lm_head.register_forward_hook(lambda module, args, output: torch.zeros_like(output))


FAULTS = [small_mlps, skipped_layer, from_the_tenth_token, zeros]


def package_with(fault, folder):
    (package := Path(folder, fault.__name__, "planted")).mkdir(parents=True)
    shutil.copy(__file__, package / "faults.py")
    (package / "__init__.py").write_text(
        f"from .faults import {fault.__name__} as plant\n\nbuild = list\naccelerate = lambda model, **_: plant(model)\n"
    )
    return package
