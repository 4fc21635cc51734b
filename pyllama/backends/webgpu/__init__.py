"""Metal, Vulkan and Direct3D 12 devices, through wgpu. Only `native` imports it."""
