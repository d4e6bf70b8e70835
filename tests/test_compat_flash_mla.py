"""The drop-in for FlashMLA."""

import anyattn
import numpy as np
import pytest
import reference
from anyattn._check.formula import largest_scores
from backends import inputs, key_lists, paged

torch = pytest.importorskip("torch")
flash_mla = anyattn.compat.flash_mla


@pytest.mark.parametrize(("queries", "causal", "scale"), [(1, False, None), (3, True, 0.07)])
def test_dense_decoding(torch_backend, queries, causal, scale):
    q, k, _ = inputs("bfloat16", queries, 150, 16, 1, 576, batch=(3,))
    lengths = np.int32([150, 0, 65])
    (cache,), table = paged([k], lengths, 64)
    given = torch_backend.put_all(q, cache, table, lengths)
    schedule = flash_mla.get_mla_metadata(given[3], queries * 16, 1)
    out, lse = map(
        torch_backend.get, flash_mla.flash_mla_with_kvcache(*given, 512, *schedule, scale, causal)
    )
    assert (lse[1] == np.inf).all()
    lse[1] = -np.inf
    options = {"kv_lengths": lengths, "causal": causal, "scale": scale}
    reference.assert_matches(out, lse, q, k, k[..., :512], **options)


def test_what_dense_decoding_refuses():
    q, cache = torch.zeros(1, 1, 2, 8), torch.zeros(1, 4, 1, 8)
    table, lengths = torch.zeros(1, 1, dtype=torch.int32), torch.ones(1, dtype=torch.int32)
    for name, value in ("indices", table[None]), ("is_fp8_kvcache", True), ("attn_sink", q):
        with pytest.raises(anyattn.UnsupportedError, match=f"{name} belongs to .* sparse decoding"):
            flash_mla.flash_mla_with_kvcache(q, cache, table, lengths, 4, None, **{name: value})
    with pytest.raises(ValueError, match="needs both block_table and cache_seqlens"):
        flash_mla.flash_mla_with_kvcache(q, cache, None, lengths, 4, None)


@pytest.mark.parametrize("with_options", [False, True])
def test_sparse_prefill(torch_backend, with_options):
    q, kv, _ = inputs("bfloat16", 6, 200, 16, 1, 576, batch=())
    indices, lengths = key_lists((6, 1, 64), 200), np.int32([64, 1, 30, 0, 64, 9])
    indices[4] = -1
    sinks = np.float32([-np.inf, np.inf, *range(14)])
    more = torch_backend.put_all(sinks, lengths) if with_options else []
    found = flash_mla.flash_mla_sparse_fwd(*torch_backend.put_all(q, kv, indices), 0.05, 512, *more)
    out, largest, lse = map(torch_backend.get, found)

    if with_options:
        indices = np.where(np.arange(64) < lengths[:, None, None], indices, -1)
    options = {"v_dim": 512, "scale": 0.05, "indices": indices}
    wanted, wanted_lse = reference.attention(q, kv, None, **options)
    if with_options:
        wanted[:, 1] = 0
        sunk = reference.attention(q, kv, None, sinks=np.arange(-2, 14), **options)[0]
        wanted[:, 2:] = sunk[:, 2:]
    assert out.dtype == q.dtype
    np.testing.assert_allclose(out.astype(float), wanted, atol=2e-2, rtol=1e-2, equal_nan=False)
    np.testing.assert_allclose(largest, largest_scores(q, kv, None, **options).T, atol=1e-3)
    np.testing.assert_allclose(lse, np.where(wanted_lse > -np.inf, wanted_lse, np.inf).T, atol=1e-3)
    assert all(x.is_contiguous() for x in found)
