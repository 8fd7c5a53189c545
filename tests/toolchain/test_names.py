import shutil

import pytest

from warpglass.toolchain.names import demangle, match_kernels, readable_names

GEMM_16 = "_ZN2ns4gemmIfLi16EEEvPT_i"
GEMM_32 = "_ZN2ns4gemmIfLi32EEEvPT_i"
SCALE_FLOAT = "_Z5scalePKfPf"
SCALE_INT = "_Z5scalePi"
INNER_SCALE = "_ZN1a1b5scaleEPi"
HIDDEN = "_ZN12_GLOBAL__N_16hiddenEPi"
FLAGGED = "_Z4scanIjLj8ELb1EEvPT_"
SYMBOLS = [GEMM_16, GEMM_32, SCALE_FLOAT, SCALE_INT, INNER_SCALE, HIDDEN, FLAGGED, "saxpy"]


def test_spellings_go_from_most_to_least_specific():
    assert readable_names(GEMM_16) == ["ns::gemm<float, 16>(float*, int)", "ns::gemm<float, 16>", "ns::gemm", "gemm"]
    assert readable_names(HIDDEN) == ["hidden(int*)", "hidden"]


@pytest.mark.parametrize("name", ["saxpy", "f", "_Zbroken"])
def test_a_name_that_is_not_mangled_stays(name):
    assert readable_names(name) == [name]


@pytest.mark.parametrize(
    ("wanted", "matches"),
    [
        ("saxpy", ["saxpy"]),
        (GEMM_32, [GEMM_32]),
        ("gemm", [GEMM_16, GEMM_32]),
        ("gemm<float,16>", [GEMM_16]),
        ("void ns :: gemm< float, 32 >(float *, int)", [GEMM_32]),
        ("scale", [SCALE_FLOAT, SCALE_INT]),
        ("scale(const float* __restrict__, float*)", [SCALE_FLOAT]),
        ("b::scale", [INNER_SCALE]),
        ("hidden", [HIDDEN]),
        ("scan<unsigned, 8, true>", [FLAGGED]),
        ("emm", []),
        ("", []),
    ],
)
def test_matching(wanted, matches):
    assert match_kernels(wanted, SYMBOLS) == matches


def test_a_very_long_instance_is_found_by_its_template():
    symbol = f"_ZN2ns4gemmIJ{'Li16E' * 300}EEEvv"
    assert match_kernels("ns::gemm", [symbol, SCALE_INT]) == [symbol]


@pytest.mark.skipif(not shutil.which("c++filt"), reason="needs c++filt")
def test_a_very_long_name_is_demangled_whole():
    assert demangle(f"_ZN2ns4gemmIJ{'Li32E' * 300}EEEvPf") == f"void ns::gemm<{', '.join(['32'] * 300)}>(float*)"


def test_a_very_long_name_keeps_its_template_without_cxxfilt(monkeypatch):
    monkeypatch.setenv("PATH", "")
    assert readable_names(f"_ZN2ns4gemmIJ{'Li64E' * 300}EEEvv")[-2:] == ["ns::gemm", "gemm"]
