import torch


class ModelNew(Model):
    def forward(self, x):
        # The mean of x @ W.T over its columns is x times the mean row of W.
        return torch.addmv(self.linear.bias.mean(), x, self.linear.weight.mean(dim=0)).unsqueeze(1)
