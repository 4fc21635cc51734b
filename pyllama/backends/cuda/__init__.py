"""CUDA devices, through pycuda. What it lacks comes from cuda-bindings: NVRTC, graphs and launch attributes."""
