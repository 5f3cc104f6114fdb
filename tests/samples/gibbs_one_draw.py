"""The Gibbs sweep as one triangular solve. Its arithmetic is right, but it makes one large draw."""

import torch


class ModelNew(Model):  # noqa: F821
    def forward(self, x):
        noise = torch.randn_like(x).T
        diagonal = self.precision.diagonal()[:, None]
        known = diagonal * self.mu[:, None] + diagonal.sqrt() * noise - self.precision.triu(1) @ x.T
        return torch.linalg.solve_triangular(self.precision.tril(), known, upper=False).T
