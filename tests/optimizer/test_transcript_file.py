import io
import random

import pytest
import torch
from kernelloop.optimizer.workload import transcript_file
from kernelloop.optimizer.workload.transcript import Returned
from kernelloop.runtime.tensors.kinds import same_bits

DTYPES = [torch.bool, torch.int64, torch.bfloat16, torch.float8_e4m3fn, torch.float64]


def written(transcript):
    transcript_file.write_transcript(transcript, file := io.BytesIO())
    return file.getvalue()


@pytest.mark.parametrize("seed", range(20))
def test_a_transcript_arrives_whole(seed, monkeypatch):
    monkeypatch.setattr(transcript_file, "_pieces_of", lambda x, own=transcript_file._pieces_of: [
        part for piece in own(x) for part in piece.split(7)
    ])  # fmt: skip
    chance = random.Random(seed)
    shapes = [[chance.randrange(5) for _ in range(chance.randrange(4))] for _ in range(6)]
    tensors = {f"a\n{at}": (9 * torch.randn(x)).to(chance.choice(DTYPES)) for at, x in enumerate(shapes)}
    tensors["columns"] = torch.randn(3, 4)[:, :1].T
    (got,) = transcript_file.read_transcript(io.BytesIO(written([Returned("run", tensors | {"text": "x"})])), "cpu")
    assert (got.caller, got.outputs.pop("text"), [*got.outputs]) == ("run", "x", [*tensors])
    assert all(map(same_bits, got.outputs.values(), tensors.values()))


@pytest.mark.parametrize("damage", [lambda x: x[:-1], lambda x: x.replace(b"float32", b"load"), lambda x: x[1:]])
def test_a_damaged_file_is_refused(damage):
    with pytest.raises(ValueError, match=r"ends early|not a dtype|Extra data"):
        transcript_file.read_transcript(io.BytesIO(damage(written([Returned("run", {"x": torch.ones(3)})]))), "cpu")
