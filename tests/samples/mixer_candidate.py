import torch


class ModelNew(torch.nn.Module):
    def __init__(self, module):
        super().__init__()
        self.embed, self.norm, self.gain = module.embed, module.norm, module.gain

    def forward(self, x, tokens, *, mask, scale):
        from shop.activations import squared_relu

        return torch.addcmul(x, squared_relu(self.norm(x + self.embed(tokens))), self.gain * scale) * mask[..., None]
