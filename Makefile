# Every target creates the virtual environments that it needs. Requires Python 3.15 or later and a C++ compiler.
PYTHON ?= python3
GPU_IMAGE_PYTHON ?= 3.12
ONNX_PYTHON ?= 3.14
CROSS_PACKAGES := gxx_impl_linux-aarch64 qemu-execve-aarch64
UV := .venv-uv/bin/uv
INSTALL := $(UV) pip install --quiet --compile-bytecode
RUN := .venv/bin/python -m

.PHONY: demo test lint cross-tools test-models test-gpu-image bench

demo: .venv/installed
	$(RUN) bench.demo

test: lint cross-tools
	$(RUN) pytest -n 2

lint: .venv/installed
	$(RUN) ruff check .
	$(RUN) ruff format --check .
	$(RUN) mypy

# The Arm kernels' tests need a cross compiler and QEMU. Without root, conda-forge has both for x86-64 Linux (1 GB).
cross-tools:
	@[ -x .venv-cross/bin/qemu-execve-aarch64 ] || (command -v aarch64-linux-gnu-g++ && command -v qemu-aarch64) >/dev/null \
	|| ([ "$$(uname -sm)" = "Linux x86_64" ] && command -v micromamba >/dev/null \
	    && micromamba create --quiet --yes --prefix $(CURDIR)/.venv-cross --channel conda-forge $(CROSS_PACKAGES)) \
	|| echo "Skipping the Arm tests: they need micromamba, or Debian's g++-aarch64-linux-gnu and qemu-user."

test-models: .venv/installed
	$(RUN) pytest -m pretrained

# Installs only qfx's dependencies, since qfx itself requires a later Python. PYENV_VERSION overrides .python-version.
test-gpu-image: $(UV)
	PYENV_VERSION=$(GPU_IMAGE_PYTHON) $(UV) venv --quiet --allow-existing --no-project --python $(GPU_IMAGE_PYTHON) .venv-gpu-image
	$(INSTALL) --python .venv-gpu-image --requirements pyproject.toml --extra test --overrides tests/gpu/image-overrides.txt
	.venv-gpu-image/bin/python -m pytest -n 2 tests/gpu tests/decode

bench: .venv/installed .venv-onnx/installed
	$(RUN) bench.linear

$(UV):
	$(PYTHON) -m venv .venv-uv
	.venv-uv/bin/python -m pip install --quiet uv

.venv/installed: pyproject.toml | $(UV)
	@echo "Installing into .venv; torch is a download of about 3 GB."
	$(UV) venv --quiet --allow-existing --python $(PYTHON) .venv
	$(INSTALL) --python .venv --editable ".[dev]"
	touch $@

# bench.linear runs ONNX Runtime in this environment, since onnxruntime has no build for Python 3.15.
.venv-onnx/installed: bench/linear/onnx-requirements.txt | $(UV)
	PYENV_VERSION=$(ONNX_PYTHON) $(UV) venv --quiet --allow-existing --no-project --python $(ONNX_PYTHON) .venv-onnx
	$(INSTALL) --python .venv-onnx --requirements $<
	touch $@
