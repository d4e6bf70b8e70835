"""Gradient descent with no autodiff: fits the queries of a packed batch to a target output.

It runs on CuPy. With --numpy the same code runs on the CPU.
"""

import argparse
import importlib

import anyattn
import numpy as np


def main(argv: list[str] | None = None) -> list[float]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--numpy", action="store_true")
    xp = importlib.import_module("numpy" if parser.parse_args(argv).numpy else "cupy")

    random = np.random.default_rng(0)
    wanted, k, v = xp.asarray(random.standard_normal((3, 300, 4, 64)), dtype="float16")
    offsets = xp.asarray([0, 20, 120, 300])  # three sequences, packed along the first axis
    options = {"causal": True, "cu_seqlens_q": offsets, "cu_seqlens_k": offsets}
    target = anyattn.attention(wanted, k, v, **options)

    q, losses = xp.zeros_like(wanted), []
    for step in range(50):
        out, lse = anyattn.attention(q, k, v, return_lse=True, **options)
        dout = out - target  # the gradient of half the squared error
        q -= 0.1 * anyattn.attention_backward(dout, q, k, v, out, lse, **options).q
        losses.append(float((dout.astype("float32") ** 2).mean()))
        if step % 10 == 0:
            print(f"step {step:2}: mean squared error {losses[-1]:.5f}")
    return losses


if __name__ == "__main__":
    main()
