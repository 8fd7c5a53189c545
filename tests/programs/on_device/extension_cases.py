import torch
from torch.utils.cpp_extension import load_inline

SOURCE = """
#include <ATen/core/Tensor.h>
#include <c10/cuda/CUDAException.h>
#include <c10/cuda/CUDAStream.h>
#include <torch/library.h>

__global__ void squares(float *x) { x[threadIdx.x] *= x[threadIdx.x]; }

TORCH_LIBRARY(cases, library) {
    library.def("square_(Tensor(a!) x) -> ()", [](at::Tensor x) {
        squares<<<1, x.numel(), 0, c10::cuda::getCurrentCUDAStream()>>>(x.data_ptr<float>());
        C10_CUDA_KERNEL_LAUNCH_CHECK();
    });
}
"""


def test_an_extension_needs_no_settings():
    load_inline("cases", [], SOURCE, is_python_module=False, no_implicit_headers=True)
    x = torch.arange(4.0, device="cuda")
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        stream.wait_stream(torch.cuda.default_stream())
        torch.ops.cases.square_(x)
        assert (x + 1).tolist() == [1, 2, 5, 10]


def test_a_kernel_that_torch_compiles_with_nvrtc():
    kernel = torch.cuda._compile_kernel("__global__ void twice(float *x) { x[threadIdx.x] *= 2; }", "twice")
    kernel(block=(4, 1, 1), args=[x := torch.arange(4.0, device="cuda")])
    assert x.tolist() == [0, 2, 4, 6]
