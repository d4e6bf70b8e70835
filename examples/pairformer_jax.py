"""The triangle attention of a Pairformer block in JAX, beside its plain version.

The pair representation z is [batch, tokens, tokens, channels]. Around the starting node, each of
its rows attends along itself, with a bias that z gives too. The ending node does that to z^T.
"""

import argparse
from collections.abc import Callable

import anyattn
import jax
import numpy as np
from jax import Array
from jax import numpy as jnp

CHANNELS, HEADS, DIM = 128, 4, 32
Attention = Callable[[Array, Array, Array, Array, Array], Array]
Weights = dict[str, Array]


def plain_attention(q: Array, k: Array, v: Array, bias: Array, mask: Array) -> Array:
    """It takes cubic memory."""
    scores = jnp.where(mask, q @ k.mT * DIM**-0.5 + bias, -1e9)
    return (jax.nn.softmax(scores) * mask) @ v


def random_weights(random: np.random.Generator) -> Weights:
    """Those of the two nodes are stacked."""
    shapes = {
        "qkv": (2, 3, HEADS, DIM, CHANNELS),
        "bias": (2, HEADS, CHANNELS),
        "gate": (2, HEADS, DIM, CHANNELS),
        "mix": (2, HEADS, DIM, CHANNELS),
        "up": (CHANNELS, 4 * CHANNELS),
        "down": (4 * CHANNELS, CHANNELS),
    }
    return {name: jnp.float32(random.normal(0, CHANNELS**-0.5, x)) for name, x in shapes.items()}


def starting_node(weights: Weights, z: Array, mask: Array, attention: Attention) -> Array:
    z = jax.nn.standardize(z)
    q, k, v = jnp.einsum("bijc,thdc->tbihjd", z, weights["qkv"])
    bias = jnp.einsum("bijc,hc->bhij", z, weights["bias"])[:, None]
    gate = jax.nn.sigmoid(jnp.einsum("bijc,hdc->bihjd", z, weights["gate"]))
    out = attention(q, k, v, bias, mask[:, :, None, None])
    return jnp.einsum("bihjd,hdc->bijc", out * gate, weights["mix"])


def block(weights: Weights, z: Array, mask: Array, attention: Attention) -> Array:
    """Return what the block adds to z."""
    first, second = ({n: weights[n][i] for n in ("qkv", "bias", "gate", "mix")} for i in (0, 1))
    update = starting_node(first, z, mask, attention)
    update += starting_node(second, (z + update).swapaxes(1, 2), mask.mT, attention).swapaxes(1, 2)
    return update + jax.nn.silu(jax.nn.standardize(z + update) @ weights["up"]) @ weights["down"]


def main(argv: list[str] | None = None) -> dict[str, float]:
    """Return the relative difference in the block's update, and in each gradient."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", help="cpu or cuda (default: JAX's)")
    parser.add_argument("--tokens", type=int, default=72)
    arguments = parser.parse_args(argv)
    device, tokens = jax.devices(arguments.device)[0], arguments.tokens
    dtype = "float32" if device.platform == "cpu" else "bfloat16"

    random = np.random.default_rng(0)
    z, arriving = random.standard_normal((2, 2, tokens, tokens, CHANNELS), np.float32)
    is_token = np.arange(tokens) < np.array([[tokens], [2 * tokens // 3]])  # the second is padded
    mask = is_token[:, :, None] & is_token[:, None, :]

    def run(attention: Attention, leaves: Weights) -> Weights:
        def attend(*given: Array) -> Array:
            return attention(*(x.astype(dtype) for x in given[:4]), given[4])

        update, pull = jax.vjp(lambda x: block(x, x["z"], jnp.asarray(mask), attend), leaves)
        return {"update": update, **pull(arriving)[0]}

    with jax.default_device(device):
        leaves = random_weights(random) | {"z": jnp.asarray(z)}
        ours, plain = (
            jax.jit(run, static_argnums=0)(attention, leaves)
            for attention in (anyattn.triangle_attention, plain_attention)
        )
    differences = {
        name: float(np.linalg.norm(ours[name] - x) / np.linalg.norm(x)) for name, x in plain.items()
    }
    for name, difference in differences.items():
        print(f"{name:8} {difference:.1e}")
    return differences


if __name__ == "__main__":
    main()
