"""The CUDA kernels. Each factory makes one for a pattern, so that loops over a group unroll into registers.

Matrices arrive flat, and every offset is 64-bit. Values are raw bits, since the simulator has no bf16.
Neighbouring threads touch neighbouring memory; where packing transposes, a tile goes through shared memory.
"""

from functools import cache
from typing import Any

import numpy as np
from numba import cuda

from tensorbit.pattern import STEP, STRIP, TILE, Array, Packing

THREADS = 256
ROW_THREADS = THREADS // TILE  # that share one row of a tile
SWEEP_THREADS = 128  # at least the columns of a sweep's block
BF16, FP16, FP32 = range(3)
EACH_BYTE = 0x01010101

device = cuda.jit(device=True)


@device
def _thread() -> int:
    return np.int64(cuda.blockIdx.x) * THREADS + cuda.threadIdx.x


@cache
def _chooser(n: int, m: int) -> Any:
    @device
    def choose(scores: Array) -> int:
        """A bit for each of the n highest of m scores. A tie goes to the earlier one."""
        mask = np.int64(0)
        for i in range(m):
            ahead = 0
            for j in range(m):
                ahead += 1 if (scores[j] >= scores[i] if j < i else scores[j] > scores[i]) else 0
            if ahead < n:
                mask |= np.int64(1) << i
        return mask

    return choose


@cache
def select(n: int, m: int) -> Any:
    choose = _chooser(n, m)

    @cuda.jit
    def kernel(weights: Array, unsigned: int, out: Array) -> None:
        start = _thread() * m
        if start < weights.size:
            scores = cuda.local.array(m, np.int32)
            for i in range(m):
                scores[i] = weights[start + i] & unsigned
            mask = choose(scores)
            for i in range(m):
                out[start + i] = weights[start + i] if mask >> i & 1 else 0

    return kernel


def pack_span(n: int, m: int) -> int:
    """The groups that a block packs across a tile: whole words, about a warp's worth, within shared memory."""
    per_word = 32 // m
    return -(-(32 if n <= 16 else 16) // per_word) * per_word


@cache
def pack(n: int, m: int) -> Any:
    choose, per_word, across = _chooser(n, m), 32 // m, pack_span(n, m)
    words, pitch = across // per_word, across * n + 1  # the 1 spreads transposed reads over the banks
    kept_size, codes_size = TILE * pitch, TILE * across

    @cuda.jit
    def kernel(weights: Array, unsigned: int, rows: int, groups: int, values: Array, positions: Array) -> None:
        kept = cuda.shared.array(kept_size, np.int32)  # one to a line: the simulator tells them apart by line
        codes = cuda.shared.array(codes_size, np.uint32)
        row_words = (groups + per_word - 1) // per_word
        tile, first = np.int64(cuda.blockIdx.x), np.int64(cuda.blockIdx.y) * across
        scores = cuda.local.array(m, np.int32)
        for item in range(cuda.threadIdx.x, codes_size, THREADS):
            lane, g = item // across, item % across
            inside, start = (
                tile * TILE + lane < rows and first + g < groups,
                ((tile * TILE + lane) * groups + first + g) * m,
            )
            for i in range(m):
                scores[i] = weights[start + i] & unsigned if inside else 0
            mask, slot, code = choose(scores), 0, np.int64(0)
            for i in range(m):
                if mask >> i & 1:
                    kept[lane * pitch + g * n + slot] = weights[start + i] if inside else 0
                    code |= np.int64(i) << (2 * slot) if n == 2 and m == 4 else np.int64(1) << i
                    slot += 1
            codes[item] = code if first + g < groups else 0
        cuda.syncthreads()
        for item in range(cuda.threadIdx.x, min(across, groups - first) * TILE * n, THREADS):
            source = item // n % TILE * pitch + item // (TILE * n) * n + item % n
            values[(tile * groups + first) * TILE * n + item] = kept[source]
        for item in range(cuda.threadIdx.x, min(words, row_words - first // per_word) * TILE, THREADS):
            word = np.int64(0)
            for i in range(per_word):
                word |= np.int64(codes[item % TILE * across + item // TILE * per_word + i]) << (i * m)
            positions[(tile * row_words + first // per_word) * TILE + item] = np.int32(word - (word >> 31 << 32))

    return kernel


@cache
def unpack(n: int, m: int) -> Any:
    per_word, pitch = 32 // m, ROW_THREADS * m + 1
    size = TILE * pitch

    @cuda.jit
    def kernel(values: Array, positions: Array, rows: int, groups: int, out: Array) -> None:
        dense = cuda.shared.array(size, np.int32)
        tile, first = np.int64(cuda.blockIdx.x), np.int64(cuda.blockIdx.y) * ROW_THREADS
        lane, g = cuda.threadIdx.x % TILE, first + cuda.threadIdx.x // TILE
        if g < groups:
            word = positions[(tile * ((groups + per_word - 1) // per_word) + g // per_word) * TILE + lane]
            code, slot = np.int64(word) >> (g % per_word * m), 0
            mask = 1 << (code & 3) | 1 << (code >> 2 & 3) if n == 2 and m == 4 else code
            for i in range(m):
                used = mask >> i & 1 != 0 and slot < n
                dense[lane * pitch + (g - first) * m + i] = (
                    values[((tile * groups + g) * TILE + lane) * n + slot] if used else 0
                )
                slot += 1 if used else 0
        cuda.syncthreads()
        for item in range(cuda.threadIdx.x, TILE * ROW_THREADS * m, THREADS):
            row, column = tile * TILE + item // (ROW_THREADS * m), first * m + item % (ROW_THREADS * m)
            if row < rows and column < groups * m:
                out[row * groups * m + column] = dense[item // (ROW_THREADS * m) * pitch + item % (ROW_THREADS * m)]

    return kernel


@cache
def check(n: int, m: int) -> Any:
    @cuda.jit
    def kernel(weights: Array, unsigned: int, infinity: int, counts: Array) -> None:
        start, used, broken = _thread() * m, 0, 0
        if start < weights.size:
            for i in range(m):
                used += 1 if weights[start + i] & unsigned else 0
                broken += 1 if weights[start + i] & unsigned >= infinity else 0
        if used > n:  # faults are rare, so the atomics cost nothing
            cuda.atomic.add(counts, 0, 1)
        if broken:
            cuda.atomic.add(counts, 1, broken)

    return kernel


@cache
def project(n: int, m: int) -> Any:
    choose = _chooser(n, m)

    @cuda.jit
    def kernel(step: Array, target: Array, rescale: float, sparse: Array, dual: Array) -> None:
        start = _thread() * m
        if start < step.size:
            v, scores = cuda.local.array(m, np.float32), cuda.local.array(m, np.float32)
            for i in range(m):
                v[i] = target[start + i] + step[start + i] + dual[start + i]
                scores[i] = abs(v[i])
            mask = choose(scores)
            for i in range(m):
                z = v[i] if mask >> i & 1 else np.float32(0)
                u = (v[i] - z) * rescale
                sparse[start + i], dual[start + i], step[start + i] = z, u, z - u - target[start + i]

    return kernel


@cache
def sweep(n: int, m: int) -> Any:
    @cuda.jit
    def kernel(weights: Array, factor: Array, width: int, errors: Array) -> None:
        """A block of threads takes a row, and each thread holds one of its weights."""
        scores = cuda.shared.array(m, np.float32)
        removed = cuda.shared.array(SWEEP_THREADS, np.float32)
        column = cuda.threadIdx.x
        at, inside = np.int64(cuda.blockIdx.x) * width + column, column < width
        w = weights[at] if inside else np.float32(0)
        pivot = factor[column * width + column] if inside else np.float32(1)
        for start in range(0, width, m):
            if start <= column < start + m:
                scores[column - start] = abs(w / pivot)
            cuda.syncthreads()
            ahead = 0
            if start <= column < start + m:
                for i in range(m):
                    mine = scores[column - start]
                    ahead += 1 if (scores[i] >= mine if i < column - start else scores[i] > mine) else 0
            for j in range(start, start + m):
                if column == j:
                    removed[j] = w / pivot if ahead >= n else np.float32(0)
                    w = np.float32(0) if ahead >= n else w
                cuda.syncthreads()
                if j < column < width:
                    w -= removed[j] * factor[j * width + column]
        if inside:
            weights[at], errors[at] = w, removed[column]

    return kernel


@cache
def _decoder(kind: int) -> Any:
    @device
    def decode(stored: int) -> float:
        """From sign-extended bits. For fp16, move the fields into place; a product corrects the bias."""
        moved = stored << 16 if kind == BF16 else stored << 13 & ~0x70000000 if kind == FP16 else stored
        value = np.int32(moved).view(np.float32)
        return value * np.float32(2.0**112) if kind == FP16 else value

    return decode


@device
def _write_tile(total: float, rows: int, out: Array) -> None:
    """Add up the threads' totals for each row of this block's tile and token."""
    sums, row = cuda.shared.array(THREADS, np.float32), np.int64(cuda.blockIdx.x) * TILE + cuda.threadIdx.x
    sums[cuda.threadIdx.x] = total
    cuda.syncthreads()
    if cuda.threadIdx.x < TILE and row < rows:
        for other in range(1, ROW_THREADS):
            total += sums[other * TILE + cuda.threadIdx.x]
        out[np.int64(cuda.blockIdx.y) * rows + row] = total


@cache
def multiply(n: int, m: int, kind: int) -> Any:
    """16-bit 2:4 values come as int32, a group's pair in one load."""
    decode, per_word, paired = _decoder(kind), 32 // m, (n, m) == (2, 4) and kind != FP32

    @cuda.jit
    def kernel(x: Array, values: Array, positions: Array, rows: int, groups: int, out: Array) -> None:
        """A block of threads takes one tile for one token; a thread takes every ROW_THREADS-th word of a row."""
        tile, token, lane = np.int64(cuda.blockIdx.x), np.int64(cuda.blockIdx.y), cuda.threadIdx.x % TILE
        words, total = (groups + per_word - 1) // per_word, np.float32(0)
        for word in range(cuda.threadIdx.x // TILE, words, ROW_THREADS):
            codes = np.int64(positions[(tile * words + word) * TILE + lane])
            for step in range(per_word):
                g = word * per_word + step
                if g < groups:
                    code, at, start = (codes >> (step * m), (tile * groups + g) * TILE + lane, (token * groups + g) * m)
                    if paired:
                        both = np.int64(values[at])
                        total += decode((both & 0xFFFF ^ 0x8000) - 0x8000) * x[start + (code & 3)]
                        total += decode(both >> 16) * x[start + (code >> 2 & 3)]
                    else:
                        mask, slot = 1 << (code & 3) | 1 << (code >> 2 & 3) if n == 2 and m == 4 else code, 0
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
    even = not packing.table
    sign_bit = 2 ** (packing.bits - 1)
    # A table lies in four words. In constant memory, threads that want different entries would take turns.
    padded = np.zeros(32, np.int8)
    padded[: len(packing.table)] = packing.table
    from_0, from_8, from_16, from_24 = padded.view(np.int64).tolist()
    wide = len(packing.table) > 16

    @device
    def level_of(code: int) -> int:
        if even:
            return (code ^ sign_bit) - sign_bit
        word = from_8 if code & 8 else from_0
        if wide and code & 16:
            word = from_24 if code & 8 else from_16
        return (_byte(np.int64(word), code & 7) ^ 0x80) - 0x80

    return level_of


@cache
def expand(packing: Packing) -> Any:
    """`values` and `positions` come as int32. `out` holds zeros."""
    read = _step_reader(packing)
    level_of = _level_decoder(packing)
    decode = _decoder(BF16)
    steps, spans = packing.steps, packing.spans

    @cuda.jit
    def kernel(
        values: Array, positions: Array, scales: Array, factors: Array, first: int, columns: int, out: Array
    ) -> None:
        """A thread takes one step of one row."""
        strips = len(factors) // STRIP
        row = _thread() // (strips * steps)
        strip = _thread() // steps % strips
        step = _thread() % steps
        if row * columns < len(out):
            stored_strip = (first + row) // TILE * strips + strip
            lane = (first + row) % TILE
            span = stored_strip * spans + step * spans // steps
            scale = decode(np.int64(scales[span * TILE + lane]))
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
        if _thread() < len(input_scales):
            strips = len(factors) // STRIP
            token = _thread() // strips
            start = _thread() % strips * STRIP
            peak = np.float32(2.0**-100)
            for column in range(start, min(start + STRIP, columns)):
                size = abs(x[token * columns + column] * decode(np.int64(factors[column])))
                if size > peak or size != size:  # NaN reaches the scale
                    peak = size
            gain = np.float32(127) / peak
            input_scales[_thread()] = peak * np.float32(1 / 127)
            for i in range(STRIP):
                value = np.float32(0)
                if start + i < columns and peak < np.inf:
                    value = x[token * columns + start + i] * decode(np.int64(factors[start + i])) * gain
                rounded[_thread() * STRIP + i] = round(value)

    return kernel


@cache
def multiply_integers(packing: Packing) -> Any:
    read = _step_reader(packing)
    level_of = _level_decoder(packing)
    decode = _decoder(BF16)
    spans = packing.spans
    span_steps = packing.steps // spans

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
            for span in range(spans):
                dot = np.int64(0)
                for step in range(span_steps):
                    codes, in_strip = read(values, positions, stored_strip, lane, span * span_steps + step)
                    for i in range(STEP):
                        dot += level_of(_byte(codes, i)) * np.int64(x[input_strip * STRIP + _byte(in_strip, i)])
                scale = decode(np.int64(scales[(stored_strip * spans + span) * TILE + lane])) * x_scales[input_strip]
                total += np.float32(dot) * scale
        _write_tile(total, rows, out)

    return kernel
