PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PACKAGES := app backbones configs core heads stages tasks trainers

.PHONY: install demo test test-slow test-gpu bench scale lint format docs

install: $(VENV)/.installed

demo: install
	$(BIN)/rankstack run eedi/demo
	$(BIN)/rankstack run ai4code/demo

test: lint
	$(BIN)/pytest -n auto --maxprocesses 4 -m "not slow"

test-slow: install
	$(BIN)/pytest -n auto --maxprocesses 2 -m slow

# It needs no network: without a .venv, it uses the Python at hand, which must have rankstack and pytest.
test-gpu: TESTER = $(if $(wildcard $(VENV)/.installed),$(BIN)/python,$(PYTHON))
test-gpu:
	$(TESTER) -c "import sys, torch; torch.cuda.is_available() or sys.exit('torch finds no CUDA GPU')"
	HF_HUB_OFFLINE=1 $(TESTER) -m pytest -s -rs tests/gpu

bench: install
	$(BIN)/pip install --quiet --constraint constraints.txt datasets==5.3.0 FlagEmbedding==1.4.2
	$(BIN)/python -m benchmarks.speed "$(EEDI)" "$(NOTEBOOKS)" $(if $(SCIFACT),--scifact "$(SCIFACT)") $(if $(ROWS),--rows $(ROWS)) --lengths $(or $(LENGTHS),all)

scale: install
	$(BIN)/python -m benchmarks.scale build/scale

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: install
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

docs: install
	$(BIN)/python docs/settings.py > docs/settings.md

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

# A strict editable install links each file into one package, which is how mypy and editors find it.
# So it is made again whenever a folder gains or loses a file.
$(VENV)/.installed: pyproject.toml constraints.txt $(shell find $(PACKAGES) -type d -not -name __pycache__) | $(BIN)/pip
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[dev]" --config-settings editable_mode=strict
	touch $@
