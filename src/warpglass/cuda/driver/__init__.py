"""What only the driver API has, for cuda-bindings, cuda.core, numba-cuda and programs that link libcuda."""
