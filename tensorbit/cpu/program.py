"""A list of small tasks in phases, and the threads that work through it.

Threads claim the next task once the phase before it is done. No thread owns a share of the work, so
one that loses its core to another process holds the rest up only while it holds a task.
"""

import os
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np

from tensorbit.cpu import integers, products, simd
from tensorbit.cpu.dots import input_offset
from tensorbit.cpu.jit import Op, kernel
from tensorbit.pattern import STRIP, TILE, Array, Operand, ceil_div

LEAST_SCRATCH = integers.SCRATCH_FLOATS  # the products of floats need less
SPINS = 200  # checks between offers of the core to another process
TASKS_PER_THREAD = 4


@kernel()
def _work(tasks: Array, ops: Array, counters: Array, tokens: int, buffer: Array, wait: bool) -> None:
    """Run tasks until none is left to claim, or with `wait` until all are done.

    A row of `tasks` says how many tasks must be done before it, and gives its range of `ops`.
    """
    scratch = (np.int64(buffer.ctypes.data) + 63) // 64 * 64
    claimed = np.int64(counters.ctypes.data)
    done = claimed + 128  # in another cache line
    idle = 0
    while True:
        task = simd.atomic_read(claimed)
        if task == len(tasks) and (not wait or simd.atomic_read(done) == task):
            return
        if task == len(tasks) or simd.atomic_read(done) < tasks[task, 0] or not simd.claim(claimed, task):
            idle += 1
            if idle % SPINS == 0:
                simd.yield_core()
            continue
        for index in range(tasks[task, 1], tasks[task, 2]):
            fields = np.int64(ops.ctypes.data) + index * ops.strides[0] + ops.itemsize
            simd.call(ops[index, 0], fields, tokens, scratch)
        simd.atomic_increment(done)


@cache
def _pool(count: int, _process: int) -> ThreadPoolExecutor:
    """Each process has its own, since threads do not survive a fork."""
    return ThreadPoolExecutor(count, "tensorbit")


class Program:
    """Phases of tasks, each a list of ops. It holds addresses only, so its builder must keep the arrays alive."""

    def __init__(self, phases: Iterable[Iterable[Sequence[Op]]], threads: int) -> None:
        tasks: list[tuple[int, int, int]] = []
        ops: list[Op] = []
        for phase in phases:
            before = len(tasks)
            for task in phase:
                tasks.append((before, len(ops), len(ops) + len(task)))
                ops += task
        width = max(map(len, ops))
        self.tasks = np.array(tasks, np.int64)
        self.ops = np.array([(*op, *[0] * (width - len(op))) for op in ops], np.int64)
        self.threads = threads

    def run(self, tokens: int, scratch: int = 0) -> None:
        """`scratch` is the floats that each thread needs."""
        counters = np.zeros(32, np.int64)

        def work(wait: bool) -> None:
            buffer = np.empty(max(scratch, LEAST_SCRATCH) + simd.LANES, np.float32)  # with room to align it
            _work(self.tasks, self.ops, counters, tokens, buffer, wait)

        for _ in range(self.threads - 1):
            _pool(self.threads - 1, os.getpid()).submit(work, False)
        work(True)


def address(array: Array | None) -> int:
    return 0 if array is None else int(np.asarray(array).ctypes.data)


def task_ranges(count: int, threads: int, unit: int = TILE) -> Iterator[tuple[int, int]]:
    """Cut a range into tasks that shrink, so that reads are long and threads still end together."""
    shortest = max(unit, count // (threads * TASKS_PER_THREAD * 4))
    start = 0
    while start < count:
        length = count if threads == 1 else max(shortest, (count - start) // (threads + 1))
        stop = min(count, start + ceil_div(length, unit) * unit)
        yield start, stop
        start = stop


def product_op(
    matrix: Operand, rows: tuple[int, int], x: Array, out: Array, onto: bool = False, records: Array = None
) -> Op:
    """out[:, rows] = x @ matrix[rows].T, added `onto` what is there. Integers take x from its `records`."""
    if matrix.columns != x.shape[1] or rows[1] > out.shape[1]:
        raise ValueError(f"cannot multiply {x.shape} by {matrix.columns} columns into {out.shape}")
    if matrix.bits:
        integer_fields = integers.Product(
            first=rows[0],
            last=rows[1],
            values=address(matrix.values),
            positions=address(matrix.positions),
            scales=address(matrix.scales),
            strips=ceil_div(matrix.columns, STRIP),
            records=address(records),
            record_stride=records.strides[0],
            out=address(out),
            stride=out.shape[1],
            onto=onto,
        )
        return integers.product_kernel(matrix.packing).op(integer_fields)
    fields = products.Product(
        first=rows[0],
        last=rows[1],
        values=address(matrix.values),
        positions=address(matrix.positions),
        columns=matrix.columns,
        x=address(x),
        out=address(out),
        stride=out.shape[1],
        onto=onto,
    )
    return products.product_kernel(matrix.dtype, matrix.pattern).op(fields)


def round_op(matrix: Operand, tokens: tuple[int, int], columns: tuple[int, int], x: Array, records: Array) -> Op:
    """Round a part of x into `records`, for a matrix of integers."""
    fields = integers.Rounding(
        *tokens,
        *columns,
        columns=x.shape[1],
        x=address(x),
        factors=address(matrix.factors),
        offset=input_offset(matrix.packing),
        records=address(records),
        record_stride=records.strides[0],
    )
    return integers.round_inputs.op(fields)


def multiply(x: Array, matrix: Operand, out: Array, threads: int) -> None:
    """out = x @ matrix.T"""
    tokens, columns = x.shape
    phases = []
    records = None
    if matrix.bits:
        records = integers.empty_records(tokens, columns)
        phases.append([[round_op(matrix, (0, tokens), (0, columns), x, records)]])
    # The tasks differ only in their rows, so the addresses are looked up once.
    function, _first, _last, *fields = product_op(matrix, (0, out.shape[1]), x, out, records=records)
    phases.append([[(function, *rows, *fields)] for rows in task_ranges(out.shape[1], threads)])
    Program(phases, threads).run(tokens)
