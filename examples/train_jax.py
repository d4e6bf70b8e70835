"""Trains a small transformer twice, with anyattn and with JAX's attention, and compares.

The task is to repeat a random sequence, which takes attention to learn.
"""

import argparse
import functools
from collections.abc import Callable

import anyattn
import jax
import numpy as np
from jax import Array
from jax import numpy as jnp

VOCABULARY, TOKENS, WIDTH, HEADS, KEY_HEADS, DIM, LAYERS = 16, 32, 64, 4, 2, 16, 2
Attention = Callable[[Array, Array, Array], Array]
Weights = dict[str, Array]


def initial_weights() -> Weights:
    random = np.random.default_rng(0)
    tables = {"embedding": (VOCABULARY, WIDTH), "positions": (TOKENS - 1, WIDTH)}
    matrices = {
        "qkv": (LAYERS, WIDTH, (HEADS + 2 * KEY_HEADS) * DIM),
        "mix": (LAYERS, HEADS * DIM, WIDTH),
        "up": (LAYERS, WIDTH, 2 * WIDTH),
        "down": (LAYERS, 2 * WIDTH, WIDTH),
        "logits": (WIDTH, VOCABULARY),
    }
    return {
        name: jnp.float32(random.normal(0, 1 if name in tables else (3 * shape[-2]) ** -0.5, shape))
        for name, shape in (tables | matrices).items()
    }


def loss_of(weights: Weights, tokens: Array, attention: Attention, dtype: str) -> Array:
    """Return the loss on the repeated half."""

    def block(x: Array, layer: Weights) -> tuple[Array, None]:
        heads = (jax.nn.standardize(x) @ layer["qkv"]).reshape(*x.shape[:2], -1, DIM).astype(dtype)
        q, k, v = jnp.split(heads, [HEADS, HEADS + KEY_HEADS], axis=2)
        x += attention(q, k, v).reshape(*x.shape[:2], -1) @ layer["mix"]
        return x + jax.nn.gelu(jax.nn.standardize(x) @ layer["up"]) @ layer["down"], None

    x = weights["embedding"][tokens[:, :-1]] + weights["positions"]
    x, _ = jax.lax.scan(block, x, {name: weights[name] for name in ("qkv", "mix", "up", "down")})
    half = TOKENS // 2
    scores = jax.nn.log_softmax(jax.nn.standardize(x[:, -half:]) @ weights["logits"])
    return -jnp.take_along_axis(scores, tokens[:, -half:, None], axis=-1).mean()


def train(attention: Attention, dtype: str, steps: int) -> list[float]:
    @jax.jit
    def adam(
        weights: Weights, means: Weights, squares: Weights, tokens: Array, count: int
    ) -> tuple:
        loss, gradients = jax.value_and_grad(loss_of)(weights, tokens, attention, dtype)
        means = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * g, means, gradients)
        squares = jax.tree.map(lambda s, g: 0.999 * s + 0.001 * g * g, squares, gradients)
        rate = 3e-3 * jnp.sqrt(1 - 0.999**count) / (1 - 0.9**count)
        weights = jax.tree.map(
            lambda w, m, s: w - rate * m / (s**0.5 + 1e-8), weights, means, squares
        )
        return loss, weights, means, squares

    weights = initial_weights()
    state = [weights, *[jax.tree.map(jnp.zeros_like, weights)] * 2]
    batches = np.tile(
        np.random.default_rng(1).integers(VOCABULARY, size=(steps, 32, TOKENS // 2)), 2
    )
    losses = []
    for count, tokens in enumerate(batches, 1):
        loss, *state = adam(*state, tokens, count)
        losses.append(float(loss))
    return losses


def main(argv: list[str] | None = None) -> tuple[list[float], list[float]]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", help="cpu or cuda (default: JAX's)")
    parser.add_argument("--steps", type=int, default=100)
    arguments = parser.parse_args(argv)
    device = jax.devices(arguments.device)[0]
    dtype = "float32" if device.platform == "cpu" else "bfloat16"
    with jax.default_device(device):
        ours = train(functools.partial(anyattn.attention, causal=True), dtype, arguments.steps)
        theirs = train(
            functools.partial(jax.nn.dot_product_attention, is_causal=True), dtype, arguments.steps
        )
    print("step  anyattn      JAX")
    for step in range(0, arguments.steps, 10):
        print(f"{step:4} {ours[step]:8.4f} {theirs[step]:8.4f}")
    return ours, theirs


if __name__ == "__main__":
    main()
