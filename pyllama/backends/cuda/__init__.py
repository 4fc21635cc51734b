"""CUDA devices, through pycuda, with NVRTC and graphs from cuda-bindings. Only the modules here import them."""
