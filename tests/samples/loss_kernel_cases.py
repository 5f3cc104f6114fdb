"""Compares the loss head's Triton kernels with its plain form. Run it with TRITON_INTERPRET=1."""

import torch
from kernelloop.runtime.chunked_loss import kernel_form, loss_and_gradient
from kernelloop.runtime.loss_kernels import loss_into_gradient, scaled

CAPPED = (("div", 3.0), ("tanh", None), ("mul", 3.0), ("to", torch.float32))

torch.manual_seed(0)
for classes, epilogue, smoothing in [(1, (), 0.0), (37, CAPPED, 0.2), (20_001, (("mul", 0.5),), 0.1), (50, (), 0.0)]:
    product, target = 4 * torch.randn(3, classes), torch.randint(classes, (3,))
    target[1] = -100
    wanted = loss_and_gradient(product.double(), target, epilogue, -100, smoothing)
    loss = loss_into_gradient(product, target, *kernel_form(epilogue), smoothing, -100)
    torch.testing.assert_close([loss.double(), product.double()], [*wanted], atol=1e-6, rtol=1e-5)
assert kernel_form(CAPPED * 2) is None
torch.testing.assert_close(scaled(columns := torch.randn(70, 90).T, torch.tensor(0.3)), columns * 0.3)
