"""Each framework on each device, behind one interface: NumPy arrays go in and come back."""

import functools
import importlib

import anyattn
import emulation
import ml_dtypes
import numpy as np
import reference
from anyattn._info import devices


def randn(shape, dtype, seed=0):
    values = np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)
    return values.astype(reference.DTYPES[dtype])


def coin(shape, chance=0.7):
    return np.random.default_rng([5, *shape]).random(shape) < chance


def inputs(dtype, queries, keys=None, heads=2, kv_heads=None, dim=64, value_dim=None, batch=(2,)):
    keys, kv_heads = queries if keys is None else keys, heads if kv_heads is None else kv_heads
    return (
        randn((*batch, queries, heads, dim), dtype, 1),
        randn((*batch, keys, kv_heads, dim), dtype, 2),
        randn((*batch, keys, kv_heads, value_dim or dim), dtype, 3),
    )


def arriving(q, v, v_dim=None):
    """Returns a gradient for out."""
    return randn((*q.shape[:-1], v_dim or v.shape[-1]), q.dtype.name, 4)


def key_lists(shape, blocks):
    """Returns `indices` in random order, with empty entries of both kinds among them."""
    choices = np.arange(-2, max(blocks + 1, shape[-1]), dtype=np.int32)
    every = np.broadcast_to(choices, (*shape[:-1], len(choices)))
    return np.random.default_rng([8, *shape]).permuted(every, axis=-1)[..., : shape[-1]].copy()


def selecting(q, k, block_size=(1, 1), lists=1, share=0.4):
    """Returns the options for lists that name about that share of the keys."""
    blocks, key_blocks = (-(-x.shape[-3] // n) for x, n in zip((q, k), block_size, strict=True))
    shape = *q.shape[:-3], blocks, lists, 2 + int(share * key_blocks)
    return {"indices": key_lists(shape, key_blocks), "block_size": block_size}


def offsets_of(lengths):
    return np.cumsum([0, *lengths]).astype(np.int32)


def paged(arrays, lengths, page_size):
    """Returns caches that hold these [batch, tokens, ...] amid NaN, and their page table."""
    each = -(-arrays[0].shape[1] // page_size)
    count = len(lengths) * each
    table = np.random.default_rng(1).permutation(count + 2)[:count].astype(np.int32)
    table = table.reshape(len(lengths), each)
    caches = [np.full((count + 2, page_size, *x.shape[2:]), np.nan, x.dtype) for x in arrays]
    for row, length in enumerate(lengths):
        pages, offsets = np.divmod(np.arange(length), page_size)
        for cache, array in zip(caches, arrays, strict=True):
            cache[table[row, pages], offsets] = array[row, :length]
        table[row, -(-length // page_size) :] = -1
    return caches, table


def _memory_of(view):
    """Returns the whole buffer under a view, and the view's offset and strides in elements."""
    base = view
    while getattr(base, "base", None) is not None:
        base = base.base
    offset = (view.ctypes.data - base.ctypes.data) // view.itemsize if view.size else 0
    return base.ravel("K").view(view.dtype), offset, [s // view.itemsize for s in view.strides]


class Backend:
    """`put` keeps a view's strides, offset and surroundings wherever the framework has views."""

    on_gpu = False
    has_views = True
    is_emulated = False

    @property
    def has_matrix_units(self):
        return self.on_gpu

    @property
    def dtypes(self):
        return (
            ["bfloat16", "float16", "float32"]
            if self.on_gpu
            else ["float32", "bfloat16", "float16", "float64"]
        )

    @property
    def family(self):
        """What the names of its kernels for 16-bit heads of up to 256 should start with."""
        if not self.on_gpu:
            return "cpu"
        is_hopper = devices()[1].target == "sm90" and "sm90a" in anyattn.build_info().targets
        return "hopper" if is_hopper else "portable"

    @property
    def dtype(self):
        return self.dtypes[0]

    def put(self, array):
        return array

    def get(self, array):
        return np.asarray(array)

    def put_options(self, options):
        def put(x):
            if isinstance(x, tuple):
                return tuple(map(put, x))
            return self.put(x) if isinstance(x, np.ndarray) else x

        return {name: put(x) for name, x in options.items()}

    def put_all(self, *arrays):
        return [None if x is None else self.put(x) for x in arrays]

    def attention(self, q, k, v, **options):
        given = self.put_all(q, k, v)
        out, lse = anyattn.attention(*given, return_lse=True, **self.put_options(options))
        assert type(out) is type(lse) is type(given[0])
        return self.get(out), self.get(lse)

    def check(self, q, k, v, **options):
        out, lse = self.attention(q, k, v, **options)
        assert out.dtype == q.dtype
        reference.assert_matches(out, lse, q, k, v, **options)
        return out, lse

    def both_passes(self, q, k, v, dout, dlse=None, **options):
        """Returns out, lse, dq, dk, dv, and any dbias and dsinks."""
        given, options = self.put_all(q, k, v), self.put_options(options)
        out, lse = anyattn.attention(*given, return_lse=True, **options)
        assert type(out) is type(lse) is type(given[0])
        dlse = None if dlse is None else self.put(dlse)
        found = anyattn.attention_backward(self.put(dout), *given, out, lse, dlse=dlse, **options)
        for name in ("bias", "sinks"):
            assert (getattr(found, name) is None) == (options.get(name) is None)
        return [self.get(x) for x in (out, lse, *found) if x is not None]

    def check_both(self, q, k, v, dout=None, dlse=None, slacks=None, **options):
        dout = arriving(q, v, options.get("v_dim")) if dout is None else dout
        out, lse, *gradients = self.both_passes(q, k, v, dout, dlse, **options)
        assert out.dtype == q.dtype
        reference.assert_matches(out, lse, q, k, v, **options)
        reference.assert_gradients_match(gradients, dout, q, k, v, slacks, dlse=dlse, **options)
        return out, lse, *gradients


class Amx(Backend):
    """NumPy, in the one type that AMX multiplies."""

    dtypes = ("bfloat16",)
    has_matrix_units = True


class Torch(Backend):
    def __init__(self, device):
        self.torch = importlib.import_module("torch")
        self.device, self.on_gpu = device, device == "cuda"
        if self.on_gpu and not self.torch.cuda.is_available():
            raise LookupError("PyTorch sees no GPU")

    def put(self, array):
        if array.size == 0 or min(array.strides, default=0) < 0:  # which PyTorch cannot express
            array = np.array(array, order="C")
        memory, offset, strides = _memory_of(array)
        bits = self.torch.tensor(memory.view(f"i{array.itemsize}"), device=self.device)
        dtype = getattr(self.torch, array.dtype.name)
        if array.size == 0:
            return bits.new_empty(array.shape, dtype=dtype)
        return bits.view(dtype).as_strided(array.shape, strides, offset)

    def get(self, array):
        assert array.device.type == self.device
        if array.dtype in (self.torch.bfloat16, self.torch.float8_e4m3fn):
            bits = array.detach().cpu().view(getattr(self.torch, f"int{8 * array.itemsize}"))
            return bits.numpy().view(getattr(ml_dtypes, str(array.dtype).removeprefix("torch.")))
        return array.detach().cpu().numpy()

    def check_overlapping(self, chain):
        """That chain(pause) gives the same bits in a graph as when each kernel ends in turn."""
        cuda = self.torch.cuda
        wanted, graph = chain(cuda.synchronize), cuda.CUDAGraph()
        with cuda.graph(graph):
            found = chain(lambda: None)
        for _ in range(20):
            graph.replay()
            assert self.torch.equal(found, wanted)


class CuPy(Backend):
    on_gpu = True

    def __init__(self):
        self.cupy = importlib.import_module("cupy")
        if not self.cupy.cuda.is_available():
            raise LookupError("CuPy sees no GPU")

    def put(self, array):
        if array.size == 0:
            return self.cupy.empty(array.shape, array.dtype)
        memory, offset, _ = _memory_of(array)
        bits = self.cupy.asarray(memory.view(f"i{array.itemsize}"))
        start = bits.data + offset * array.itemsize
        return self.cupy.ndarray(array.shape, array.dtype, start, array.strides)

    def get(self, array):
        if array.size == 0:
            return np.empty(array.shape, array.dtype)
        return array.view(f"i{array.itemsize}").get().view(array.dtype)


class Jax(Backend):
    has_views = False

    def __init__(self, platform):
        self.jax = importlib.import_module("jax")
        self.on_gpu = platform == "cuda"
        try:
            self.device = self.jax.devices(platform)[0]
        except RuntimeError:
            raise LookupError("JAX sees no GPU") from None

    @property
    def dtypes(self):
        return [dtype for dtype in super().dtypes if dtype != "float64"]

    def put(self, array):
        return self.jax.device_put(array, self.device)

    def get(self, array):
        assert array.devices() == {self.device}
        return np.asarray(array)


class Emulated(Backend):
    on_gpu = is_emulated = True

    def __init__(self, card):
        self.card, self.array_type = card, emulation.array_type(card)

    def put(self, array):
        return np.asarray(array).view(self.array_type)


_MAKERS = {
    "numpy": Backend,
    "amx": Amx,
    "torch-cpu": lambda: Torch("cpu"),
    "jax-cpu": lambda: Jax("cpu"),
    "torch-cuda": lambda: Torch("cuda"),
    "jax-cuda": lambda: Jax("cuda"),
    "cupy": CuPy,
} | {card: functools.partial(Emulated, card) for card in emulation.CARDS}
CPU = ["numpy", "torch-cpu", "jax-cpu"]
GPU = ["torch-cuda", "jax-cuda", "cupy"]


@functools.cache
def find(name):
    """Returns the back end, or the reason that it is absent."""
    try:
        return _MAKERS[name]()
    except (ImportError, LookupError) as error:
        return str(error)
