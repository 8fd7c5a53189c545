import copy
import gc
import io
import pickle
import subprocess
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

CUDA = torch.device("cuda", 0)


@pytest.fixture
def x():
    torch.manual_seed(0)
    return torch.randn(4, 8, device="cuda")


ON_DEVICE = {
    "factory": lambda x: torch.zeros(3, device="cuda"),
    "index": lambda x: torch.arange(3, device=torch.device(0)),
    "device_of": lambda x: torch.full((2,), 1.0, device=x.device),
    "empty": lambda x: torch.empty(0, device="cuda:0"),
    "list": lambda x: torch.tensor([1, 2], device=CUDA),
    "sparse": lambda x: x.to_sparse().to_dense(),
    "like": lambda x: torch.empty_like(x),
    "like_host": lambda x: torch.ones_like(x.cpu(), device="cuda"),
    "new": lambda x: x.new_zeros(2),
    "new_tensor": lambda x: x.new_tensor([1.0]),
    "cuda": lambda x: torch.ones(2).cuda(),
    "to": lambda x: torch.ones(2).to("cuda", torch.float16, non_blocking=True),
    "to_keyword": lambda x: torch.ones(2).to(dtype=torch.int8, device="cuda"),
    "to_tensor": lambda x: torch.ones(2).to(x),
    "type_as": lambda x: torch.ones(2).type_as(x),
    "type": lambda x: x.type(torch.float64),
    "dtype": lambda x: x.to(torch.float8_e4m3fn).half(),
    "view": lambda x: x.T[1:].view(torch.int32),
    "host_scalar": lambda x: torch.tensor(2.0) * x,
    "host_index": lambda x: x[torch.tensor([0, 2])],
    "tuple": lambda x: x.max(1).indices,
    "sequence": lambda x: torch.cat([x, x]),
    "iteration": lambda x: next(iter(x)),
    "out": lambda x: torch.add(x, x, out=torch.empty(0, device="cuda")),
    "vmap": lambda x: torch.vmap(torch.sum)(x),
    "parameter": nn.Parameter,
    "deepcopy": copy.deepcopy,
    "pickle": lambda x: pickle.loads(pickle.dumps(x)),
}
ON_HOST = {
    "factory": lambda x: torch.zeros(3),
    "cpu": lambda x: x.cpu(),
    "to": lambda x: x.to("cpu", torch.float64),
    "to_tensor": lambda x: x.to(torch.ones(1)),
    "like": lambda x: torch.zeros_like(x, device="cpu"),
    "as_tensor": lambda x: torch.as_tensor(x, device="cpu"),
    "list": lambda x: torch.tensor([x[0, 0], x[0, 1]]),
    "size": lambda x: torch.arange(x.new_tensor(3).long()),
    "copy_": lambda x: torch.empty(4, 8).copy_(x),
    "view_as": lambda x: torch.empty(32).view_as(x),
    "pinned": lambda x: torch.ones(2, pin_memory=True)[1:],
}


@pytest.mark.parametrize("name", ON_DEVICE)
def test_result_is_on_the_device(x, name):
    result = ON_DEVICE[name](x)
    assert (result.device, result.is_cuda, result.is_cpu, result.get_device()) == (CUDA, True, False, 0)


@pytest.mark.parametrize("name", ON_HOST)
def test_result_is_on_the_host(x, name):
    assert ON_HOST[name](x).device.type == "cpu"
    assert x.is_cuda


def test_transfers_copy(x):
    array = np.ones(3, np.float32)
    host = torch.from_numpy(array)
    for moved in (host.cuda(), host.to("cuda"), *(torch.as_tensor(each, device="cuda") for each in (array, host))):
        moved.zero_()
    assert array.all()
    assert not host.is_cuda
    x.cpu().zero_()
    x.numpy(force=True).fill(0)
    assert x.all()
    assert x.cuda() is x.to("cuda") is x


def test_sides_do_not_mix(x):
    with pytest.raises(RuntimeError, match="same device"):
        x + torch.ones(8)
    with pytest.raises(RuntimeError, match="device"):
        torch.ones(8)[torch.tensor([1], device="cuda")]
    with pytest.raises(AssertionError, match="device"):
        assert_close(x, x.cpu())
    for convert in (torch.Tensor.numpy, np.asarray):
        with pytest.raises(TypeError, match=r"Tensor\.cpu"):
            convert(x)
    with pytest.raises(RuntimeError, match="invalid device ordinal"):
        torch.ones(1, device="cuda:5")


def test_printing():
    x = torch.tensor([1.5, 2.0], device="cuda")
    assert str(x) == f"{x}" == "tensor([1.5000, 2.0000], device='cuda:0')"
    assert f"{x[0]:.2f}" == "1.50"
    assert repr(x.cpu()) == "tensor([1.5000, 2.0000])"
    assert x.type() == "torch.cuda.FloatTensor"


def test_default_device():
    with torch.device("cuda"):
        assert nn.Linear(2, 2).weight.is_cuda
        assert not torch.ones(1, device="cpu").is_cuda
    torch.set_default_device("cuda")
    try:
        assert torch.rand(2).device == torch.tensor([1]).device == torch.get_default_device() == CUDA
    finally:
        torch.set_default_device(None)
    assert not torch.ones(1).is_cuda


def test_other_threads(x):
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(lambda: (x + torch.ones(8, device="cuda")).is_cuda).result()


def test_device_and_host_draw_from_separate_generators():
    torch.manual_seed(1)
    host_alone = torch.rand(4)
    torch.manual_seed(1)
    first = torch.rand(4, device="cuda")
    assert torch.equal(torch.rand(4), host_alone)
    assert not torch.equal(first.cpu(), host_alone)
    torch.cuda.manual_seed(1)
    assert torch.equal(torch.empty(4, device="cuda").uniform_(), first)
    with torch.random.fork_rng():
        inside = F.dropout(torch.ones(64, device="cuda"))
    assert torch.equal(F.dropout(torch.ones(64, device="cuda")), inside)


def test_generators():
    generator = torch.Generator(device="cuda").manual_seed(3)
    assert (generator.device.type, generator.initial_seed()) == ("cuda", 3)
    assert isinstance(generator, torch.Generator)
    assert isinstance(torch.default_generator, torch.Generator)
    first = torch.randn(4, device="cuda", generator=generator)
    assert torch.equal(torch.randn(4, device="cuda", generator=generator.manual_seed(3)), first)
    state = generator.get_state()
    assert state.view(torch.int64).tolist() == [3, generator.get_offset()]
    second = torch.randn(4, device="cuda", generator=generator)
    assert not torch.equal(second, first)
    assert torch.equal(torch.randn(4, device="cuda", generator=generator.set_state(state)), second)
    with pytest.raises(RuntimeError, match="generator"):
        torch.randn(4, device="cuda", generator=torch.Generator())


@pytest.mark.parametrize("options", [{}, {"foreach": False}, {"fused": True}], ids=str)
def test_training_matches_the_host(x, options):
    host = nn.Sequential(nn.Linear(8, 4), nn.BatchNorm1d(4), nn.GELU())
    device = copy.deepcopy(host).cuda()
    for model, batch in ((host, x.cpu()), (device, x)):
        optimizer = torch.optim.AdamW(model.parameters(), eps=1e-3, **options)
        for _ in range(2):
            optimizer.zero_grad()
            model(batch).square().sum().backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
    assert all(each.is_cuda for each in (*device.state_dict().values(), device[0].weight.grad))
    assert_close(device.cpu().state_dict(), host.state_dict())


def test_custom_backward_sees_the_device(x):
    seen = []

    class Twice(torch.autograd.Function):
        @staticmethod
        def forward(ctx, tensor):
            ctx.save_for_backward(tensor)
            return tensor * 2, tensor * 3

        @staticmethod
        def backward(ctx, used, unused):
            seen.extend(each.is_cuda for each in (used, unused, *ctx.saved_tensors))
            return used * torch.full_like(used, 2, device="cuda") + unused

    x.requires_grad_().register_hook(lambda gradient: seen.append(gradient.is_cuda))
    Twice.apply(x)[0].cpu().sum().backward()
    assert seen == [True] * 4
    assert_close(x.grad, torch.full_like(x, 2))


def test_gradients_stay_beside_their_tensors(x):
    host = torch.ones(4, 8, requires_grad=True)
    moved = host.cuda()
    moved.retain_grad()
    (moved + x).backward(x)
    assert (host.grad.is_cuda, moved.grad.is_cuda, x.is_cuda) == (False, True, True)
    x.requires_grad_()
    result = checkpoint(lambda tensor: tensor.sin() * torch.ones(8, device=tensor.device), x, use_reentrant=False)
    assert_close(torch.autograd.grad(result.sum(), x)[0], x.cos())


def test_autocast(x):
    with torch.autocast("cuda"):
        product = x @ x.T
        assert (product.dtype, product.softmax(0).dtype, product.relu().dtype) == (torch.half, torch.float, torch.half)
        assert (x.cpu() @ x.cpu().T).dtype == torch.float32
    with torch.autocast("cuda", torch.bfloat16):
        assert F.linear(x, x).dtype == torch.bfloat16
    assert F.linear(x, x).dtype == torch.float32


def test_gradient_scaling(x):
    model, scaler = nn.Linear(8, 2, device="cuda"), torch.amp.GradScaler("cuda", init_scale=4.0)
    expected = model.bias.detach() - len(x)
    with torch.autocast("cuda"):
        loss = model(x).sum()
    scaler.scale(loss).backward()
    scaler.step(torch.optim.SGD(model.parameters(), lr=1.0))
    scaler.update()
    assert_close(model.bias.detach(), expected)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_references(dtype):
    q = torch.randn(2, 2, 64, 32, device="cuda", dtype=dtype)
    wide = q.double()
    assert_close(q @ q.mT, (wide @ wide.mT).to(dtype), atol=1e-2, rtol=1e-2)
    assert_close(q.softmax(-1), wide.softmax(-1).to(dtype))
    attended = F.scaled_dot_product_attention(wide, wide, wide, is_causal=True)
    with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION):
        assert_close(F.scaled_dot_product_attention(q, q, q, is_causal=True), attended.to(dtype), atol=2e-2, rtol=2e-2)
    assert torch.bmm(q[0], q[0].mT, torch.float32).dtype == torch.float32
    with pytest.raises(RuntimeError):
        q @ q.float().mT


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_large_half_precision_operators_keep_their_type_and_round_once(dtype):
    operators = [
        (F.linear, [(1024, 512), (512, 512), (512,)]),
        (F.conv2d, [(2, 16, 20, 20), (8, 16, 3, 3), (8,)]),
        (F.scaled_dot_product_attention, [(1, 2, 64, 32)] * 3 + [(64, 64)]),
    ]
    for operator, shapes in operators:
        given = [torch.randn(shape).to(dtype) for shape in shapes]
        found = operator(*(each.cuda() for each in given))
        assert_close(found.cpu(), operator(*(each.double() for each in given)).to(dtype), atol=1e-2, rtol=1e-2)


def test_half_precision_gradients_are_summed_in_float32():
    x = torch.randn(8192, 8, device="cuda").half()
    bias = torch.zeros(8, device="cuda", dtype=torch.half, requires_grad=True)
    F.layer_norm(x, (8,), torch.ones_like(bias), bias).sum().backward()
    assert bias.grad.tolist() == [8192] * 8


def test_scaled_fp8_product():
    a, b = torch.randint(-3, 4, (2, 32, 32), device="cuda").to(torch.float8_e4m3fn)
    scale = torch.tensor(0.5, device="cuda")
    assert_close(torch._scaled_mm(a, b.T, scale, scale, out_dtype=torch.float32), a.float() @ b.float().T / 4)


def test_scripted_functions_and_custom_operators(x):
    @torch.jit.script
    def scripted(tensor):
        return tensor.exp() + 1

    @torch.library.custom_op("cases::shifted", mutates_args=(), device_types="cuda")
    def shifted(tensor: torch.Tensor) -> torch.Tensor:
        assert tensor.is_cuda
        return tensor.exp() + torch.ones(8, device="cuda")

    assert_close(scripted(x), x.exp() + 1)
    assert_close(shifted(x), x.exp() + 1)
    assert_close(torch.ops.cases.shifted(x), x.exp() + 1)


def test_saving_keeps_the_device(x):
    file = io.BytesIO()
    torch.save([x, x.cpu()], file)
    for location, expected in ((None, [True, False]), ("cpu", [False, False]), ("cuda", [True, True])):
        file.seek(0)
        assert [tensor.is_cuda for tensor in torch.load(file, map_location=location)] == expected


def test_streams_and_events(x):
    stream, start, end = torch.cuda.Stream(), *(torch.cuda.Event(enable_timing=True) for _ in range(2))
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.device(x.device), torch.cuda.stream(stream):
        assert torch.cuda.current_stream() == stream
        start.record()
        doubled = x * 2
        doubled.record_stream(stream)
        end.record()
    assert torch.cuda.current_stream() == torch.cuda.default_stream() != stream
    torch.cuda.synchronize()
    assert end.query()
    assert start.elapsed_time(end) > 0
    assert_close(doubled, x + x)


def test_queries_describe_an_h100():
    properties = torch.cuda.get_device_properties("cuda")
    assert (torch.cuda.is_available(), torch.cuda.device_count(), torch.cuda.current_device()) == (True, 1, 0)
    assert (torch.cuda.get_device_capability(), properties.multi_processor_count) == ((9, 0), 132)
    assert torch.cuda.get_device_capability((0, "names no device")) == (9, 0)
    assert torch.cuda.get_device_name(0).startswith("NVIDIA H")
    assert torch.accelerator.current_accelerator().type == "cuda"
    assert torch.accelerator.is_available()


def test_memory_is_aligned_and_counted():
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    tensors = [torch.empty(1000, dtype=torch.uint8, device="cuda") for _ in range(8)]
    assert {tensor.data_ptr() % 256 for tensor in tensors} == {0}
    assert torch.cuda.memory_allocated() - before == 8 * 1024
    del tensors
    assert (torch.cuda.memory_allocated(), torch.cuda.max_memory_allocated()) == (before, before + 8 * 1024)


@pytest.mark.parametrize("count", [1 << 20, (1 << 20) + 3])
def test_large_results_are_aligned_and_can_grow(count):
    result = torch.ones(count, device="cuda") + 1
    assert result.data_ptr() % 256 == 0
    assert result.resize_(count + 5)[:count].sum() == 2 * count


def test_running_out_of_memory():
    with pytest.raises(torch.cuda.OutOfMemoryError, match="out of memory"):
        torch.empty(1 << 50, dtype=torch.uint8, device="cuda")
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(1e-3)
    try:
        with pytest.raises(torch.cuda.OutOfMemoryError):
            torch.empty(1 << 28, dtype=torch.uint8, device="cuda")
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


def test_an_output_that_is_too_small_grows(x):
    values, indices = torch.empty(1, device="cuda"), torch.empty(2, dtype=torch.long, device="cuda")
    torch.sort(x, out=(values, indices))
    assert_close((values, indices), tuple(x.sort()))
    assert (values.untyped_storage().nbytes(), values.data_ptr() % 256) == (4 * x.numel(), 0)


def test_types_and_operators_that_only_a_gpu_has(x):
    volume = x.reshape(1, 2, 4, 4)
    assert_close(F.avg_pool3d(volume.half(), 2), F.avg_pool3d(volume.half().float(), 2).half())
    out = torch.empty(0, dtype=torch.half, device="cuda")
    assert torch.ops.aten.avg_pool3d.out(volume.half(), [2] * 3, out=out) is out
    assert_close(out, F.avg_pool3d(volume.half(), 2))
    assert torch.eye(3, dtype=torch.bool, device="cuda").trace() == 3
    assert torch.histc(torch.tensor([0, 3, 3], device="cuda"), 2).tolist() == [1, 2]
    ones = torch.ones(2, device="cuda")
    normed = torch.cudnn_batch_norm(volume, ones, ones * 0, None, None, True, 0.1, 1e-5)[0]
    assert_close(normed, F.batch_norm(volume, None, None, training=True))


def test_saved_tensors_can_wait_on_the_host(x):
    with torch.autograd.graph.save_on_cpu(pin_memory=True):
        loss = x.requires_grad_().square().sum()
    loss.backward()
    assert_close(x.grad, 2 * x)


def test_a_copied_generator_repeats_the_draws():
    generator = torch.Generator("cuda").manual_seed(5)
    torch.rand(3, device="cuda", generator=generator)
    twins = generator.clone_state(), copy.deepcopy(generator), generator
    assert len({torch.rand(1, device="cuda", generator=twin).item() for twin in twins}) == 1


def test_streams_and_events_of_any_device():
    stream, event = torch.Stream(device="cuda"), torch.Event(enable_timing=True)
    with stream:
        event.record(torch.accelerator.current_stream())
    assert (stream.device.type, torch.Stream("cpu").device.type, event.query()) == ("cuda", "cpu", True)
    assert isinstance(torch.cuda.current_stream(), torch.Stream)


def test_tensor_types_and_the_array_interface(x):
    assert torch.cuda.LongTensor([1, 2]).device == CUDA
    assert [isinstance(each, torch.cuda.FloatTensor) for each in (x, x.cpu(), x.half())] == [True, False, False]
    interface = x.T.__cuda_array_interface__
    assert (interface["data"][0], interface["shape"], interface["strides"]) == (x.data_ptr(), (8, 4), (4, 32))


def test_nvidia_smi_agrees_with_torch():
    query = ["nvidia-smi", "-i", "0", "--query-gpu=name,compute_cap,uuid", "--format=csv,noheader"]
    properties = torch.cuda.get_device_properties(0)
    assert subprocess.check_output(query, text=True) == f"{properties.name}, 9.0, GPU-{properties.uuid}\n"
    query = ["nvidia-smi", "-i", "0", "--query-gpu=memory.used,memory.free", "--format=csv,noheader,nounits"]
    assert subprocess.check_output(query, text=True) == f"0, {properties.total_memory >> 20}\n"


def test_long_half_products_have_gradients():
    halves = [torch.randint(-2, 3, size, device="cuda").half() for size in ((2, 5, 300), (7, 300), (7,))]
    gradients = []
    for operands in (halves, [each.double() for each in halves]):
        result = F.linear(*(each.requires_grad_() for each in operands))
        gradients.append([result, *torch.autograd.grad(result, operands, result.detach().sign())])
    assert_close(*gradients, check_dtype=False, atol=0, rtol=0)
