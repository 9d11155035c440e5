# Each target makes its own virtual environment under .venvs/. Choose the interpreter with PYTHON=python3.13.
PYTHON ?= python3
VENVS ?= .venvs
WORKERS ?= -n 2 --dist=worksteal

# CUDA 13 needs driver 580 or later.
DRIVER := $(shell nvidia-smi --query-gpu=driver_version --format=csv,noheader 2>/dev/null | grep -Eom1 '^[0-9]+')
CUDA := $(if $(DRIVER),$(shell [ $(DRIVER) -ge 580 ] && echo cuda13 || echo cuda12))
comma := ,

EXTRAS_demo := $(CUDA)
EXTRAS_test := test$(if $(CUDA),$(comma)$(CUDA))
EXTRAS_lint := lint
EXTRAS_peers := test,peers
EXTRAS_gpu-compile := test,plan
EXTRAS_colab := test,notebooks
PINS_colab := --constraint tests/colab-versions.txt

.PHONY: demo test test-slow lint test-peers test-peers-a test-peers-b test-gpu-compile test-colab test-notebooks test-install
.PRECIOUS: $(VENVS)/%/installed

demo: $(VENVS)/demo/installed
	$(VENVS)/demo/bin/python -m jtrain.main --config=configs/demo.py

test: $(VENVS)/test/installed
	$(VENVS)/test/bin/python -m pytest $(WORKERS) -m 'not slow'

test-slow: $(VENVS)/test/installed
	$(VENVS)/test/bin/python -m pytest $(WORKERS) -m slow

lint: $(VENVS)/lint/installed
	$(VENVS)/lint/bin/ruff check .
	$(VENVS)/lint/bin/ruff format --check .
	$(VENVS)/lint/bin/mypy

# In two halves, so that CI can run them side by side.
test-peers: test-peers-a test-peers-b

test-peers-a: $(VENVS)/peers/installed $(VENVS)/llama.cpp/bin/llama-server $(VENVS)/transformers4/installed
	PATH="$$PATH:$(abspath $(VENVS))/llama.cpp/bin" TRANSFORMERS4=$(abspath $(VENVS))/transformers4 \
		$(VENVS)/peers/bin/python -m pytest tests/peers \
		--ignore=tests/peers/test_peer_families.py --ignore=tests/peers/test_gpu_check.py

test-peers-b: $(VENVS)/peers/installed
	$(VENVS)/peers/bin/python -m pytest --tiny tests/peers/test_peer_families.py tests/peers/test_gpu_check.py

test-gpu-compile: $(VENVS)/gpu-compile/installed $(VENVS)/gpu-compile/bin/nvdisasm
	$(VENVS)/gpu-compile/bin/python -m pytest $(WORKERS) tests/gpu_compile

test-colab: $(VENVS)/colab/installed
	$(VENVS)/colab/bin/python -m pytest $(WORKERS)

test-notebooks: $(VENVS)/colab/installed
	$(VENVS)/colab/bin/python -m pytest tests/notebooks

test-install:
	PYTHON=$(PYTHON) scripts/check_install.sh

$(VENVS)/llama.cpp/bin/llama-server:
	micromamba create --yes --quiet --prefix $(abspath $(VENVS))/llama.cpp --channel conda-forge 'llama.cpp=*=cpu*'

# No environment: one subprocess puts it before the peers' packages, and so shares their torch.
$(VENVS)/transformers4/installed: $(VENVS)/peers/installed
	rm -rf $(@D)
	$(VENVS)/peers/bin/python -m pip install --quiet --no-deps --target $(@D) \
		'transformers==4.57.*' 'huggingface-hub==0.36.*' 'tokenizers==0.22.*' 'peft==0.18.*' \
		requests urllib3 certifi idna charset-normalizer
	touch $@

# Kept out of site-packages: on finding its folder nvidia/cu13 there, JAX stops looking for CUDA 12's ptxas.
$(VENVS)/gpu-compile/bin/nvdisasm: | $(VENVS)/gpu-compile/installed
	$(@D)/python -m pip install --quiet --upgrade --target $(VENVS)/nvdisasm nvidia-cuda-nvdisasm
	cp $(VENVS)/nvdisasm/nvidia/cu13/bin/nvdisasm $@

$(VENVS)/%/installed: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("jtrain needs Python 3.11 or later: set PYTHON.")'
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet $(PINS_$*) --editable '.$(if $(EXTRAS_$*),[$(EXTRAS_$*)])'
	touch $@
