"""An embedding that Inductor only calls must train as the plain one does."""

import copy

import pytest
import torch
from kernelloop.runtime.embeddings import keep_embeddings


@pytest.mark.parametrize(
    ("settings", "is_kept"), [({}, True), ({"padding_idx": 3}, True), ({"scale_grad_by_freq": True}, False)]
)
@pytest.mark.slow
def test_the_gradient_is_the_same(settings, is_kept):
    plain, targets = torch.nn.Embedding(11, 4, **settings).bfloat16(), []

    def backend(graph, inputs):
        keep_embeddings(graph)
        targets.extend(str(node.target) for node in graph.graph.nodes)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    ours, results = copy.deepcopy(plain), []
    for model, call in ((plain, plain), (ours, torch.compile(lambda x: ours(x), backend=backend))):
        torch.manual_seed(0)
        outputs = [call(torch.randint(11, (length, 2)).T) for length in (5, 9, 14)]
        sum(each.square().sum() for each in outputs).backward()
        results.append([outputs, model.weight.grad])
    torch.testing.assert_close(*results)
    assert ("kernelloop.embedding.default" in targets) == is_kept
