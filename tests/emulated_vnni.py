"""Run the VNNI form of the integer products on any x86 processor, with its two instructions spelled out.

test_kernels.py runs this with a kernel cache of its own, since the cache cannot tell this form from the real one.
"""

import numpy as np
import twins
from llvmlite import ir

from tensorbit.cpu import dots, integers, program, simd
from tensorbit.cpu.jit import kernel
from tensorbit.pattern import Pattern


def vpdpbusd(builder, sums, unsigned, signed):
    wide = ir.VectorType(simd.I32, 64)
    products = builder.mul(
        builder.zext(builder.bitcast(unsigned, dots.BYTES), wide),
        builder.sext(builder.bitcast(signed, dots.BYTES), wide),
    )
    for byte in range(4):
        sums = builder.add(sums, simd.emit_shuffle(builder, products, range(byte, 64, 4)))
    return sums


def vpshufb(builder, table, indices):
    """Each 16 bytes are shuffled apart from the others."""
    lanes = []
    for start in range(0, 64, 16):
        operands = [simd.emit_shuffle(builder, value, range(start, start + 16)) for value in (table, indices)]
        lanes.append(simd.emit_call(builder, "llvm.x86.ssse3.pshuf.b.128", operands[0].type, *operands))
    low = simd.emit_shuffle(builder, lanes[0], range(32), lanes[1])
    high = simd.emit_shuffle(builder, lanes[2], range(32), lanes[3])
    return simd.emit_shuffle(builder, low, range(64), high)


def emit_call(builder, name, result, *values):
    if name == "llvm.x86.avx512.vpdpbusd.512":
        return vpdpbusd(builder, *values)
    if name == "llvm.x86.avx512.pshuf.b.512":
        return vpshufb(builder, *values)
    return simd.emit_call(builder, name, result, *values)


@kernel()
def round_and_multiply(rounding, product, tokens, scratch):
    integers.round_inputs(rounding, tokens, scratch)
    integers.product(product, tokens, scratch)


def check(name, pattern):
    tokens, rows, columns = dots.GROUP + 1, 19, 136
    encoded, weights = twins.integers(rows, columns, twins.NUMBER_FORMATS[name], pattern)
    inputs = twins.off_the_ties(tokens, encoded)
    matrix = encoded.operand()
    out = np.empty((tokens, rows), np.float32)
    records = integers.empty_records(tokens, columns)
    scratch = np.empty(program.LEAST_SCRATCH, np.float32)
    rounding = program.round_op(matrix, (0, tokens), (0, columns), inputs, records)
    product = program.product_op(matrix, (0, rows), inputs, out, records=records)
    round_and_multiply(np.array(rounding), np.array(product), tokens, program.address(scratch))
    expected = twins.integer_product(inputs, weights, encoded).numpy()
    assert np.abs(out - expected).max() <= 1e-5 * np.abs(expected).max(), name  # the spans are added up in fp32


if __name__ == "__main__":
    dots._has_vnni = lambda builder: True
    dots.emit_call = emit_call
    check("test-table5", None)
    check("iq4_nl", Pattern(2, 4))
    check("int6", Pattern(2, 4))
    check("q8_0", None)
