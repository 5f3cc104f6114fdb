"""Eigenvalues and eigenvectors of a batch of small symmetric matrices, judged by their invariants."""

import torch
import torch.nn as nn


class Model(nn.Module):
    def forward(self, a):
        """Returns the eigenvalues in ascending order, and a matrix whose columns are the eigenvectors."""
        values, vectors = torch.linalg.eigh(a)
        return values, vectors


batch_size = 512
size = 32

SHAPES = [{"spectrum": "spread"}, {"spectrum": "repeated", "weight": 0}]


def get_inputs(spectrum="spread"):
    a = torch.randn(batch_size, size, size)
    if spectrum == "repeated":
        # A change of rank 2 to the identity leaves all but two eigenvalues equal.
        a = torch.eye(size) + a[..., :2] @ a[..., :2].mT
    return [(a + a.mT) / 2]


def get_init_inputs():
    return []


def check_output(inputs, output):
    """Eigenvectors are not unique, so any orthogonal Q with A Q = Q diag(values) is right."""
    (a,) = inputs
    if not isinstance(output, (tuple, list)) or len(output) != 2:
        return "the output must be a pair: (eigenvalues, eigenvectors)"
    for name, part, shape in zip(("eigenvalues", "eigenvectors"), output, (a.shape[:-1], a.shape), strict=True):
        if not isinstance(part, torch.Tensor) or part.shape != shape or part.dtype != a.dtype:
            return f"the {name} must be a {a.dtype} tensor of shape {list(shape)}"
        if not part.isfinite().all():
            return f"the {name} hold inf or NaN"

    values, q = (part.double() for part in output)
    if (unsorted := (values.diff() < 0).any(dim=-1)).any():
        return f"the eigenvalues of matrix {int(unsorted.int().argmax())} are not in ascending order"

    # A backward-stable solver errs by a small multiple of n * eps.
    bound = 20 * a.shape[-1] * torch.finfo(a.dtype).eps
    a = a.double()
    norm = torch.linalg.matrix_norm(a).clamp_min(torch.finfo(a.dtype).tiny)
    errors = {
        "Q is not orthogonal: max |Q^T Q - I|": (q.mT @ q - torch.eye(a.shape[-1], device=a.device)).abs().amax((1, 2)),
        "A Q is not Q diag(values): relative residual": torch.linalg.matrix_norm(a @ q - q * values[:, None]) / norm,
    }
    for fault, error in errors.items():
        if error.max() > bound:
            return f"{fault} is {error.max():.2g} in matrix {int(error.argmax())}, and the bound is {bound:.2g}"
    return None
