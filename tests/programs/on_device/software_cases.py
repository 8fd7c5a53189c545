"""Where a run differs from a real GPU: it notices more, and refuses some things."""

import inspect
from pathlib import Path

import pytest
import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

import warpglass as wg


@triton.jit
def copy(source, target, BLOCK: tl.constexpr):
    tl.store(target + tl.arange(0, BLOCK), tl.load(source + tl.arange(0, BLOCK)))


def test_an_overrun_names_the_line_and_argument_even_between_neighbours():
    tensors = [torch.zeros(128, device="cuda") for _ in range(16)]
    for tensor in tensors:
        with pytest.raises(wg.KernelFault, match=r"past the end of argument 1 \(target\)") as fault:
            copy[(1,)](torch.zeros(256, device="cuda"), tensor, 256)
    assert (fault.value.file, fault.value.line) == (__file__, inspect.getsourcelines(copy.fn)[1] + 2)


def abutting(count, size):
    with torch.cuda.use_mem_pool(pool := torch.cuda.MemPool()):
        tensors = [torch.zeros(size, device="cuda") for _ in range(count)]
    assert [each.data_ptr() - tensors[0].data_ptr() for each in tensors] == [4 * size * at for at in range(count)]
    return pool, *tensors


@triton.jit
def shifted(source, target, rows, BLOCK: tl.constexpr):
    columns, row = tl.arange(0, BLOCK), tl.program_id(0)
    tl.store(target + row * BLOCK + columns, tl.load(source + tl.load(rows + row) * BLOCK + columns))


@pytest.mark.parametrize("count", [1, 1000], ids=["once", "hot"])
def test_an_overrun_into_another_argument_is_a_fault(count):
    _pool, first, second = abutting(2, 128 * count)
    rows = torch.arange(count, device="cuda")
    shifted[(count,)](first, second, rows, 128)
    with pytest.raises(wg.KernelFault, match=r"past the end of argument 0 \(source\).*, in argument 1 \(target\)"):
        shifted[(count,)](first, second, rows + 1, 128)
    with pytest.raises(wg.KernelFault, match=r"before the start of argument 0 \(source\)"):
        shifted[(count,)](second, first, rows - 1, 128)


def test_only_a_fault_that_allowing_overruns_would_mend_names_that_option():
    _pool, first, second = abutting(2, 128)
    with pytest.raises(wg.KernelFault, match="pass --allow-overrun BYTES"):
        shifted[(1,)](first, second, torch.tensor([1], device="cuda"), 128)
    for row in (-1, 1 << 40):
        with pytest.raises(wg.KernelFault) as fault:
            shifted[(1,)](second, first, torch.tensor([row], device="cuda"), 128)
        assert "--allow-overrun" not in str(fault.value)


def test_one_load_may_choose_between_neighbours():
    @triton.jit
    def join(first, second, out):
        source = tl.where(tl.program_id(0) == 0, first, second)
        tl.store(out + tl.program_id(0) * 128 + tl.arange(0, 128), tl.load(source + tl.arange(0, 128)))

    (_pool, first, second), out = abutting(2, 128), torch.empty(256, device="cuda")
    join[(2,)](first, second.fill_(1), out)
    assert out.tolist() == [0] * 128 + [1] * 128


def test_device_assert_fires_only_when_debugging():
    @triton.jit
    def require_positive(x):
        tl.device_assert(tl.load(x) > 0, "x must be positive")

    x = torch.zeros(1, device="cuda")
    require_positive[(1,)](x)
    require_positive[(1,)](x + 1, debug=True)
    with pytest.raises(wg.KernelFault, match="x must be positive"):
        require_positive[(1,)](x, debug=True)


def test_a_pointer_to_freed_memory_faults():
    x = torch.zeros(256, device="cuda")
    compiled = copy[(1,)](x, x, 256)
    with pytest.raises(wg.KernelFault, match="out-of-bounds"):
        compiled[(1, 1, 1)](x, x.clone().data_ptr(), 256)


def test_a_bad_descriptor_is_named():
    @triton.jit
    def clear(tiles):
        tiles.store([0, 0], tl.zeros([8, 16], tl.float32))

    tiles = TensorDescriptor.from_tensor(torch.zeros(8, 16, device="cuda"), [8, 16])
    tiles.strides = [17, 1]
    with pytest.raises(wg.LaunchError, match=r"descriptor tiles: .*strides\[0\] is 68 bytes"):
        clear[(1,)](tiles)


def test_a_library_s_kernels_replace_torch_s_on_the_device_only():
    def product(a, b):
        assert a.is_cuda
        return torch.full((len(a), b.shape[1]), a.element_size(), dtype=a.dtype, device=a.device)

    def twos(size, *, device, **_):
        out = torch.empty(size, device=device)
        copy[(1,)](torch.full(size, 2.0, device=device), out, size[0])
        return out

    x = torch.ones(4, 4, dtype=torch.float16, device="cuda")
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("mm", product, "CUDA")
        library.impl("zeros", twos, "CUDA")
        library.impl("div.Tensor", product, "CUDA")
        assert torch.equal(torch.arange(2) / 2, torch.tensor([0, 0.5]))
        # `linear` reaches `mm` inside torch.
        assert torch.nn.functional.linear(x, x).unique().tolist() == [2]
        assert (x.cpu() @ x.cpu()).unique().tolist() == [4]
        assert (torch.zeros(16, device="cuda").sum(), torch.zeros(16).sum()) == (32, 0)
    assert (x @ x).unique().tolist() == [4]


def test_cublas_references():
    from triton._C.libtriton import nvidia

    a, b, c, out = torch.randint(-3, 4, (4, 16, 16), device="cuda").half()
    cublas = nvidia.cublas.CublasLt(torch.empty(1024, dtype=torch.uint8, device="cuda"))
    cublas.matmul(a, b, out)
    assert torch.equal(out, a @ b.T)
    cublas.gemm(a, b, c, out, 2.0, -1.0)
    assert torch.equal(out, 2 * a @ b.T - c)


@pytest.mark.parametrize(("kind", "block"), [("mxfp8", 32), ("nvfp4", 16)])
def test_cublas_block_scaled_references(kind, block):
    from triton._C.libtriton import nvidia

    rows, depth = 256, 8 * block
    powers = torch.randint(-1, 2, (rows, 8), device="cuda")
    row, column = torch.meshgrid(*(torch.arange(size, device="cuda") for size in powers.shape), indexing="ij")
    places = (row // 128 * 2 + column // 4) * 512 + row % 32 * 16 + row % 128 // 32 * 4 + column % 4
    scales = torch.empty(powers.numel(), dtype=torch.uint8, device="cuda")
    scales[places] = (powers + 127 if kind == "mxfp8" else (powers + 7) * 8).byte()
    values = torch.tensor([1.5, -0.5], device="cuda").repeat(rows, depth // 2)
    if kind == "mxfp8":
        stored = values.to(torch.float8_e4m3fn)
    else:
        stored = torch.full((rows, depth // 2), 0x93, dtype=torch.uint8, device="cuda")
    out = torch.empty(rows, rows, dtype=torch.half, device="cuda")
    getattr(nvidia.cublas.CublasLt(None), f"block_scaled_matmul_{kind}")(stored, stored, out, scales, scales)
    scaled = values * 2.0 ** powers.repeat_interleave(block, 1)
    assert torch.equal(out, (scaled @ scaled.T).half())


def test_a_cubin_is_made_only_on_demand():
    x = torch.zeros(32, device="cuda")
    compiled = copy[(1,)](x, x, 32)
    folder = Path(next(iter(compiled.metadata_group.values()))).parent

    def cubins():
        return [file for file in folder.iterdir() if file.read_bytes().startswith(b"\x7fELF")]

    assert not cubins()
    assert compiled.n_regs > 0
    assert [file.read_bytes() for file in cubins()] == [compiled.asm["cubin"]] == [compiled.kernel]


def test_what_ptxas_refuses_fails_to_compile():
    @triton.jit
    def mistyped(x):
        tl.store(x, tl.inline_asm_elementwise("abs.u32 $0, $1;", "=r,r", [tl.load(x)], tl.int32, True, 1))

    with pytest.raises(triton.runtime.errors.PTXASError):
        mistyped.warmup(torch.int32, grid=(1,))


def test_proton_is_idle(tmp_path):
    import triton.profiler as proton

    x = torch.arange(256, device="cuda")
    session = proton.start(str(tmp_path / "profile"), hook="triton")
    proton.deactivate(session)
    proton.activate(session)
    with proton.scope("copy", {"bytes": 1}):
        copy[(1,)](x, y := torch.zeros_like(x), 256)
    proton.finalize()
    assert torch.equal(x, y)
    assert not list(tmp_path.iterdir())


@triton.jit
def product(a, b, out, DEPTH: tl.constexpr):
    rows, k = tl.arange(0, 64), tl.arange(0, 32)
    total = tl.zeros((64, 64), tl.float32)
    for first in range(0, DEPTH, 32):
        left = tl.load(a + rows[:, None] * DEPTH + first + k)
        total = tl.dot(left, tl.load(b + (first + k[:, None]) * 64 + rows), total)
    tl.store(out + rows[:, None] * 64 + rows, total)


def test_torch_s_half_products_have_a_kernel_s_bits():
    torch.manual_seed(0)
    a, b, out = (torch.randn(size, device="cuda").half() for size in ((64, 4096), (4096, 64), (64, 64)))
    product[(1,)](a, b, out, 4096)
    assert torch.equal(a @ b, out)
    assert torch.mm(a, b, out=(filled := a.new_empty(0))) is filled
    assert torch.equal(filled, out)
    assert torch.equal(torch.nn.functional.linear(a[:7], b.T[:33]), out[:7, :33])
    assert torch.equal(a.view(2, 1, 32, -1) @ b.expand(3, -1, -1), out.view(2, 1, 32, 64).expand(-1, 3, -1, -1))


def test_tritons_resident_clusters_lie_within_gpcs():
    @triton.jit
    def empty():
        pass

    kernel, utils = empty[(1,)](), triton.runtime.driver.active.utils
    fit = wg.occupancy("h100", threads=128, registers=kernel.n_regs, shared_bytes=200_000, cluster=8)
    assert utils.cuOccupancyMaxActiveClusters(kernel.function, 200_000, 8) == fit.blocks_per_wave // 8 < 132 // 8
