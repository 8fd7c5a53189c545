"""CUDA's runtime API, and beside each of its calls the driver's form of it, where that has other arguments."""
