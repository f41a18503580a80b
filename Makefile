# Each target sets up all that it needs: a virtual environment, and an OpenCL driver for the CPU
# where none works. Pass options on with ARGS, as in `make demo ARGS="--devices 3"`.
PYTHON ?= python3
VENV ?= .venv
JOBS ?= 3
FUZZ ?= 100
BIN := $(VENV)/bin
INSTALL ?= $(BIN)/python -m pip install --quiet
HAS_DRIVER := import dataflow as df; raise SystemExit(all(d.driver == "numpy" for d in df.list_devices()))
GPU_TOOLS ?= build/gpu-tools
# These are taken even if they are installed, since they are looked for in that folder alone.
GPU_PACKAGES := clang-19 libclang-common-19-dev libclc-19 rocm-device-libs intel-opencl-icd

.PHONY: demo test test-long test-lowest campaign fuzz lint bench gpu-compile

demo: $(VENV)/.examples
	$(BIN)/python examples/mnist_cnn.py $(ARGS)

test: $(VENV)/.dev
	$(BIN)/python -m pytest -rs --numprocesses $(JOBS) --dist loadfile $(ARGS)

# Serve's packages make every Ray slower to start, so they go in an environment of their own.
# It shares Mesa's driver, if .ci/run has unpacked that.
test-long:
	$(MAKE) .venv-long/.dev VENV=.venv-long
	.venv-long/bin/python -m pip install --quiet "ray[serve]"
	ln -sfn $(abspath $(VENV))/mesa .venv-long/mesa
	.venv-long/bin/python -m pytest -rs -m long $(ARGS)

# The same tests, with each library that users install at the oldest version that we allow.
test-lowest:
	$(PYTHON) -m venv .venv-lowest
	.venv-lowest/bin/python -m pip install --quiet uv torch==2.13.0
	.venv-lowest/bin/uv pip compile --quiet --system-certs pyproject.toml -o .venv-lowest/pins.txt \
		--resolution lowest-direct --no-deps --upgrade --extra dashboard --extra examples --extra onnx
	$(MAKE) test VENV=.venv-lowest INSTALL=".venv-lowest/bin/uv pip install --quiet --system-certs \
		--python .venv-lowest/bin/python --constraint .venv-lowest/pins.txt"

campaign: $(VENV)/.dev
	$(BIN)/python -m tests.system.campaign $(ARGS)

# Gives each reader of files FUZZ times as many damaged inputs as `make test` does, and new ones.
fuzz: $(VENV)/.dev
	FUZZ=$(FUZZ) $(BIN)/python -m pytest tests/fuzz $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	printf '%s\n' linux darwin win32 | xargs -P 3 -I % $(BIN)/mypy --platform % --cache-dir .mypy_cache/%
	$(BIN)/lint-imports

bench: $(VENV)/.bench .venv-peers/.peers
	$(BIN)/python -m benchmarks.training --peers .venv-peers/bin/python $(ARGS)
	$(BIN)/python -m benchmarks.real_models $(REAL_ARGS)

gpu-compile: $(VENV)/.examples $(GPU_TOOLS)/.unpacked
	$(BIN)/python -m benchmarks.gpu_compile --tools $(GPU_TOOLS) $(ARGS)

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(0 if sys.version_info >= (3, 11) else "Python 3.11 or later is needed: make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV) || { rm -f $@; exit 1; }

$(VENV)/.examples $(VENV)/.dev $(VENV)/.bench: $(VENV)/.%: pyproject.toml | $(BIN)/python
	$(INSTALL) --editable ".[$*,dashboard]"
	@$(BIN)/python -W ignore -c '$(HAS_DRIVER)' || { \
		echo "No OpenCL driver works here. Installing Intel's, for any x86-64 CPU (0.9 GB)."; \
		$(BIN)/python -m pip install --quiet --editable ".[cpu]"; }
	@touch $@

.venv-peers/.peers:
	$(PYTHON) -m venv .venv-peers
	.venv-peers/bin/python -m pip install --quiet torch==2.13.0 tensorflow-cpu==2.22.0 jax==0.10.2 optax==0.2.9 numpy
	@touch $@

# Installed, a GPU's driver would be loaded by every Session. Unpacking it needs no root either.
$(GPU_TOOLS)/.unpacked: | $(BIN)/python
	mkdir -p $(GPU_TOOLS)/debs
	apt-get --simulate --no-install-recommends install $(GPU_PACKAGES) > $(GPU_TOOLS)/needs || { \
		echo "The compilers come from Debian 12 on x86-64, after 'apt-get update'."; exit 1; }
	cd $(GPU_TOOLS)/debs && apt-get -qq download $(GPU_PACKAGES) $$(awk '/^Inst/ { print $$2 }' ../needs)
	for deb in $(GPU_TOOLS)/debs/*.deb; do dpkg --extract "$$deb" $(GPU_TOOLS) || exit 1; done
	rm -r $(GPU_TOOLS)/debs $(GPU_TOOLS)/needs
	$(BIN)/python -m pip install --quiet --no-deps --upgrade --target $(GPU_TOOLS) \
		"nvidia-cuda-nvcc==13.5.*" "nvidia-cuda-nvdisasm==13.5.*"
	@touch $@
