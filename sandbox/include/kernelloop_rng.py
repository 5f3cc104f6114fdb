"""Draw, inside a Triton kernel, the numbers that torch's own CUDA calls would give, and move the generator to match.

    @triton.jit
    def step(x, n, noise, BLOCK: tl.constexpr):
        i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        tl.store(x + i, tl.load(x + i, i < n) + rng.randn(noise, i), i < n)

    step[grid](x, n, rng.reserve_draws(n), BLOCK=1024)  # x += torch.randn(n)

Reserve on every forward call, in the reference's order. `elements` counts a tensor's elements in memory order, and
`call` counts the successive torch calls that one reservation stands for. `kernelloop/draws.cuh` explains the layout.
This file needs only torch and Triton, so that it can be exported with a kernel.
"""

# Triton kernels are not Python to a type checker.
# pyright: reportMissingImports=false, reportInvalidTypeForm=false, reportArgumentType=false
# pyright: reportAttributeAccessIssue=false, reportOptionalMemberAccess=false, reportOptionalOperand=false
# pyright: reportCallIssue=false, reportGeneralTypeIssues=false, reportOperatorIssue=false

import ctypes
import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice

_ROUNDS_TO_ONE = {torch.float16: 1 - 2**-12, torch.bfloat16: 1 - 2**-9}
_UNIT = tl.constexpr(2.0**-32)
_TURN = tl.constexpr(2.0**-32 * 6.2831854820251465)


class Reservation(NamedTuple):
    """A stretch of the generator's stream, to be passed to a kernel as one argument. Its fields are private."""

    # Integers are disguised by `_hide`. During graph capture, the two words of the seed are the addresses of the
    # seed and of a base offset, which torch fills before each replay.
    seed_low: int
    seed_high: int
    captured: int
    first_block: int
    call_blocks: int
    threads: int
    piece_starts: tuple[int, ...]
    piece_blocks: tuple[int, ...]
    width: Any
    threshold: float
    scale: float
    """What dropout multiplies the kept elements by."""


def reserve_draws(numel: int, calls: int = 1, dtype: torch.dtype = torch.float32) -> Reservation:
    """Stands for `calls` successive calls of rand, randn, exponential_ or bernoulli_(p), each on `numel` elements."""
    if dtype == torch.float64 or dtype.is_complex:
        raise ValueError(f"kernelloop_rng does not draw {dtype}; <kernelloop/rng.cuh> covers float64")
    threads = _grid_threads(numel)
    limit = (2**31 - 2) // dtype.itemsize + 1
    # Before it splits a tensor, torch reserves for the whole and uses none of it.
    blocks = _launch_blocks(numel, threads) if numel > limit else 0
    start, pieces = 0, []
    for size in _piece_sizes(numel, limit):
        pieces.append((start, blocks))
        start += size
        blocks += _launch_blocks(size, threads)
    return _reserve(blocks, calls, threads, pieces=pieces, threshold=_ROUNDS_TO_ONE.get(dtype, 1.0))


def reserve_bernoulli(numel: int, calls: int = 1) -> Reservation:
    """Stands for `calls` successive calls of torch.bernoulli on a tensor of `numel` probabilities."""
    return _reserve(3 if numel else 0, calls, _grid_threads(numel), width=0)


def reserve_dropout(x: torch.Tensor, p: float, calls: int = 1) -> Reservation:
    """Stands for `calls` successive calls of F.dropout(x, p). The values of `x` do not matter."""
    if not 0 <= p <= 1:
        raise ValueError(f"a dropout probability lies between 0 and 1, not {p}")
    if x.dtype == torch.float64:
        raise ValueError("kernelloop_rng does not draw torch.float64; <kernelloop/rng.cuh> covers it")
    numel, size = x.numel(), x.element_size()
    width = 16 // size if x.is_contiguous() or torch.empty_like(x, device="meta").stride() == x.stride() else 1
    while width > 1 and (x.data_ptr() % (width * size) or numel % width):
        width //= 2
    threads, kept = _grid_threads(numel), ctypes.c_float(1 - p).value
    blocks = _launch_blocks(numel, threads) if 0 < p < 1 else 0
    return _reserve(blocks, calls, threads, width=width, threshold=kept if p else 2.0, scale=1 / kept if kept else 0.0)


def repeat(passes: int, *body: Reservation) -> list[Reservation]:
    """Extend one reserved pass of a loop that mixes kinds or sizes of draw. In the results, `call` counts passes."""
    blocks = sum((reservation.call_blocks - _hide(0)) >> 1 for reservation in body)
    _reserve(blocks, passes - 1, 0)
    return [reservation._replace(call_blocks=_hide(blocks)) for reservation in body]


def _hide(value: int) -> int:
    # Triton compiles anew for integers that equal 1, divide by 16 or need another type. These never do.
    return 1 << 62 | value << 1 | 1


@functools.cache
def _resident_threads(device: int) -> int:
    properties = torch.cuda.get_device_properties(device)
    return properties.multi_processor_count * (properties.max_threads_per_multi_processor // 256 * 256)


def _grid_threads(numel: int) -> int:
    if numel < 0:
        raise ValueError(f"cannot reserve {numel} elements")
    return min(max(numel + 255, 256) // 256 * 256, _resident_threads(torch.cuda.current_device()))


def _launch_blocks(numel: int, threads: int) -> int:
    return -(-numel // (4 * threads))


def _piece_sizes(numel: int, limit: int) -> Iterator[int]:
    if numel <= limit:
        yield numel
    else:
        yield from _piece_sizes(numel // 2, limit)
        yield from _piece_sizes(numel - numel // 2, limit)


def _reserve(
    blocks: int,
    calls: int,
    threads: int,
    *,
    pieces: list[tuple[int, int]] | None = None,
    width: int = 1,
    threshold: float = 1.0,
    scale: float = 1.0,
) -> Reservation:
    if calls < 0:
        raise ValueError(f"cannot reserve {calls} calls")
    *state, offset = _advance(4 * blocks * calls)
    starts, skipped = zip(*(pieces or [(0, 0)]), strict=True)
    numbers = map(_hide, (*state, offset // 4, blocks, threads))
    return Reservation(
        *numbers, tuple(map(_hide, starts)), tuple(map(_hide, skipped)), tl.constexpr(width), threshold, scale
    )


def _advance(length: int) -> tuple[int, int, bool, int]:
    """Move the generator on. Returns the seed's two words, whether a graph is being captured, and the old offset."""
    generator = torch.cuda.default_generators[torch.cuda.current_device()]
    if torch.cuda.is_current_stream_capturing():
        state = _philox_cuda_state()(generator._cdata, length)
        return state.seed, state.offset, True, state.offset_in_graph
    seed, offset = generator.initial_seed(), generator.get_offset()
    generator.set_offset(offset + length)
    return seed & 0xFFFFFFFF, seed >> 32, False, offset


class _PhiloxCudaState(ctypes.Structure):
    _fields_ = (
        ("seed", ctypes.c_uint64),
        ("offset", ctypes.c_uint64),
        ("offset_in_graph", ctypes.c_uint64),
        ("captured", ctypes.c_bool),
    )


@functools.cache
def _philox_cuda_state() -> Any:
    # torch 2.11 has no Python call that reserves during capture, so this is the C++ method that its kernels use.
    library = ctypes.PyDLL(str(Path(torch.__file__).parent / "lib" / "libtorch_cuda.so"))
    method = library["_ZN2at17CUDAGeneratorImpl17philox_cuda_stateEm"]
    method.argtypes, method.restype = (ctypes.c_void_p, ctypes.c_uint64), _PhiloxCudaState
    return method


@triton.jit
def _show(hidden):
    return (hidden >> 1) & 0x1FFFFFFFFFFFFFFF


@triton.jit
def _philox(draws, call, thread, block):
    low, high, captured = _show(draws.seed_low), _show(draws.seed_high), _show(draws.captured) != 0
    captured_seed = tl.load(low.to(tl.pointer_type(tl.int64)), mask=captured, other=0)
    captured_offset = tl.load(high.to(tl.pointer_type(tl.int64)), mask=captured, other=0)
    seed = tl.where(captured, captured_seed, low | (high << 32))
    counter = _show(draws.first_block) + (captured_offset >> 2) + _show(draws.call_blocks) * call + block
    counter, thread = tl.broadcast(counter, thread.to(tl.uint32))
    return tl.philox(seed, counter.to(tl.uint32), (counter >> 32).to(tl.uint32), thread, tl.zeros_like(thread))


@triton.jit
def _locate(draws, elements, call):
    """The Philox block of each element, as four words, and the element's lane in it."""
    if draws.width == 0:
        thread, position = elements // 4, elements % 4
    else:
        local, skipped = elements, 0
        if len(draws.piece_starts) > 1:
            for piece in tl.static_range(len(draws.piece_starts)):
                start = _show(draws.piece_starts[piece])
                local = tl.where(elements >= start, elements - start, local)
                skipped = tl.where(elements >= start, _show(draws.piece_blocks[piece]), skipped)
        chunk, threads = local // draws.width, _show(draws.threads).to(tl.int32)
        thread, position = chunk % threads, chunk // threads
        if draws.width == 8:
            position = position * 8 + local % 8
        elif draws.width > 1:
            position = position * 4 + local % draws.width
        position = position + 4 * skipped
    a, b, c, d = _philox(draws, call, thread, position >> 2)
    return a, b, c, d, position & 3


@triton.jit
def _scaled(bits, step: tl.constexpr):
    """In (0, step * 2**32]."""
    return tl.fma(bits.to(tl.float32), tl.full((), step, tl.float32), tl.full((), step / 2, tl.float32))


@triton.jit
def _uniform(draws, elements, call):
    a, b, c, d, lane = _locate(draws, elements, call)
    return _scaled(tl.where(lane < 2, tl.where(lane == 0, a, b), tl.where(lane == 2, c, d)), _UNIT)


@triton.jit
def rand(draws, elements, call=0):
    """torch.rand. For float16 and bfloat16, round the result to that type; so too for the functions below."""
    u = _uniform(draws, elements, call)
    return tl.where(u >= draws.threshold, 0.0, u)


@triton.jit
def randn(draws, elements, call=0):
    """torch.randn."""
    a, b, c, d, lane = _locate(draws, elements, call)
    radius = tl.sqrt_rn(-2.0 * libdevice.log(_scaled(tl.where(lane < 2, a, c), _UNIT)))
    angle = _scaled(tl.where(lane < 2, b, d), _TURN)
    wave = tl.where((lane & 1) == 1, libdevice.fast_cosf(angle), libdevice.fast_sinf(angle))
    return tl.fma(wave, radius, tl.zeros_like(wave))


@triton.jit
def exponential(draws, elements, call=0):
    """exponential_(1), which is also what torch.multinomial draws for one sample: argmax(probabilities / this)."""
    u = _uniform(draws, elements, call)
    return tl.where(u >= 1 - 2.0**-24, 2.0**-24, -libdevice.fast_logf(u))


@triton.jit
def bernoulli(draws, p, elements, call=0):
    """bernoulli_(p) after `reserve_draws`, and torch.bernoulli(p) after `reserve_bernoulli`."""
    u = _uniform(draws, elements, call)
    return u <= p if draws.width == 0 else u < p


@triton.jit
def keep(mask, elements, call=0):
    """Whether dropout keeps each element. Its output is `x * keep(mask, elements) * mask.scale`."""
    return _uniform(mask, elements, call) < mask.threshold
