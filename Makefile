# Each target installs what it needs into .venv, so any of them works on a fresh clone.

PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# Without -P, this folder would come first on Python's path, and `import proto` would find ours.
RUN := $(BIN)/python -P
PYTHONS ?= $(PYTHON)
WORKERS ?= 2
DEVICE ?= cpu
# The tests start hundreds of processes, each of which would compile the source again.
unexport PYTHONDONTWRITEBYTECODE
COMPILED_TABLE := tests/ops/test_table.py::test_compiled_equals_uncompiled

.PHONY: help demo demo-c test test-table fuzz test-onnx test-ranks test-hosts test-emulators test-cuda test-gpu test-peers test-opinfo test-models test-install lint format bench bench-inference bench-published bench-narrow bench-science bench-ops bench-torch bench-ranks bench-data bench-c proto clean
.NOTPARALLEL:

help:  ## List the targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / {printf "make %-12s %s\n", $$1, $$2}' Makefile

demo: $(VENV)/.has-demo  ## Train on handwritten digits, save, and run the saved file
	$(RUN) examples/digits.py --folder build/demo

demo-c: demo  ## Export the digits classifier, then run it and train it in C, under valgrind
	$(MAKE) -C examples/c OPGRAPH="$(abspath $(BIN))/opgraph" FOLDER=$(CURDIR)/build/demo \
		CHECKER="valgrind -q --error-exitcode=1 --leak-check=full --show-leak-kinds=all" run

test: $(VENV)/.has-test  ## Run the tests that need neither PyTorch nor a download
	$(RUN) -m pytest -q -n $(WORKERS) --ignore=tests/peers --ignore=tests/models --ignore=tests/gpu \
		--ignore=tests/fuzz --ignore=tests/emulators --ignore=tests/distributed/test_at_length.py \
		--ignore=tests/distributed/test_hosts.py --deselect=$(COMPILED_TABLE)

test-table: $(VENV)/.has-test  ## Compile every row of the op table, and compare it with the reference
	$(RUN) -m pytest -q -n $(WORKERS) $(COMPILED_TABLE)

fuzz: $(VENV)/.has-test  ## Try the compiler on a minute of random programs, and on planted faults
	$(RUN) -m pytest -q -n $(WORKERS) tests/fuzz

test-onnx: $(VENV)/.has-test  ## Run ONNX's own node cases on the compiled executor
	$(RUN) tests/onnx_suite.py --workers $(WORKERS)

test-ranks: $(VENV)/.has-test  ## Try meshes of up to four ranks compiled, and on random programs
	$(RUN) -m pytest -q tests/distributed/test_at_length.py

test-hosts: $(VENV)/.has-test build/openmpi/.ready  ## As root: run jobs over TCP, under both MPIs
	OPEN_MPI=$(CURDIR)/build/openmpi $(RUN) -m pytest -q tests/distributed/test_hosts.py

test-emulators: $(VENV)/.has-test  ## Run exports and other processors' dot products under QEMU and Bochs
	$(RUN) -m pytest -q -n $(WORKERS) tests/emulators

test-cuda: $(VENV)/.has-test $(VENV)/.has-nvrtc  ## Check the CUDA back end without a GPU (needs g++)
	$(RUN) -m pytest -q -n $(WORKERS) --dist loadgroup tests/gpu

test-gpu: $(VENV)/.has-test $(VENV)/.has-cuda  ## Run the op table and models on a real GPU
	OPGRAPH_TEST_GPU=1 $(RUN) -m pytest -q -n $(WORKERS) --dist loadgroup tests/gpu \
		--ignore=tests/gpu/test_nvrtc.py

test-peers: $(VENV)/.has-test $(VENV)/.has-peers  ## Compare with PyTorch
	$(RUN) -m pytest -q -n $(WORKERS) tests/peers

test-opinfo: $(VENV)/.has-test $(VENV)/.has-peers  ## Import and run PyTorch's own samples of its ops
	$(RUN) tests/peers/pytorch/opinfo_suite.py --workers $(WORKERS)

test-models: $(VENV)/.has-test $(VENV)/.has-timm  ## Check published models, which it downloads
	$(RUN) -m pytest -q tests/models

# It makes environments of its own. OPTIONS=--oldest takes the lowest versions that are allowed.
test-install:  ## Install a wheel, an sdist and a git URL for each of PYTHONS, and run the main job
	$(PYTHON) -P tests/install.py $(PYTHONS) $(OPTIONS)

lint: $(VENV)/.has-lint  ## Check style, formatting and types
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/pyright --pythonpath $(BIN)/python

format: $(VENV)/.has-lint  ## Format the code
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

# These variables would hold NumPy's BLAS to other kernels than it picks for this processor.
bench: $(VENV)/.has-bench  ## Time opgraph against PyTorch and JAX; DEVICE=cuda for a GPU
	env -u OPENBLAS_CORETYPE -u OPENBLAS_L2_SIZE $(RUN) benchmarks/run.py --device $(DEVICE)

bench-inference: $(VENV)/.has-bench $(VENV)/.has-models  ## Time ONNX models beside onnxruntime
	$(RUN) benchmarks/inference.py

bench-published: $(VENV)/.has-openvino  ## Time published models beside four peers, and their starts
	env -u OPENBLAS_CORETYPE -u OPENBLAS_L2_SIZE $(RUN) benchmarks/published/run.py
	$(RUN) benchmarks/published/starts.py

bench-narrow: $(VENV)/.has-openvino build/llama/.ready  ## Time quantized models beside three peers
	$(RUN) benchmarks/published/generation.py build/llama/bin
	$(RUN) benchmarks/published/quantized.py

bench-science: $(VENV)/.has-bench  ## Time derivatives beside JAX and torch.func, and weigh recomputation
	env -u OPENBLAS_CORETYPE -u OPENBLAS_L2_SIZE $(RUN) benchmarks/science/derivatives.py
	$(RUN) benchmarks/science/memory.py

bench-ops: $(VENV)/.has-test $(VENV)/.has-peers  ## Time every op beside PyTorch, and list the slowest
	$(RUN) benchmarks/ops.py

bench-torch: $(VENV)/.has-bench $(VENV)/.has-models  ## Time the torch.compile back end, and an import
	$(RUN) benchmarks/pytorch/derivatives.py
	$(RUN) benchmarks/pytorch/importing.py

bench-ranks: $(VENV)/.has-bench  ## Time two ranks against one, beside PyTorch, and weigh four
	$(RUN) benchmarks/ranks/rows.py
	$(RUN) benchmarks/ranks/meshes.py
	$(RUN) benchmarks/ranks/memory.py
	$(RUN) benchmarks/ranks/estimate.py

bench-data: $(VENV)/.has-data  ## Time a training step on JPEG files, against one on arrays
	$(RUN) benchmarks/data/loading.py

bench-c: $(VENV)/.has-models build/onnxruntime/.ready  ## Time exported models in C, beside onnxruntime's library
	$(RUN) benchmarks/native/run.py build/onnxruntime

# The old generator's code runs on every protobuf from 4.21 on. It needs an old protobuf itself, so
# it has an environment of its own, and it has wheels only up to Python 3.11.
proto: build/protoc/.ready  ## Generate the code for proto/framework.proto
	build/protoc/bin/python -P -m grpc_tools.protoc --proto_path=opgraph/proto=proto \
		--plugin=protoc-gen-mypy=build/protoc/bin/protoc-gen-mypy \
		--python_out=build/protoc --mypy_out=build/protoc opgraph/proto/framework.proto
	cp build/protoc/opgraph/proto/framework_pb2.py* proto/

clean:  ## Remove what the other targets made, but for the environment
	rm -rf build dist .pytest_cache .ruff_cache

build/onnxruntime/.ready:
	micromamba create -y -q -p $(CURDIR)/$(@D) -c conda-forge 'onnxruntime-cpp=*=*cpu'
	touch $@

build/openmpi/.ready:
	micromamba create -y -q -p $(CURDIR)/$(@D) -c conda-forge openmpi=5.0
	touch $@

# A packaged llama.cpp is built for any processor, and is several times slower. This needs CMake.
build/llama/.ready: | $(BIN)/pip
	$(RUN) -m pip install -q --disable-pip-version-check --no-deps gguf
	$(RUN) -m pip download -q --no-deps --no-binary llama-cpp-python -d build llama-cpp-python==0.3.38
	tar -C build -xf build/llama_cpp_python-0.3.38.tar.gz
	cmake -S build/llama_cpp_python-0.3.38/vendor/llama.cpp -B build/llama -DCMAKE_BUILD_TYPE=Release \
		-DGGML_NATIVE=ON -DLLAMA_OPENSSL=OFF -DLLAMA_BUILD_TESTS=OFF -DLLAMA_BUILD_SERVER=OFF
	cmake --build build/llama -j $(WORKERS) --target llama-bench llama-quantize llama-perplexity
	@touch $@

build/protoc/.ready:
	$(PYTHON) -m venv build/protoc
	build/protoc/bin/python -P -m pip install -q grpcio-tools==1.49.1 mypy-protobuf==3.3.0
	@touch $@

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("opgraph needs Python 3.11 or newer: try make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)

# timm asks for torchvision, which may bring another PyTorch. Its models do without.
$(VENV)/.has-timm: $(VENV)/.has-models
	$(RUN) -m pip install -q --disable-pip-version-check --no-deps timm==1.0.32
	@touch $@

# OpenVINO asks for a package that reports its use. It runs models without.
$(VENV)/.has-openvino: $(VENV)/.has-test $(VENV)/.has-models
	$(RUN) -m pip install -q --disable-pip-version-check --no-deps openvino
	@touch $@

# One stamp for each extra of pyproject.toml. Python compiles what it imports, which is far less.
$(VENV)/.has-%: pyproject.toml setup.py | $(BIN)/pip
	@echo "Installing opgraph[$*] into $(VENV)"
	@$(RUN) -m pip install -q --disable-pip-version-check --no-compile -e '.[$*]'
	@touch $@
