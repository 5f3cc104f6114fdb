"""Tests the kernel against its reference. Run this file with python or with pytest."""

import copy
import hashlib
import importlib
import importlib.util
import sys
import unittest
import warnings
from pathlib import Path
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

# The folder may have any name and lie anywhere, so it is imported by its path.
_spec: Any = importlib.util.spec_from_file_location("exported", Path(__file__).resolve().with_name("__init__.py"))
exported = sys.modules["exported"] = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(exported)
loading, agreement = (importlib.import_module(f"exported.{name}") for name in ("loading", "agreement"))
SETUP = loading.SETUP


def inputs(sizes):
    def place(x):
        return x.to(SETUP["device"], loading.DTYPE if x.is_floating_point() else None)

    call = loading.new_inputs(sizes)
    return call if loading.IS_FUNCTION and SETUP["device"] != "cpu" else tree_map_only(torch.Tensor, place, call)


def seeded(seed, function, *args, **kwargs):
    torch.manual_seed(seed)
    return function(*args, **kwargs)


def run(model, call, seed):
    """The output, and where gradients were verified, those of the inputs and weights."""
    args, kwargs = copy.deepcopy(call)
    if not SETUP["backward"]:
        with torch.no_grad():
            return seeded(seed, model, *args, **kwargs), []
    sources = [x.requires_grad_() for x in floating((args, kwargs))]
    sources += [x for x in getattr(model, "parameters", list)() if x.requires_grad]
    args, kwargs = tree_map_only(torch.Tensor, torch.clone, (args, kwargs))
    output = seeded(seed, model, *args, **kwargs)
    torch.manual_seed(seed + 1)
    loss: Any = sum((x * torch.randn(x.shape).to(x)).sum() for x in floating(output))
    return output, torch.autograd.grad(loss, sources, materialize_grads=True)


def floating(value):
    return [x for _, x in agreement.leaves(value, "") if isinstance(x, torch.Tensor) and x.is_floating_point()]


class KernelTest(unittest.TestCase):
    def setUp(self):
        self.assertTrue(SETUP["device"] == "cpu" or torch.cuda.is_available(), "This kernel needs an NVIDIA GPU.")
        tf32 = getattr(loading.problem(), "ALLOW_TF32", None) if SETUP["allow_tf32"] is None else SETUP["allow_tf32"]
        if tf32 is not None:
            torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = tf32

    def test_source_is_the_one_that_was_timed(self):
        for name, timed in loading.EVIDENCE["files"].items():
            digest = hashlib.sha256((loading.FOLDER / name).read_bytes()).hexdigest()
            self.assertEqual(digest, timed, f"{name} was edited, so the evidence is not about it.")

    def test_kernel_agrees_with_the_reference(self):
        loading.kernel()
        for init, sizes in loading.cases():
            reference = loading.placed(seeded(1, loading.new_reference, init), SETUP["device"])
            captured = copy.deepcopy(reference) if SETUP["format"] == "captured" else None
            kernel = loading.placed(seeded(1, loading.new_kernel, init, captured), SETUP["device"])
            for seed in (10, 20, 30):
                call = seeded(seed + 5, inputs, sizes)
                (got, gradients), (expected, wanted) = run(kernel, call, seed), run(reference, call, seed)
                self.assertIsNone(agreement.disagreement(call[0], got, expected), f"with {init | sizes}")
                self.assertIsNone(agreement.difference(gradients, wanted), f"in the gradients, with {init | sizes}")

    def test_drop_in_runs_the_kernel(self):
        reference, fast = self.reference_and_drop_in(any_shape=True)
        for seed in (10, 20, 30):
            call = seeded(5, inputs, loading.cases()[0][1])
            (got, _), (expected, _) = run(fast, call, seed), run(reference, call, seed)
            self.assertIsNone(agreement.disagreement(call[0], got, expected))
        self.assertEqual(getattr(fast, "forward", fast).kernel_calls, 2, "The first call goes to the reference.")

    def test_drop_in_uses_the_reference_for_what_was_not_verified(self):
        _, fast = self.reference_and_drop_in(any_shape=False)
        with torch.autocast(SETUP["device"], torch.bfloat16), warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            try:
                for _ in range(2):
                    run(fast, inputs(loading.cases()[0][1]), 10)
            except (RuntimeError, NotImplementedError):
                self.skipTest("The reference itself does not run under autocast.")
        self.assertEqual(getattr(fast, "forward", fast).kernel_calls, 0)
        self.assertTrue(any("Using the reference" in str(warning.message) for warning in caught))

    def reference_and_drop_in(self, any_shape):
        reference = loading.placed(seeded(2, loading.new_reference, loading.cases()[0][0]), SETUP["device"])
        return reference, exported.accelerate(copy.deepcopy(reference), any_shape=any_shape, frozen_weights=True)


if __name__ == "__main__":
    unittest.main()
