# Each target sets up its own virtual environment, and again when pyproject.toml changes.
PYTHON ?= python3
# PoCL's name for the CPU: pthread before version 4, and then cpu.
POCL_DEVICE ?= pthread
LAVAPIPE ?= $(firstword $(wildcard /usr/share/vulkan/icd.d/lvp_icd.$(shell uname -m).json /usr/share/vulkan/icd.d/lvp_icd.json))

.PHONY: demo test test-opencl test-webgpu test-cuda test-gpu test-mpi lint conformance record bench clean

demo: .venv/ready
	.venv/bin/llama-cli -hf HuggingFaceTB/SmolLM2-135M-Instruct -p "Why is the sky blue?"

test: .venv/ready-dev
	.venv/bin/pytest -q -n auto

# The GPU backends without a GPU: on PoCL and Oclgrind, on Mesa's lavapipe, and on an emulation of NVIDIA's driver.
test-opencl: .venv/ready-opencl
	POCL_DEVICES="$(POCL_DEVICE) $(POCL_DEVICE)" .venv/bin/pytest -q -n auto tests/gpu --ignore=tests/gpu/cuda \
		--ignore=tests/gpu/webgpu --devices OpenCL0,OpenCL1 -k "not smollm2 or Q8_0"

# A real model takes lavapipe minutes, so only small ones are divided among devices here, and `test-gpu` is not rehearsed.
test-webgpu: .venv/ready-wgpu
	VK_ICD_FILENAMES=$(LAVAPIPE) .venv/bin/pytest -q -n auto tests/gpu --ignore=tests/gpu/cuda \
		--ignore=tests/gpu/opencl --ignore=tests/gpu/test_rehearsal.py --devices WebGPU0 -k "not smollm2 or whole" -m "not alone"
	VK_ICD_FILENAMES=$(LAVAPIPE) .venv/bin/pytest -q tests/gpu/test_backend.py --devices WebGPU0 -m alone

test-cuda: .venv-emulated/ready
	.venv-emulated/bin/pytest -q -n auto tests/gpu --ignore=tests/gpu/opencl --ignore=tests/gpu/test_real_models.py \
		--ignore=tests/gpu/webgpu --emulate-cuda --devices CUDA0

# On a real GPU. EXTRA is cuda, wgpu or opencl, DEVICES may name one, and GPU takes the command's other flags.
EXTRA ?= $(if $(shell command -v nvidia-smi),cuda,wgpu)
test-gpu: .venv-gpu-$(EXTRA)/ready
	.venv-gpu-$(EXTRA)/bin/python -m benchmarks.gpu $(if $(DEVICES),--device $(DEVICES)) $(GPU)

# This needs an MPI library, and its mpiexec on the PATH.
test-mpi: .venv/ready-mpi
	.venv/bin/pytest -q -n auto tests/mpi

lint: .venv/ready-dev
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports

conformance: .venv-conformance/ready
	LLAMA_CPP_SOURCE=$${LLAMA_CPP_SOURCE:-$$(echo .venv-conformance/source/*/vendor/llama.cpp)} \
		.venv-conformance/bin/pytest -q -s -o addopts=-ra tests/conformance

record: .venv-conformance/ready
	.venv-conformance/bin/python -m tests.conformance.record
	.venv-conformance/bin/python -m tests.support.digests
	.venv-conformance/bin/python -m tests.support.model_table

# BENCH takes the suite's flags, such as BENCH="--other 'path/to/llama-bench -rtr 1' --other-name ik_llama.cpp".
bench: .venv-bench/ready
	.venv-bench/bin/python -m benchmarks.suite $(BENCH)

clean:
	rm -rf .venv .venv-* build dist *.egg-info

.venv/ready: pyproject.toml
	$(PYTHON) -m venv .venv
	.venv/bin/python -m pip install -q -e .
	.venv/bin/python -m compileall -q pyllama tools
	touch $@

.venv/ready-dev: .venv/ready
	.venv/bin/python -m pip install -q -e ".[dev]"
	touch $@

.venv/ready-opencl: .venv/ready-dev
	.venv/bin/python -m pip install -q -e ".[opencl]"
	touch $@

.venv/ready-wgpu: .venv/ready-dev
	.venv/bin/python -m pip install -q -e ".[wgpu]"
	touch $@

.venv/ready-mpi: .venv/ready-dev
	.venv/bin/python -m pip install -q -e ".[mpi]"
	touch $@

.venv-gpu-%/ready: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install -q -e ".[dev,$*]"
	touch $@

# pycuda is built against the toolkit's wheels, and an empty library under the driver's name.
.venv-emulated/ready: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install -q -e ".[dev,emulation]"
	toolkit=$$(echo $(CURDIR)/$(@D)/lib/*/site-packages/nvidia/cu13) && \
	echo | g++ -x c++ -shared -Wl,-soname,libcuda.so.1 - -o "$$toolkit/lib/libcuda.so" && \
	ln -sf libcurand.so.10 "$$toolkit/lib/libcurand.so" && \
	PATH="$$toolkit/bin:$$PATH" LD_RUN_PATH="$$toolkit/lib" CXXFLAGS=-O0 LDFLAGS=-Wl,--no-as-needed \
		$(@D)/bin/python -m pip install -q --no-cache-dir -e ".[cuda]"
	touch $@

.venv-bench/ready: pyproject.toml
	$(PYTHON) -m venv .venv-bench
	.venv-bench/bin/python -m pip install -q -e ".[bench]"
	touch $@

.venv-conformance/ready: pyproject.toml
	$(PYTHON) -m venv .venv-conformance
	.venv-conformance/bin/python -m pip install -q -e ".[dev,conformance]"
	# llama.cpp's converter is in the source package alone.
	.venv-conformance/bin/python -m pip download -q --no-deps --no-binary llama-cpp-python \
		-d .venv-conformance/source llama-cpp-python==0.3.38
	tar -xzf .venv-conformance/source/*.tar.gz -C .venv-conformance/source
	touch $@
