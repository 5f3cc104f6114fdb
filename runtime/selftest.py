"""The tests that a package's `test_kernel.py` runs."""

import copy
import hashlib
import unittest
import warnings
from typing import Any

import torch

from .agreement import difference, output_fault
from .drop_in import DropIn
from .gradients import differentiable, gradients_of
from .loading import DTYPES, Kernel, placed
from .stand_in import bare_copy
from .tensors.tree import clone_tensors, leaves, map_tensors


class KernelTests(unittest.TestCase):
    kernel: Kernel
    __test__ = False

    def setUp(self) -> None:
        self.manifest, self.guard = self.kernel.manifest, self.kernel.manifest["guards"][0]
        tf32 = self.manifest["allow_tf32"]
        if (tf32 := getattr(self.kernel.problem, "ALLOW_TF32", None) if tf32 is None else tf32) is not None:
            torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = tf32

    def test_source_is_the_one_that_was_timed(self) -> None:
        for name, timed in self.manifest["files"].items():
            digest = hashlib.sha256((self.kernel.folder / name).read_bytes()).hexdigest()
            self.assertEqual(digest, timed, f"{name} was edited, so the evidence is not about it.")

    def test_kernel_agrees_with_the_reference(self) -> None:
        for init, sizes in self._cases():
            self.kernel.module()
            reference = self._reference(init)
            candidate = self._placed(_seeded(1, self.kernel.new_candidate, init, bare_copy(reference, {})))
            for seed in (10, 20, 30):
                call = self._inputs(sizes, seed + 5)
                (got, gradients), (expected, wanted) = (self._run(x, call, seed) for x in (candidate, reference))
                self.assertIsNone(output_fault(self.kernel, call[0], got, expected), f"with {init | sizes}")
                self.assertIsNone(difference(gradients, wanted, self.manifest["bounds"]), f"with {init | sizes}")

    def test_drop_in_runs_the_kernel(self) -> None:
        init, sizes = self._cases()[0]
        reference = self._reference(init)
        fast = DropIn(copy.deepcopy(reference), self.kernel, any_shape=True, frozen_weights=True)
        for seed in (10, 20, 30):
            call = self._inputs(sizes, 5)
            (got, _), (expected, _) = self._run(fast, call, seed), self._run(reference, call, seed)
            self.assertIsNone(output_fault(self.kernel, call[0], got, expected))
        self.assertGreaterEqual(fast.kernel_calls, 1, f"The reference served every call: {dict(fast.reference_calls)}")

    def test_drop_in_uses_the_reference_for_what_was_not_verified(self) -> None:
        init, sizes = self._cases()[0]
        fast = DropIn(self._reference(init), self.kernel, frozen_weights=True)
        with torch.autocast(self.manifest["device"], torch.bfloat16), warnings.catch_warnings(action="ignore"):
            try:
                for _ in range(2):
                    self._run(fast, self._inputs(sizes, 5), 10)
            except (RuntimeError, NotImplementedError):
                self.skipTest("The reference itself does not run under autocast.")
        self.assertEqual((fast.kernel_calls, fast.reference_calls.total()), (0, 2))

    def _cases(self) -> list[list[dict[str, Any]]]:
        if not self.manifest["has_test_data"]:
            self.skipTest("It needs the recorded weights and inputs. Export with --test-data to get them.")
        self.assertTrue(self.manifest["device"] == "cpu" or torch.cuda.is_available(), "It needs an NVIDIA GPU.")
        return self.kernel.cases()

    def _placed(self, model: Any) -> Any:
        return placed(model, self.manifest["device"], self.guard["precision"])

    def _reference(self, init: dict[str, Any]) -> Any:
        return self._placed(_seeded(1, self.kernel.new_reference, init))

    def _inputs(self, sizes: dict[str, Any], seed: int) -> Any:
        device, dtype = self.manifest["device"], DTYPES.get(self.guard["precision"] or "")
        call = _seeded(seed, self.kernel.new_inputs, sizes)
        if self.kernel.is_function and device != "cpu":
            return call
        return clone_tensors(call, lambda x: x.to(device, dtype if x.is_floating_point() and x.itemsize > 1 else None))

    def _run(self, model: Any, call: Any, seed: int) -> tuple[Any, dict[str, Any]]:
        """The output, and where gradients were verified, those of the inputs and weights."""
        call = clone_tensors(call)
        if "gradients" not in self.guard["held"]:
            with torch.no_grad():
                return _seeded(seed, model, *call[0], **call[1]), {}
        call = map_tensors(lambda x: x.requires_grad_(x.is_floating_point()), call)
        args, kwargs = map_tensors(torch.clone, call)
        output = _seeded(seed, model, *args, **kwargs)
        sources = differentiable([call, [*getattr(model, "parameters", list)()]])
        found = [
            torch.zeros_like(x) if y is None else y for x, y in zip(sources, gradients_of(output, sources), strict=True)
        ]
        return output, dict(leaves(found, "gradients"))


def _seeded(seed: int, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    torch.manual_seed(seed)
    return function(*args, **kwargs)
