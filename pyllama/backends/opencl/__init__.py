"""OpenCL devices, through pyopencl. Only `device` imports it."""
