"""Expressions, the comparison of candidates' results, and the lines to paste."""

import ml_dtypes
import numpy as np
import pytest

import warpglass as wg
from warpglass.report.tune import Candidate, Search, Tuning, to_paste
from warpglass.tune import arrays
from warpglass.tune.expressions import Argument, Expression


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("cdiv(N, 3), N / 3, N % 3", (4, 3, 1)),
        ("(3 - N) / 2, (3 - N) % 2, N / 4.0", (-3, -1, 2.5)),
        ("max(N - 20, -N, -15) * 0.5", -5),
        ("1 < N <= 10 && not N == 3", True),
        ("N > 10 or N != 10", False),
    ],
)
def test_an_expression_has_its_value(text, value):
    assert Expression(text, ["N"], "--grid")(N=10) == value


@pytest.mark.parametrize("text", ["N.real", "open('f')", "N ** N", "[N]", "N +", "min(N, key=N)", "N / 0", "'a' * N"])
def test_anything_but_arithmetic_is_refused(text):
    with pytest.raises(wg.Error, match="--grid"):
        Expression(text, ["N"], "--grid")(N=10)


def test_arguments_are_made_as_written():
    floats, zeros, indices, half, plain = (
        Argument(text, ["N"], 0)(N=100) for text in ("bf16[N, 2]", "u8[N]", "i32[N] < N/10", "f16(N)", "min(N, 7)")
    )
    assert (floats.shape, floats.dtype, floats.astype(float).std().round()) == ((100, 2), ml_dtypes.bfloat16, 1)
    assert zeros.dtype == np.uint8 and not zeros.any()
    assert set(indices) == set(range(10))
    assert (half.tobytes(), plain) == (np.float16(100).tobytes(), 7)


def differing(first, second):
    return arrays.differing(*(arrays.Results([array], ["out"]).sketches() for array in (first, second)))


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
def test_results_may_differ_by_rounding_and_not_by_a_row(dtype):
    exact = np.random.default_rng(1).standard_normal((500, 200))
    right = exact.astype(dtype)
    assert not differing(right, (exact * 1.003).astype(dtype))
    assert not differing(right, np.asfortranarray(right))
    for wrong_row in (0, np.nan, right[0]):
        wrong = right.copy()
        wrong[-1] = wrong_row
        assert differing(right, wrong) == ["out"]


def test_close_runners_up_are_pasted_once_after_the_winners():
    def search(n, **times):
        ranked = [Candidate({}, paste, time_us=time_us) for paste, time_us in times.items()]
        return Search("kernel", "h100", {"n": n}, ranked, [], [], [])

    tuning = Tuning("script.py", [search(1, a=100, b=102, slow=106), search(2, c=10, a=10.1, d=10.2, fourth=10.3)])
    assert to_paste(tuning).splitlines()[2:] == [
        "a  # n=1; n=2 (+1.0%)",
        "c  # n=2",
        "b  # n=1 (+2.0%)",
        "d  # n=2 (+2.0%)",
    ]
