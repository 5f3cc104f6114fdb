import torch
from hypothesis import given
from hypothesis import strategies as st
from kernelloop.problems.task import Inputs
from kernelloop.sandbox.ipc.arena import GAP, Arena
from kernelloop.sandbox.ipc.inputs import ArrivedInputs
from kernelloop.sandbox.ipc.many_inputs import BurstLayout, joined, stacked

KINDS = {
    "plain": lambda: (torch.randn(3, 5), 2, torch.randint(9, (4,)), None),
    "other number": lambda: (torch.randn(3, 5), 3, torch.randint(9, (4,)), None),
    "scalar": lambda: (torch.randn(()),),
    "no tensors": lambda: ("sum", 0.5),
    "one channel, last": lambda: (torch.randn(2, 3, 4, 1).permute(0, 3, 1, 2),),
    "with an offset": lambda: (torch.randn(7)[1:],),
    "transposed": lambda: (torch.randn(3, 5).T,),
}


def described(inputs):
    return [(x.tolist(), x.dtype, x.stride(), x.storage_offset()) if torch.is_tensor(x) else x for x in inputs.args]


@given(st.lists(st.tuples(st.sampled_from(list(KINDS)), st.integers(1, 4)), min_size=1, max_size=3), st.data())
def test_each_call_of_a_burst_gets_its_inputs_as_they_were_drawn(lots, data):
    if data.draw(st.booleans(), label="all of one kind"):
        lots = [(lots[0][0], count) for _, count in lots]
    drawn = [[Inputs(KINDS[kind](), {}) for _ in range(count)] for kind, count in lots]
    skipped = data.draw(st.integers(0, len(drawn[0]) - 1), label="taken by an earlier burst")
    burst = joined([stacked(drawn[0])[skipped:], *map(stacked, drawn[1:])])
    wanted = [described(inputs) for lot in drawn for inputs in lot][skipped:]
    assert [*map(described, burst)] == wanted

    layout = BurstLayout(burst, GAP)
    arena = Arena(layout.end + 1, torch.device("cpu"))
    for destination, source in layout.copies(arena):
        destination.copy_(source)
    places = [(0, i * layout.pitch) if layout.is_uniform else (i, 0) for i in range(len(burst))]
    arrived = [described(ArrivedInputs(layout.encoded[i], arena, copy=False, shift=by).inputs) for i, by in places]
    arena.close()
    assert arrived == wanted


def test_plain_inputs_share_one_allocation_until_one_is_asked_for():
    burst = joined([stacked([Inputs((torch.randn(8),), {}) for _ in range(3)]) for _ in range(2)])
    assert [column.shape for column in burst.columns] == [(6, 8)] and BurstLayout(burst, GAP).is_uniform
    burst[4].args[0].zero_()
    assert burst.columns[0].all()
