# Every target sets up what it needs in .venv, except gpu-check, which uses the active Python.
PYTHON ?= python3
VENV := .venv
BIN := $(CURDIR)/$(VENV)/bin
PIP := "$(BIN)/python" -m pip --quiet
PYTEST := "$(BIN)/python" -m pytest
PARALLEL := -n auto --maxprocesses 4 --dist loadfile --timeout 400
BENCH := -q --benchmark-quiet --benchmark-max-time=0.2
NEEDS_TENSORFLOW := bench/test_dummy_dataset.py
NATIVE := $(shell find csrc cmake -type f) CMakeLists.txt pyproject.toml
CPP := $(shell find csrc tests/native -name '*.h' -o -name '*.cpp' -o -name '*.cu' -o -name '*.cuh')

# One architecture builds several times faster than all. `CUDAARCHS=` builds all.
export CUDAARCHS ?= $(shell nvidia-smi >/dev/null 2>&1 && echo native || echo 90)

# Two pips must not write to one environment at once.
.NOTPARALLEL:
.PHONY: run test test-install test-kernels test-faults test-models test-arm test-sanitizers test-stress test-integration lint docs bench gpu-check clean

run: $(VENV)/.built
	"$(BIN)/samefeed" bench

test: $(VENV)/.built $(VENV)/.dev build/simde
	$(PYTEST) -q $(PARALLEL) -m "not (kernels or faults or install or models or arm or sanitizers or stress)"
	$(PYTEST) -q $(PARALLEL) --standin -m "(gpu or isa) and not (faults or stress or huge)"

test-kernels: $(VENV)/.built $(VENV)/.dev build/simde
	$(PYTEST) -q -n 2 -m "kernels and not faults"

test-faults: $(VENV)/.built $(VENV)/.dev build/simde
	$(PYTEST) -q -n 2 -m faults

test-stress: $(VENV)/.built $(VENV)/.dev build/simde
	$(PYTEST) -q --timeout 400 -m stress
	$(PYTEST) -q --timeout 400 tests/feed/test_stress.py --standin -m gpu
	$(PYTEST) -q --timeout 400 tests/device --standin -m huge

test-arm: $(VENV)/.built $(VENV)/.dev
	@for tool in aarch64-linux-gnu-g++ clang++ qemu-aarch64; do command -v $$tool >/dev/null || \
		{ echo "test-arm needs $$tool: install g++-aarch64-linux-gnu, clang and qemu-user"; exit 1; }; done
	$(PYTEST) -q -n 2 --timeout 600 tests/native/test_arm.py

test-sanitizers: $(VENV)/.built $(VENV)/.dev
	@for library in libasan.so libubsan.so libtsan.so; do test -f "$$(g++ -print-file-name=$$library)" || \
		{ echo "test-sanitizers needs g++ and its $$library"; exit 1; }; done
	CXX=g++ $(PYTEST) -q -n 2 --timeout 600 tests/native/test_sanitizers.py

test-models: $(VENV)/.built $(VENV)/.dev build/models
	$(PIP) install -r tests/real_models/requirements-export.txt
	$(PYTEST) -q $(PARALLEL) -m models tests/real_models

test-install: $(VENV)/.built $(VENV)/.dev build/toolkit
	$(PIP) install -r tests/install/requirements.txt
	$(PYTEST) -q -n 2 --dist loadfile --timeout 1200 -m install tests/install

# The wheel is built without CUDA, so that build is tested too.
test-integration: $(VENV)/.tools
	rm -rf build/wheel
	PATH="$(BIN):$$PATH" SAMEFEED_CUDA=OFF $(PIP) wheel --no-build-isolation --no-deps \
		-Cbuild-dir=build/cpu -w build/wheel .
	"$(BIN)/python" tests/integration/run.py build/wheel/*.whl $(ENVS)

lint: $(VENV)/.built $(VENV)/.dev
	"$(BIN)/ruff" check .
	"$(BIN)/ruff" format --check .
	"$(BIN)/mypy" --strict
	"$(BIN)/clang-format" --dry-run --Werror $(CPP)

docs: $(VENV)/.tools
	$(PIP) install -r docs/requirements.txt
	PATH="$(BIN):$$PATH" "$(BIN)/python" -m mkdocs build

bench: $(VENV)/.built $(VENV)/.dev
	$(PIP) install -r bench/requirements.txt
	$(PIP) install --no-deps onnxcustom==0.4.293
	$(MAKE) test-integration ENVS=tensorflow
	$(PYTEST) $(BENCH) bench --ignore=$(NEEDS_TENSORFLOW) --benchmark-json=build/bench.json
	build/envs/tensorflow/bin/python -m pytest $(BENCH) $(NEEDS_TENSORFLOW) \
		--benchmark-json=build/bench-tensorflow.json
	"$(BIN)/python" bench/report.py build/bench.json build/bench-tensorflow.json

gpu-check:
	"$(PYTHON)" tools/gpu_check.py

clean:
	rm -rf build $(VENV)

# An environment whose Python has gone is made again. One that works keeps its packages.
ifeq ($(realpath $(VENV)/bin/python),)
.PHONY: $(VENV)/.tools
endif
$(VENV)/.tools:
	@command -v $(CXX) >/dev/null || { echo "samefeed needs a C++17 compiler: install g++, or set CXX"; exit 1; }
	@command -v "$(PYTHON)" >/dev/null || { echo "samefeed needs Python 3.10 or later: install it, or set PYTHON"; exit 1; }
	@"$(PYTHON)" tools/check_python.py
	test -f $(VENV)/pyvenv.cfg -a -x $(VENV)/bin/python || "$(PYTHON)" -m venv --clear $(VENV)
	@$(PIP) --version >/dev/null 2>&1 || "$(BIN)/python" -m ensurepip >/dev/null
	$(PIP) install "pip>=23.1" "scikit-build-core>=0.11" "pybind11>=2.13" cmake ninja
	touch $@

$(VENV)/.built: $(VENV)/.tools $(NATIVE)
	@echo "Building samefeed, which takes a minute or two the first time"
	PATH="$(BIN):$$PATH" $(PIP) install --no-build-isolation -Cbuild-dir=build/dev -e ".[onnx]"
	touch $@

$(VENV)/.dev: $(VENV)/.tools requirements-dev.txt
	$(PIP) install -r requirements-dev.txt
	touch $@

build/models: $(VENV)/.tools tests/real_models/requirements.txt
	rm -rf $@
	$(PIP) install --no-deps --target $@ -r tests/real_models/requirements.txt

# NVIDIA's compiler from PyPI, for machines with no toolkit. nvcc is in nvidia/cu13/bin.
build/toolkit: | $(VENV)/.tools
	$(PIP) install --target $@ "cuda-toolkit[nvcc,cudart,cccl,crt,nvvm]==13.0.*"

# Where the CPU lacks AVX-512, those kernels are tested through SIMDe.
build/simde:
	@if grep -qs avx512bw /proc/cpuinfo; then :; \
	elif command -v micromamba >/dev/null; then \
		micromamba create --quiet --yes --prefix "$(CURDIR)/$@" --channel conda-forge simde=0.8.2; \
	else echo "Without micromamba to install SIMDe, the AVX-512 kernels are not tested here"; fi
