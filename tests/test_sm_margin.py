"""`sm_margin`: a GPU's multiprocessors that a call leaves to other streams."""

import re

import anyattn
import numpy as np
import pytest
from backends import inputs

needs_hopper_kernels = pytest.mark.skipif(
    "sm90a" not in anyattn.build_info().targets, reason="built without the Hopper kernels"
)


def workers(**options):
    q = np.empty((8, 4096, 16, 128), np.float16)
    plan = anyattn.explain(q, q, q, target="sm90", deterministic=True, **options)
    return int(re.search(r"of (\d+) blocks", str(plan))[1])


@needs_hopper_kernels
@pytest.mark.parametrize("backward", [False, True])
def test_the_grid_shrinks_by_the_margin(backward):
    assert workers(backward=backward) == 132
    assert workers(backward=backward, sm_margin=8) == 124
    assert workers(backward=backward, sm_margin=2**40) == 2


@needs_hopper_kernels
def test_the_environment_gives_the_default(monkeypatch):
    monkeypatch.setenv("ANYATTN_SM_MARGIN", "20")
    assert workers() == 112
    assert workers(sm_margin=0) == 132
    for wrong in ("-1", "8 SMs"):
        monkeypatch.setenv("ANYATTN_SM_MARGIN", wrong)
        with pytest.raises(ValueError, match=f'ANYATTN_SM_MARGIN is "{wrong}"'):
            workers()


def test_a_negative_margin_is_refused(backend):
    with pytest.raises(ValueError, match="sm_margin is -1; it must not be negative"):
        backend.attention(*inputs(backend.dtype, 5), sm_margin=-1)


@pytest.mark.parametrize("margin", [7, 1000])
@pytest.mark.parametrize(("queries", "dim"), [(300, 64), (1, 128), (300, 256), (40, 512)])
def test_any_margin_gives_the_right_results(backend, margin, queries, dim):
    given = inputs(backend.dtype, queries, 600, 4, 2, dim)
    backend.check_both(*given, kv_lengths=np.array([600, 310]), sm_margin=margin)


def test_batch_invariant_bits_do_not_depend_on_it(gpu):
    given = inputs("bfloat16", 3, 9000, 4, 2, 128, batch=(1,))
    found = [gpu.attention(*given, batch_invariant=True, sm_margin=x) for x in (0, 129)]
    np.testing.assert_equal(*found)
