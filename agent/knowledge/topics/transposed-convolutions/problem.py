import torch


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = torch.nn.ConvTranspose2d(16, 24, 3, stride=2, padding=1, output_padding=1, dtype=torch.float16)

    def forward(self, x):
        return torch.sigmoid(self.conv(x))


def get_inputs():
    return [torch.randn(2, 16, 5, 7, dtype=torch.float16)]


def get_init_inputs():
    return []
