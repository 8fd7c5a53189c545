import re
from pathlib import Path

import pytest

from warpglass import LoadError
from warpglass.hardware.targets import Target
from warpglass.toolchain import locate, nvrtc
from warpglass.toolchain.nvrtc import compile_cuda

RECORDED = sorted((Path(__file__).parents[1] / "recordings").glob("*/src/*.cu"))
SOURCES = [path for path in RECORDED if "int main(" not in path.read_text()]  # whole programs need nvcc
MACROS = {
    "faults": "-DBUG=0 -DPART_memory",
    "gemm": "-DOP=n256_f32_bf16_bf16 -DGROUPS=2 -DBN=256 -DSTAGES=3 -DPAIR=1",
    "probe": "-DOP=n8_f32_f16_f16 -DSTEPS=1 -DA_IN_REGISTERS=0",
}
HOPPER = Target.parse("sm_90a")
KERNEL = 'extern "C" __global__ void fill(int* out) { *out = VALUE; }\n'
TEMPLATE = "namespace ns { template <class T, int N> __global__ void fill(T* out) { *out = N; } }\n"
MAIN = "#include <vector>\nint main() { std::vector<int> host(4); fill<<<1, 1>>>(host.data()); }\n"

needs_nvcc = pytest.mark.skipif(not nvrtc.has_nvcc(), reason="needs nvcc and a host compiler")


@pytest.fixture
def without_nvcc(monkeypatch):
    monkeypatch.setattr(nvrtc, "has_nvcc", lambda: False)


@pytest.fixture
def compiled(tmp_path):
    def compile_text(text, encoding="utf-8", **keywords):
        (tmp_path / "kernel.cu").write_bytes(text.encode(encoding))
        return compile_cuda(tmp_path / "kernel.cu", HOPPER, **keywords)

    return compile_text


@pytest.mark.parametrize("source", SOURCES, ids=lambda path: path.stem)
def test_recorded_sources_compile(without_nvcc, source):
    target = Target.parse("sm_100a") if source.parts[-3] == "blackwell" else HOPPER
    assert ".entry" in compile_cuda(source, target, options=MACROS.get(source.stem, "")).ptx


def test_the_ptx_has_the_target_and_line_information(compiled, tmp_path):
    ptx = compiled(KERNEL, options=["-DVALUE=1"]).ptx
    assert ".target sm_90a" in ptx
    assert re.search(rf'\.file\s+1 "{re.escape(str(tmp_path))}.kernel\.cu"', ptx)
    assert re.search(r"\.loc\s+1 1 ", ptx)


@pytest.mark.parametrize(
    "options", ["-O3 -std c++14 -D VALUE=4321 -arch sm_80", ["-DVALUE=4321", "-gencode=arch=compute_80,code=sm_80"]]
)
def test_options_may_be_written_as_for_nvcc(without_nvcc, compiled, options):
    assert re.search(r"\.target sm_80.*4321", compiled(KERNEL, options=options).ptx, re.DOTALL)


def test_headers_come_from_the_sources_folder_and_the_include_folders(without_nvcc, compiled, tmp_path):
    (tmp_path / "math.h").write_text("#define VALUE (4000 + REST)\n")
    (tmp_path / "more").mkdir()
    (tmp_path / "more" / "rest.cuh").write_text("#define REST 321\n", encoding="utf-8-sig")
    assert "4321" in compiled(f'#include "math.h"\n#include <rest.cuh>\n{KERNEL}', include_dirs=tmp_path / "more").ptx


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "latin-1"])
def test_any_common_encoding_gives_the_same_ptx(compiled, encoding):
    text = f"// carré\n#define VALUE 1\n{KERNEL}"
    assert compiled(text.replace("\n", "\r\n"), encoding).ptx == compiled(text).ptx


def test_the_c_headers_work_without_a_host_compiler(without_nvcc, compiled):
    headers = "cassert cfloat cinttypes climits cmath cstddef cstdio cstdlib cstring ctime stdint.h iostream cuda.h"
    includes = "".join(f"#include <{name}>\n" for name in [*headers.split(), "cuda_runtime.h", "cuda_fp16.h"])
    body = """
        using namespace std;
        static_assert(sizeof(CUtensorMap) == 128 && offsetof(float2, y) == 4 && M_PI > 3.14 && INFINITY > FLT_MAX);
        static_assert(sizeof(std::sqrt(2.f)) == 4 && sizeof(std::sqrt(2)) == 8 && sizeof(std::fmax(1.f, 1.)) == 8);
        __global__ void all(float* x, std::uint64_t n, std::size_t i) {
            assert(n < INT_MAX && !std::isnan(*x));
            std::memcpy(x, x + 1, 4);
            std::printf("%" PRIu64 " %f", n, std::abs(x[i]) + exp(x[1]) + pow(x[2], 2) + min(1, int(n)));
        }
    """
    assert "vprintf" in compiled(includes + body).ptx


def test_the_cpp_headers_map_to_libcudacxx(without_nvcc, compiled):
    includes = "#include <limits>\n#include <type_traits>\n#include <utility>\n"
    value = "#define VALUE std::move(std::numeric_limits<std::make_signed_t<unsigned short>>::max())\n"
    assert "32767" in compiled(includes + value + KERNEL).ptx


def test_names_that_nvcc_declares_implicitly_need_no_include(without_nvcc, compiled):
    assert "2147483647" in compiled(KERNEL, options=["-DVALUE=uint(INT_MAX) * (INFINITY > M_PI)"]).ptx


def test_a_file_may_declare_those_names_itself(without_nvcc, compiled):
    assert (
        ".entry fill" in compiled(f"typedef unsigned long uint64_t;\nconst int INT_MAX = 1, VALUE = 1;\n{KERNEL}").ptx
    )


@pytest.mark.parametrize("host_code", ["", pytest.param("int main() {}", marks=needs_nvcc)])
def test_a_name_expression_instantiates_a_template(compiled, host_code):
    result = compiled(TEMPLATE + host_code, name_expressions=["ns::fill<float, 2 * 8>"])
    assert result.lowered_names == {"ns::fill<float, 2 * 8>": "_ZN2ns4fillIfLi16EEEvPT_"}
    assert ".entry _ZN2ns4fillIfLi16EEEvPT_" in result.ptx
    assert ".global .align" not in result.ptx


@needs_nvcc
def test_host_code_compiles_through_nvcc_whatever_the_folder_is_called(tmp_path):
    folder = tmp_path / "a b,$HOME`echo c`"
    folder.mkdir()
    (folder / "sum.cuh").write_text("__device__ int sum(int a, int b) { return a * threadIdx.x + b; }\n")
    (folder / "main.cu").write_text(f'#include "sum.cuh"\n{KERNEL}{MAIN}', encoding="utf-16")
    ptx = compile_cuda(folder / "main.cu", HOPPER, options=["-DVALUE=sum(4321, '`')"]).ptx
    assert "4321" in ptx
    assert set(re.findall(r'\.file\s+\d+ "(.*)"', ptx)) == {str(folder / "main.cu"), str(folder / "sum.cuh")}


@needs_nvcc
def test_a_mistake_beside_host_code_is_reported_without_noise(compiled):
    with pytest.raises(LoadError, match=r'kernel\.cu\(1\): error: identifier "VALUE" is undefined') as raised:
        compiled(KERNEL + MAIN)
    assert "JIT" not in str(raised.value)


@pytest.mark.parametrize(
    ("text", "keywords", "message"),
    [
        (f"\n{KERNEL}", {}, r'kernel\.cu\(2\): error: identifier "VALUE" is undefined'),
        ("int main() {}", {}, "install a host C\\+\\+ compiler"),
        ('#include "absent.h"', {}, 'cannot open source file "absent.h"'),
        (KERNEL, {"options": ["--frobnicate"]}, "--frobnicate"),
        (TEMPLATE, {"options": ["-dlto"]}, "made no PTX"),
        (KERNEL, {"options": [3]}, "a compiler option is text"),
        (KERNEL, {"options": "-arch=sm_1000"}, "unknown target"),
        (KERNEL, {"include_dirs": ["no/such"]}, "is not a folder"),
        (TEMPLATE, {"name_expressions": ["ns::other<1>"]}, "other"),
    ],
)
def test_failures_name_their_cause(without_nvcc, compiled, text, keywords, message):
    with pytest.raises(LoadError, match=message):
        compiled(text, **keywords)


def test_a_missing_nvrtc_says_what_to_install(compiled, monkeypatch):
    monkeypatch.setattr(locate, "cuda_roots", list)
    nvrtc.load_nvrtc.cache_clear()
    with pytest.raises(LoadError, match=r"pip install '\.\[cuda\]'"):
        compiled(KERNEL)
