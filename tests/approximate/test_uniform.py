"""A warp whose lanes all hold one number takes a shorter way, which gives the same bits."""

import numpy as np
import pytest

EDGES = [0, 1, 0x7F_FFFF, 0x80_0000, 0x3F80_0000, 0x4080_0000, 0x7E80_0001, 0x7F7F_FFFF, 0x7F80_0000, 0x7FC0_0001]


@pytest.mark.parametrize("form", ["rcp.approx.f32", "rcp.approx.ftz.f32", "rsqrt.approx.f32", "rsqrt.approx.ftz.f32"])
def test_equal_lanes_give_what_unequal_ones_give(ptx_kernel, form):
    kernel = ptx_kernel(f"ld.global.b32 %r0, [%own]; {form} %r1, %r0; st.global.b32 [%own], %r1;")
    inputs = np.random.default_rng(0).integers(0, 1 << 32, 512, np.uint32)
    inputs[: 2 * len(EDGES)] = EDGES + [edge | 1 << 31 for edge in EDGES]
    together, alone = inputs.copy(), inputs.repeat(32).reshape(-1, 32)
    kernel(1, len(together), [together])
    for lanes in alone:
        kernel(1, 32, [lanes])
    np.testing.assert_array_equal(alone, together.repeat(32).reshape(-1, 32))
