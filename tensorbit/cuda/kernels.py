"""The CUDA kernels that prune and pack. Each factory makes one for a pattern, so that its loops unroll into registers.

Matrices arrive flat, and every offset is 64-bit. Values are raw bits, since the simulator has no bf16.
Neighbouring threads touch neighbouring memory; where packing transposes, a tile goes through shared memory.
"""

from functools import cache
from typing import Any

import numpy as np
from numba import cuda

from tensorbit.pattern import TILE, Array, ceil_div

THREADS = 256
ROW_THREADS = THREADS // TILE  # that share one row of a tile
SWEEP_THREADS = 128  # at least the columns of a sweep's block

device = cuda.jit(device=True)


@device
def thread_index() -> int:
    return np.int64(cuda.blockIdx.x) * THREADS + cuda.threadIdx.x


@device
def _beats(score: float, other: float, is_earlier: bool) -> bool:
    return score >= other if is_earlier else score > other


@device
def two_of_four_mask(code: int) -> int:
    """A bit for each of the two columns that a 2:4 code names."""
    return (1 << (code & 3)) | (1 << ((code >> 2) & 3))


@cache
def _chooser(n: int, m: int) -> Any:
    @device
    def choose(scores: Array) -> int:
        """A bit for each of the n highest of m scores. A tie goes to the earlier one."""
        mask = np.int64(0)
        for i in range(m):
            ahead = 0
            for j in range(m):
                if _beats(scores[j], scores[i], j < i):
                    ahead += 1
            if ahead < n:
                mask |= np.int64(1) << i
        return mask

    return choose


@cache
def select(n: int, m: int) -> Any:
    choose = _chooser(n, m)

    @cuda.jit
    def kernel(weights: Array, no_sign: int, out: Array) -> None:
        start = thread_index() * m
        if start < weights.size:
            scores = cuda.local.array(m, np.int32)
            for i in range(m):
                scores[i] = weights[start + i] & no_sign
            mask = choose(scores)
            for i in range(m):
                out[start + i] = weights[start + i] if mask >> i & 1 else 0

    return kernel


def pack_groups(n: int, m: int) -> int:
    """The groups that a block packs across a tile: whole words, about a warp's worth, within shared memory."""
    per_word = 32 // m
    wanted = 32 if n <= 16 else 16
    return ceil_div(wanted, per_word) * per_word


@cache
def pack(n: int, m: int) -> Any:
    choose = _chooser(n, m)
    two_of_four = (n, m) == (2, 4)
    per_word = 32 // m
    block_groups = pack_groups(n, m)
    block_words = block_groups // per_word
    pitch = block_groups * n + 1  # the 1 spreads transposed reads over the banks
    kept_size = TILE * pitch
    codes_size = TILE * block_groups

    @cuda.jit
    def kernel(weights: Array, no_sign: int, rows: int, groups: int, values: Array, positions: Array) -> None:
        """A block of threads selects some groups of a tile into shared memory, and writes them out transposed."""
        kept = cuda.shared.array(kept_size, np.int32)  # one to a line: the simulator tells them apart by line
        codes = cuda.shared.array(codes_size, np.uint32)
        scores = cuda.local.array(m, np.int32)
        tile = np.int64(cuda.blockIdx.x)
        first = np.int64(cuda.blockIdx.y) * block_groups
        for item in range(cuda.threadIdx.x, codes_size, THREADS):
            lane, group = item // block_groups, item % block_groups
            row = tile * TILE + lane
            inside = row < rows and first + group < groups
            start = (row * groups + first + group) * m
            for i in range(m):
                scores[i] = weights[start + i] & no_sign if inside else 0
            mask = choose(scores)
            slot = 0
            code = np.int64(0)
            for i in range(m):
                if mask >> i & 1:
                    kept[lane * pitch + group * n + slot] = weights[start + i] if inside else 0
                    code |= np.int64(i) << (2 * slot) if two_of_four else np.int64(1) << i
                    slot += 1
            codes[item] = code if first + group < groups else 0
        cuda.syncthreads()
        for item in range(cuda.threadIdx.x, min(block_groups, groups - first) * TILE * n, THREADS):
            group = item // (TILE * n)
            lane = item // n % TILE
            values[(tile * groups + first) * TILE * n + item] = kept[lane * pitch + group * n + item % n]
        row_words = (groups + per_word - 1) // per_word
        first_word = first // per_word
        for item in range(cuda.threadIdx.x, min(block_words, row_words - first_word) * TILE, THREADS):
            first_code = item % TILE * block_groups + item // TILE * per_word
            word = np.int64(0)
            for i in range(per_word):
                word |= np.int64(codes[first_code + i]) << (i * m)
            signed = word - ((word >> 31) << 32)  # the simulator refuses to wrap
            positions[(tile * row_words + first_word) * TILE + item] = np.int32(signed)

    return kernel


@cache
def unpack(n: int, m: int) -> Any:
    two_of_four = (n, m) == (2, 4)
    per_word = 32 // m
    block_columns = ROW_THREADS * m
    pitch = block_columns + 1
    size = TILE * pitch

    @cuda.jit
    def kernel(values: Array, positions: Array, rows: int, groups: int, out: Array) -> None:
        """Each thread expands one group into shared memory, and the block writes them out by rows."""
        dense = cuda.shared.array(size, np.int32)
        tile = np.int64(cuda.blockIdx.x)
        first = np.int64(cuda.blockIdx.y) * ROW_THREADS
        lane = cuda.threadIdx.x % TILE
        group = first + cuda.threadIdx.x // TILE
        if group < groups:
            row_words = (groups + per_word - 1) // per_word
            word = positions[(tile * row_words + group // per_word) * TILE + lane]
            code = np.int64(word) >> (group % per_word * m)
            mask = two_of_four_mask(code) if two_of_four else code
            slot = 0
            for i in range(m):
                target = lane * pitch + (group - first) * m + i
                if mask >> i & 1 and slot < n:
                    dense[target] = values[((tile * groups + group) * TILE + lane) * n + slot]
                    slot += 1
                else:
                    dense[target] = 0
        cuda.syncthreads()
        for item in range(cuda.threadIdx.x, TILE * block_columns, THREADS):
            in_tile, in_block = item // block_columns, item % block_columns
            row = tile * TILE + in_tile
            column = first * m + in_block
            if row < rows and column < groups * m:
                out[row * groups * m + column] = dense[in_tile * pitch + in_block]

    return kernel


@cache
def check(n: int, m: int) -> Any:
    @cuda.jit
    def kernel(weights: Array, no_sign: int, infinity: int, counts: Array) -> None:
        start = thread_index() * m
        used = not_finite = 0
        if start < weights.size:
            for i in range(m):
                magnitude = weights[start + i] & no_sign
                if magnitude:
                    used += 1
                if magnitude >= infinity:
                    not_finite += 1
        if used > n:  # faults are rare, so the atomics cost nothing
            cuda.atomic.add(counts, 0, 1)
        if not_finite:
            cuda.atomic.add(counts, 1, not_finite)

    return kernel


@cache
def project(n: int, m: int) -> Any:
    choose = _chooser(n, m)

    @cuda.jit
    def kernel(step: Array, target: Array, rescale: float, sparse: Array, dual: Array) -> None:
        start = thread_index() * m
        if start < step.size:
            values = cuda.local.array(m, np.float32)
            scores = cuda.local.array(m, np.float32)
            for i in range(m):
                values[i] = target[start + i] + step[start + i] + dual[start + i]
                scores[i] = abs(values[i])
            mask = choose(scores)
            for i in range(m):
                kept = values[i] if mask >> i & 1 else np.float32(0)
                dropped = (values[i] - kept) * rescale
                sparse[start + i] = kept
                dual[start + i] = dropped
                step[start + i] = kept - dropped - target[start + i]

    return kernel


@cache
def sweep(n: int, m: int) -> Any:
    @cuda.jit
    def kernel(weights: Array, factor: Array, width: int, errors: Array) -> None:
        """A block of threads takes a row, and each thread holds one of its weights."""
        scores = cuda.shared.array(m, np.float32)
        removed = cuda.shared.array(SWEEP_THREADS, np.float32)
        column = cuda.threadIdx.x
        at = np.int64(cuda.blockIdx.x) * width + column
        inside = column < width
        weight = weights[at] if inside else np.float32(0)
        pivot = factor[column * width + column] if inside else np.float32(1)
        for start in range(0, width, m):
            if start <= column < start + m:
                scores[column - start] = abs(weight / pivot)
            cuda.syncthreads()
            ahead = 0
            if start <= column < start + m:
                for i in range(m):
                    if _beats(scores[i], scores[column - start], i < column - start):
                        ahead += 1
            for j in range(start, start + m):
                if column == j:
                    removed[j] = weight / pivot if ahead >= n else np.float32(0)
                    weight = np.float32(0) if ahead >= n else weight
                cuda.syncthreads()
                if j < column < width:
                    weight -= removed[j] * factor[j * width + column]
        if inside:
            weights[at] = weight
            errors[at] = removed[column]

    return kernel
