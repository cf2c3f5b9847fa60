"""Run the VNNI form of the integer products on any x86 processor, with its two instructions spelled out.

test_kernels.py runs this with a kernel cache of its own, since the cache cannot tell this form from the real one.
"""

import twins
from llvmlite import ir

from tensorbit.cpu import byte_vectors, dots, input_records, simd
from tensorbit.cpu.processor import Processor
from tensorbit.pattern import Pattern


def vpdpbusd(builder, sums, unsigned, signed):
    wide = ir.VectorType(simd.I32, 64)
    products = builder.mul(
        builder.zext(builder.bitcast(unsigned, byte_vectors.BYTES), wide),
        builder.sext(builder.bitcast(signed, byte_vectors.BYTES), wide),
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


def check(name, pattern):
    tokens, rows, columns = input_records.GROUP + 1, 19, 136
    encoded, weights = twins.integers(rows, columns, twins.NUMBER_FORMATS[name], pattern)
    inputs = twins.off_the_ties(tokens, encoded)
    expected = twins.integer_product(inputs, weights, encoded)
    error = (encoded.product(0, rows, 1)(inputs) - expected).abs().max()
    assert error <= 1e-5 * expected.abs().max(), name  # the groups are added up in fp32


if __name__ == "__main__":
    for module in (byte_vectors, dots, input_records):
        module.processor = lambda: Processor(avx2=True, avx512=True, vnni=True)
    byte_vectors.emit_call = emit_call
    check("test-table5", None)
    check("iq4_nl", Pattern(2, 4))
    check("int6", Pattern(2, 4))
    check("q8_0", None)
