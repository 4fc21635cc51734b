"""What OpenCL and CUDA share: the kernels, and a backend that runs them through a driver."""
