"""As wav2vec 2.0 trains: numpy chooses what to hide, sizes depend on the labels, and the loss turns cuDNN off."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn


class Transcriber(nn.Linear):
    def forward(self, frames, labels):
        kept = torch.from_numpy(np.random.rand(*frames.shape[:2], 1) > 0.3)
        scores, is_label = super().forward(frames * kept).log_softmax(-1), labels > 0
        with torch.backends.cudnn.flags(enabled=False):
            return F.ctc_loss(scores, labels.masked_select(is_label), torch.full((2,), len(frames)), is_label.sum(1))


def get_model():
    return Transcriber(8, 6)


@torch.enable_grad()
def run(model):
    model.zero_grad()
    (loss := model(torch.randn(12, 2, 8), torch.tensor([[1, 2, 3], [4, 5, 0]]))).backward()
    return loss.detach()
