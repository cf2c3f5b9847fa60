"""What test_arm.py runs under emulation: on_arm.py TASK FOLDER. It imports no torch, and prints JSON."""

import json
import sys
from pathlib import Path

import numpy as np

import tensorbit
from tensorbit.cpu import program
from tensorbit.cpu.processor import processor
from tensorbit.formats.container import Container


def multiply(folder):
    """Each matrix of a container, by the inputs of its name."""
    matrices = Container(folder / "matrices.tbm")
    outputs = {}
    for name, inputs in np.load(folder / "inputs.npz").items():
        encoded = matrices.encoded(name)
        outputs[name] = np.empty((len(inputs), encoded.entry.shape[0]), np.float32)
        program.multiply(inputs, encoded.operand(), outputs[name], threads=2)
    np.savez(folder / "outputs.npz", **outputs)
    return processor().kernels


def generate(folder):
    model = tensorbit.load(folder / "model.tbm", threads=2)
    return model.generate("Once upon a time there was", 24, temperature=0, ignore_eos=True)


if __name__ == "__main__":
    task = {"multiply": multiply, "generate": generate}[sys.argv[1]]
    print(json.dumps(task(Path(sys.argv[2]))))
