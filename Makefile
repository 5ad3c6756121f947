# make run [MODEL=net.tflite INPUT=photo.jpg LABELS=labels.txt ARGS='--normalize imagenet']
# make test [ARGS='-k resize']
# make bench [ARGS='net.tflite --threads 1 4']

PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
DEMO := build/demo
export PIP_DISABLE_PIP_VERSION_CHECK := 1

ifndef MODEL
MODEL := $(DEMO)/shapes.onnx
LABELS ?= $(DEMO)/labels.txt
NEEDS_DEMO := $(DEMO)/shapes.onnx
endif
ifndef INPUT
INPUT := $(DEMO)/sample.png
NEEDS_DEMO := $(DEMO)/shapes.onnx
endif

#: CPUs that the kernel tests can pretend to run on; see docs/targets.md.
MACHINES ?= cascadelake cortex-a53 neoverse-n1 max sve-128 sve-256

# make and the shell leave ~ alone in MODEL=~/net.tflite once it is quoted.
path = "$(patsubst ~/%,$(HOME)/%,$(1))"

.PHONY: run bench test test-emulated test-arm-python test-install lint format clean
.DELETE_ON_ERROR:

run: $(VENV)/.base $(NEEDS_DEMO)
	$(BIN)/zeropoint run $(call path,$(MODEL)) $(call path,$(INPUT)) $(if $(LABELS),--labels $(call path,$(LABELS))) $(ARGS)

bench: $(VENV)/.dev
	$(BIN)/python benchmarks/models.py $(ARGS)

test: $(VENV)/.dev
	$(BIN)/python -m pytest -n auto --dist worksteal $(ARGS)

test-emulated: $(VENV)/.dev
	for machine in $(MACHINES); do \
		$(BIN)/python -m pytest -n auto -p tests.emulation --machine $$machine tests/kernels || exit; \
	done

# The installed package under Debian's arm64 Python, in qemu.
test-arm-python: $(VENV)/.base $(DEMO)/shapes.onnx
	PYTHON="$(abspath $(BIN))/python" tests/emulation/arm-python.sh build/arm64
	QEMU_CPU=neoverse-n1 build/arm64/python tests/emulation/installed.py neon-dotprod $(DEMO)/shapes.onnx

# A wheel, and then the last commit, each run a model from elsewhere with no extra installed.
test-install: $(DEMO)/shapes.onnx
	set -e; away=$$(mktemp -d); trap 'rm -rf "$$away"' EXIT; \
	cp $(DEMO)/* "$$away"; cd "$$away"; $(PYTHON) -m venv env; \
	env/bin/pip wheel --quiet --no-deps "$(CURDIR)"; \
	for package in zeropoint-*.whl "git+file://$(CURDIR)"; do \
		env/bin/pip install --quiet "$$package"; \
		env/bin/zeropoint run shapes.onnx sample.png --labels labels.txt --top 1 | grep '^star'; \
		env/bin/pip uninstall --quiet --yes zeropoint; \
	done

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(VENV)/.dev
	$(BIN)/ruff check --select I --fix .
	$(BIN)/ruff format .

clean:
	rm -rf build dist

$(DEMO)/shapes.onnx: examples/train_demo.py | $(VENV)/.base
	$(BIN)/python examples/train_demo.py $(DEMO)

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.base: pyproject.toml | $(BIN)/pip
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

$(VENV)/.dev: pyproject.toml | $(BIN)/pip
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	touch $@ $(VENV)/.base
