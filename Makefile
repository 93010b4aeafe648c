ENV := .conda
BIN := $(ENV)/bin
PYTHON ?= python3

.PHONY: setup demo test lint gpu

setup: $(ENV)/.installed

demo: setup
	$(BIN)/python demo/demo.py --input demo/images --output output/demo

test: setup
	$(BIN)/python -m pytest --numprocesses 2 --dist loadfile

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

gpu: setup
	$(BIN)/python -c "import sys, torch; torch.cuda.is_available() or sys.exit('No CUDA GPU found')"
	$(BIN)/python -m pytest tests/test_cuda.py
	$(BIN)/python -m benchmarks.speed inference folder nms training layers

$(ENV)/.created:
	$(PYTHON) -m pip install --quiet --upgrade --target .bootstrap py-rattler
	PYTHONPATH=.bootstrap $(PYTHON) tools/create_env.py $(ENV)
	rm -r .bootstrap
	touch $@

$(ENV)/.installed: $(ENV)/.created setup.py tools/own_libstdcxx.pth
	cp tools/own_libstdcxx.pth $(ENV)/lib/python3.12/site-packages/
	$(BIN)/python -m pip install --quiet --editable ".[onnx,dev]"
	touch $@
