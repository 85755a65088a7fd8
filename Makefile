PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed

.PHONY: train test lint bench

# Pass overrides as in: make train ARGS="data.path=my/clips"
train: $(INSTALLED)
	$(BIN)/python train_net.py --cfg configs/t2v.yaml $(ARGS)

test: $(INSTALLED)
	$(BIN)/python -m pytest -n auto --maxprocesses 8 --dist worksteal $(ARGS)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	.ci/typecheck

# Choose rows as in: make bench ARGS="unet decode"
bench: $(INSTALLED)
	$(BIN)/python benchmarks/bench.py $(ARGS)

$(INSTALLED): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet -e ".[dev]"
	touch $@
