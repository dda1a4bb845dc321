PYTHON ?= python3
# Installed first, so that a site can choose its build: make setup TORCH="torch==2.15.0"
TORCH ?= torch
# The oldest releases that longcarry supports. For the newest: make cuda-check CUDA_TORCH=torch CUDA_PYTHON=python3
CUDA_TORCH ?= torch==2.11.0
# pyenv would otherwise offer only the release in .python-version.
CUDA_PYTHON ?= PYENV_VERSION=3.12 python3.12
CUDA_ENV := .venv/cuda-$(subst ==,-,$(CUDA_TORCH))
BIN := $(CURDIR)/.venv/bin
PACKAGES := configs data kernels launch model
PEERS := fla-core==0.6.2 liger-kernel==0.8.7
TORCHAO := torchao==0.18.0

.PHONY: setup demo test test-all test-quick lint bench wheels cuda-check gpu-check
export PATH := $(BIN):$(PATH)

setup: .venv/installed

# $(call install,FOLDER,TORCH,PYTHON)
define install
test -x "$(1)/bin/pip" || $(3) -m venv "$(1)"
"$(1)/bin/pip" install --quiet "$(2)" "$$(grep '^torch[<>=]' requirements.txt)"
DS_BUILD_OPS=0 "$(1)/bin/pip" install --quiet --editable '.[dev]'
touch "$(1)/installed"
endef

.venv/installed: requirements.txt pyproject.toml
	$(call install,.venv,$(TORCH),$(PYTHON))

$(CUDA_ENV)/installed: requirements.txt pyproject.toml | setup
	$(call install,$(CUDA_ENV),$(CUDA_TORCH),$(CUDA_PYTHON))

# For the rival's fp8. Off the path: transformers would import it, with its warnings, for every command.
.venv/fp8: | setup
	"$(BIN)/pip" install --quiet --no-deps --target $@ $(TORCHAO)

# On the CPU even where there are GPUs, so that it has two ranks on any machine.
demo: setup
	DS_ACCELERATOR=cpu "$(BIN)/deepspeed" --num_accelerators 2 launch/train.py tiny

# mypy and import-linter do not follow package-dir, so they find the packages through a link.
lint: setup
	"$(BIN)/ruff" check .
	"$(BIN)/ruff" format --check .
	mkdir -p .mypy_cache/root && ln -sfn "$(CURDIR)" .mypy_cache/root/longcarry
	PYTHONPATH="$(CURDIR)/.mypy_cache/root" "$(BIN)/lint-imports" --no-cache --no-logo
	cd .mypy_cache/root && "$(BIN)/mypy" --config-file ../../pyproject.toml $(PACKAGES:%=-p longcarry.%)

test: SELECTION = -m "not thorough"
test test-all: lint
	"$(BIN)/pytest" --quiet --numprocesses auto --maxprocesses 8 --dist loadgroup $(SELECTION)

# A part of each package's tests, for under two minutes on two cores. It has the four guarantees, the golden values, the
# released formats, and real runs on two ranks. It leaves out half precision, compilation, faults and SLURM.
QUICK := tests/configs
QUICK += tests/data/test_lanes.py tests/data/test_shards.py
QUICK += tests/kernels/test_checks.py tests/kernels/test_operations.py
QUICK += tests/model/test_decoding.py tests/model/test_golden.py tests/model/test_guarantees.py
QUICK += tests/model/test_references.py tests/model/test_weights.py
QUICK += tests/launch/test_released_formats.py tests/launch/test_schedule.py
QUICK += "tests/launch/test_layouts.py::test_every_layout_trains_as_one_plain_process[2-3-3]"
QUICK += tests/launch/test_layouts.py::test_two_ranks_then_one_then_four
# Of the tests that run on each back end, only the kernels' own take Triton and Numba.
QUICK_FILTER := not float16 and (test_operations or not (triton or numba))
test-quick: setup
	"$(BIN)/pytest" --quiet --numprocesses auto --maxprocesses 4 --dist loadfile -k "$(QUICK_FILTER)" $(QUICK)

# The CUDA path, on a machine without a GPU. ARGS go to pytest: make cuda-check ARGS="-k 7b"
cuda-check: $(CUDA_ENV)/installed
	"$(CUDA_ENV)/bin/pytest" --quiet --numprocesses auto --maxprocesses 4 --maxschedchunk 1 tests/cuda $(ARGS)

# make bench ARGS=--help lists the parts, and make bench ARGS="calculated --help" the cases for the null GPU.
ifeq ($(firstword $(ARGS)),calculated)
bench: $(CUDA_ENV)/installed .venv/fp8
	"$(CUDA_ENV)/bin/pip" install --quiet --no-deps $(PEERS)
	"$(CUDA_ENV)/bin/python" -m benchmarks.calculated $(wordlist 2,$(words $(ARGS)),$(ARGS))
# A host with wheels and no .venv is taken to be offline, as for gpu-check.
else ifeq ($(wildcard .whl .venv/installed),.whl)
bench:
	$(PYTHON) -m benchmarks.speed $(ARGS)
else
bench: setup .venv/fp8
	"$(BIN)/pip" install --quiet --no-deps $(PEERS)
	PYTHONPATH="$(CURDIR)/.venv/fp8" "$(BIN)/python" -m benchmarks.speed $(ARGS)
endif

# For an offline x86-64 host with Python 3.12, torch, transformers, pyarrow, tensorboard, hypothesis and pytest-xdist.
HOST := --only-binary :all: --python-version 3.12 $(foreach glibc,_2_28 _2_17 2014,--platform manylinux$(glibc)_x86_64)
wheels: setup
	rm -rf .whl
	DS_BUILD_OPS=0 "$(BIN)/pip" wheel --quiet --no-deps --wheel-dir .whl deepspeed
	"$(BIN)/pip" download --quiet $(HOST) --dest .whl pydantic
	"$(BIN)/pip" download --quiet $(HOST) --dest .whl --no-deps backports.zstd braceexpand einops hjson msgpack psutil py-cpuinfo webdataset
	"$(BIN)/pip" download --quiet $(HOST) --dest .whl --no-deps $(PEERS) $(TORCHAO)

# Needs no network and no setup: it takes the Python that is there, and the wheels in .whl if there are any.
gpu-check:
	$(PYTHON) -m tests.gpu_check
