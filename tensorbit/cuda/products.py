"""The CUDA kernels that multiply by a stored matrix, or expand one. They keep the conventions of kernels.py."""

# mypy: disable-error-code="assignment, operator, return-value"

from functools import cache
from typing import Any

import numpy as np
from numba import cuda

from tensorbit.cuda.kernels import ROW_THREADS, THREADS, device, thread_index, two_of_four_mask
from tensorbit.pattern import STEP, STRIP, TILE, Array, Packing

BF16, FP16, FP32 = range(3)
EACH_BYTE = 0x01010101


@device
def _sign_extended(value: int, bits: int) -> int:
    sign = 1 << (bits - 1)
    return (value ^ sign) - sign


@cache
def _decoder(kind: int) -> Any:
    @device
    def decode(stored: int) -> float:
        """The float that some sign-extended bits stand for."""
        if kind == BF16:
            return np.int32(stored << 16).view(np.float32)
        if kind == FP16:  # move the fields into place; the product corrects the exponent's bias
            return np.int32((stored << 13) & ~0x70000000).view(np.float32) * np.float32(2.0**112)
        return np.int32(stored).view(np.float32)

    return decode


@device
def _write_tile(total: float, rows: int, out: Array) -> None:
    """Add up the threads' totals for each row of this block's tile and token."""
    sums = cuda.shared.array(THREADS, np.float32)
    row = np.int64(cuda.blockIdx.x) * TILE + cuda.threadIdx.x
    sums[cuda.threadIdx.x] = total
    cuda.syncthreads()
    if cuda.threadIdx.x < TILE and row < rows:
        for other in range(1, ROW_THREADS):
            total += sums[other * TILE + cuda.threadIdx.x]
        out[np.int64(cuda.blockIdx.y) * rows + row] = total


@cache
def multiply(n: int, m: int, kind: int) -> Any:
    """16-bit 2:4 values come as int32, a group's pair in one load."""
    decode = _decoder(kind)
    per_word = 32 // m
    two_of_four = (n, m) == (2, 4)
    paired = two_of_four and kind != FP32

    @cuda.jit
    def kernel(x: Array, values: Array, positions: Array, rows: int, groups: int, out: Array) -> None:
        """A block of threads takes one tile for one token. The threads of a row take its words in turn."""
        tile = np.int64(cuda.blockIdx.x)
        token = np.int64(cuda.blockIdx.y)
        lane = cuda.threadIdx.x % TILE
        words = (groups + per_word - 1) // per_word
        total = np.float32(0)
        for word in range(cuda.threadIdx.x // TILE, words, ROW_THREADS):
            codes = np.int64(positions[(tile * words + word) * TILE + lane])
            for in_word in range(per_word):
                group = word * per_word + in_word
                if group < groups:
                    code = codes >> (in_word * m)
                    at = (tile * groups + group) * TILE + lane
                    start = (token * groups + group) * m
                    if paired:
                        both = np.int64(values[at])
                        total += decode(_sign_extended(both & 0xFFFF, 16)) * x[start + (code & 3)]
                        total += decode(both >> 16) * x[start + (code >> 2 & 3)]
                    else:
                        mask = two_of_four_mask(code) if two_of_four else code
                        slot = 0
                        for i in range(m):
                            if mask >> i & 1 and slot < n:
                                total += decode(np.int64(values[at * n + slot])) * x[start + i]
                                slot += 1
        _write_tile(total, rows, out)

    return kernel


@device
def _fields(values: Array, vector: int, width: int, step: int, lane: int) -> int:
    """One plane's bits of a step's four codes, at the bottom of four bytes. The plane starts at `vector`."""
    bits_before = step * width
    word = np.int64(values[(vector + (bits_before >> 3)) * TILE + lane])
    return (word >> (8 - width - (bits_before & 7))) & (((1 << width) - 1) * EACH_BYTE)


@device
def _byte(word: int, index: int) -> int:
    return (word >> (8 * index)) & 0xFF


@cache
def _step_reader(packing: Packing) -> Any:
    sparse, vectors = packing.sparse, packing.vectors
    low_width = packing.planes[0].width
    high_width = packing.bits - low_width
    high_vector = packing.planes[-1].first_vector

    @device
    def read(values: Array, positions: Array, strip: int, lane: int, step: int) -> tuple[int, int]:
        """One row's step of a strip: four codes in the bytes of a word, and their columns in the strip likewise."""
        codes = _fields(values, strip * vectors, low_width, step, lane)
        if high_width:
            codes |= _fields(values, strip * vectors + high_vector, high_width, step, lane) << low_width
        if not sparse:
            return codes, 0x03020100 + 4 * step * EACH_BYTE
        word = np.int64(positions[(strip * 2 + step // 4) * TILE + lane])
        in_group = (word >> (2 * (step % 4))) & (3 * EACH_BYTE)
        return codes, in_group + 0x04040000 + 8 * step * EACH_BYTE

    return read


@cache
def _level_decoder(packing: Packing) -> Any:
    even = not packing.codebook
    bits = packing.bits
    # A table lies in four words. In constant memory, threads that want different entries would take turns.
    padded = np.zeros(32, np.int8)
    padded[: len(packing.codebook)] = packing.codebook
    from_0, from_8, from_16, from_24 = padded.view(np.int64).tolist()
    wide = len(packing.codebook) > 16

    @device
    def level_of(code: int) -> int:
        if even:
            return _sign_extended(code, bits)
        word = from_8 if code & 8 else from_0
        if wide and code & 16:
            word = from_24 if code & 8 else from_16
        return _sign_extended(_byte(np.int64(word), code & 7), 8)

    return level_of


@cache
def expand(packing: Packing) -> Any:
    """`values` and `positions` come as int32. `out` holds zeros."""
    read = _step_reader(packing)
    level_of = _level_decoder(packing)
    decode = _decoder(BF16)
    steps, groups = packing.steps, packing.groups

    @cuda.jit
    def kernel(
        values: Array, positions: Array, scales: Array, factors: Array, first: int, columns: int, out: Array
    ) -> None:
        """A thread takes one step of one row."""
        strips = len(factors) // STRIP
        row = thread_index() // (strips * steps)
        strip = thread_index() // steps % strips
        step = thread_index() % steps
        if row * columns < len(out):
            stored_strip = (first + row) // TILE * strips + strip
            lane = (first + row) % TILE
            group = stored_strip * groups + step * groups // steps
            scale = decode(np.int64(scales[group * TILE + lane]))
            codes, in_strip = read(values, positions, stored_strip, lane, step)
            for i in range(STEP):
                column = strip * STRIP + _byte(in_strip, i)
                level = level_of(_byte(codes, i))
                if column < columns and level:
                    out[row * columns + column] = np.float32(level) * scale * decode(np.int64(factors[column]))

    return kernel


@cache
def round_inputs() -> Any:
    decode = _decoder(BF16)

    @cuda.jit
    def kernel(x: Array, factors: Array, columns: int, rounded: Array, input_scales: Array) -> None:
        """A thread takes one strip of one token."""
        if thread_index() < len(input_scales):
            strips = len(factors) // STRIP
            token = thread_index() // strips
            start = thread_index() % strips * STRIP
            peak = np.float32(2.0**-100)
            for column in range(start, min(start + STRIP, columns)):
                size = abs(x[token * columns + column] * decode(np.int64(factors[column])))
                if size > peak or size != size:  # NaN reaches the scale
                    peak = size
            gain = np.float32(127) / peak
            input_scales[thread_index()] = peak * np.float32(1 / 127)
            for i in range(STRIP):
                value = np.float32(0)
                if start + i < columns and peak < np.inf:
                    value = x[token * columns + start + i] * decode(np.int64(factors[start + i])) * gain
                rounded[thread_index() * STRIP + i] = round(value)

    return kernel


@cache
def multiply_integers(packing: Packing) -> Any:
    read = _step_reader(packing)
    level_of = _level_decoder(packing)
    decode = _decoder(BF16)
    groups = packing.groups
    group_steps = packing.steps // groups

    @cuda.jit
    def kernel(
        x: Array, x_scales: Array, values: Array, positions: Array, scales: Array, rows: int, strips: int, out: Array
    ) -> None:
        """A block of threads takes one tile for one token. The threads of a row take its strips in turn."""
        tile = np.int64(cuda.blockIdx.x)
        token = np.int64(cuda.blockIdx.y)
        lane = cuda.threadIdx.x % TILE
        total = np.float32(0)
        for strip in range(cuda.threadIdx.x // TILE, strips, ROW_THREADS):
            stored_strip = tile * strips + strip
            input_strip = token * strips + strip
            for group in range(groups):
                dot = np.int64(0)
                for step in range(group_steps):
                    codes, in_strip = read(values, positions, stored_strip, lane, group * group_steps + step)
                    for i in range(STEP):
                        dot += level_of(_byte(codes, i)) * np.int64(x[input_strip * STRIP + _byte(in_strip, i)])
                scale = decode(np.int64(scales[(stored_strip * groups + group) * TILE + lane])) * x_scales[input_strip]
                total += np.float32(dot) * scale
        _write_tile(total, rows, out)

    return kernel
