"""What is particular to CuPy."""

import anyattn
import reference
from backends import inputs


def test_work_goes_on_the_current_stream_and_can_be_captured(cupy_backend):
    q, k, v = inputs("float16", 200, batch=(70,))
    arrays = [cupy_backend.put(x) for x in (k, k, v)]
    with cupy_backend.cupy.cuda.Stream(non_blocking=True) as stream:
        anyattn.attention(
            *arrays, causal=True
        )  # fills the memory pool, which cannot grow in a capture
        stream.begin_capture()
        out = anyattn.attention(*arrays, causal=True)
        graph = stream.end_capture()
        arrays[0].set(q)
        graph.launch()
        reference.assert_matches(
            cupy_backend.get(out)[-2:], None, q[-2:], k[-2:], v[-2:], causal=True
        )
