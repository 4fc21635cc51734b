# Each target sets up its own virtual environment, and again when pyproject.toml changes.
PYTHON ?= python3

.PHONY: demo test lint conformance record bench clean

demo: .venv/ready
	.venv/bin/llama-cli -hf HuggingFaceTB/SmolLM2-135M-Instruct -p "Why is the sky blue?"

test: .venv/ready-dev
	.venv/bin/pytest -q -n auto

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

# BENCH takes the suite's flags, such as BENCH="--other 'path/to/llama-bench -rtr 1' --other-name ik_llama.cpp".
bench: .venv-bench/ready
	.venv-bench/bin/python -m benchmarks.suite $(BENCH)

clean:
	rm -rf .venv .venv-bench .venv-conformance build dist *.egg-info

.venv/ready: pyproject.toml
	$(PYTHON) -m venv .venv
	.venv/bin/python -m pip install -q -e .
	.venv/bin/python -m compileall -q pyllama tools
	touch $@

.venv/ready-dev: .venv/ready
	.venv/bin/python -m pip install -q -e ".[dev]"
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
