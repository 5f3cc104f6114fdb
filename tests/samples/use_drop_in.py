"""Uses the export of direct.py, whose weights have other names than the reference's."""

import copy
import warnings

import torch
from fast import accelerate
from fast.problem.problem import Model

warnings.simplefilter("ignore")


def uses_kernel(model, x):
    for _ in range(2):
        before = model.forward.kernel_calls
        torch.testing.assert_close(model(x), Model.forward(model, x))
    return model.forward.kernel_calls > before


x = torch.randn(8, 16)
model = accelerate(Model(16, 2.0))
assert model.state_dict().keys() == Model(16, 2.0).state_dict().keys()
assert not uses_kernel(model, x), "gradients"
model(x).sum().backward()
assert model.linear.weight.grad is not None

with torch.no_grad():
    assert uses_kernel(model, x)
    assert not uses_kernel(model, x[:4]), "shape"
    assert not uses_kernel(model, torch.randn(16, 8).t()), "strides"
    assert not uses_kernel(copy.deepcopy(model).double(), x.double()), "dtype"
    assert not uses_kernel(accelerate(Model(16, 2.0001)), x), "another setting"
    assert uses_kernel(accelerate(Model(16, 2.0), any_shape=True), x[:4])
    model.load_state_dict(Model(16, 2.0).state_dict(), assign=True)
    assert uses_kernel(model.eval(), x), "new weights"
with torch.inference_mode():
    assert uses_kernel(accelerate(Model(16, 2.0)), x)
