from torch import nn

from .layers.mixer import Mixer


class Net(nn.Module):
    def __init__(self, vocabulary=50, width=64):
        super().__init__()
        self.mixer = Mixer(vocabulary, width)
        self.head = nn.Linear(width, 3)

    def forward(self, x, tokens, mask):
        return self.head(self.mixer(x, tokens, mask=mask, scale=0.5))
