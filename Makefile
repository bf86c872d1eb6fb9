# Every target but gpu-check and gpu-packages first makes .venv and builds the package in it.
PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
TOOLS := $(abspath $(VENV))/tools
PIP := $(BIN)/pip install --quiet --no-compile --disable-pip-version-check -c constraints.txt
NATIVE := $(shell find csrc -type f) CMakeLists.txt setup.py
CXX_FILES := $(shell find csrc tests -name '*.h' -o -name '*.cpp' -o -name '*.cu' -o -name '*.cuh')
# One thread per worker: the tests that are about threads ask for their own.
PYTEST := PATH="$(BIN):$(TOOLS)/bin:$$PATH" OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q

# Nothing is compiled at install, so Python must keep the bytecode of what it does import.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-full test-install lint format bench figures gpu-check gpu-packages xmp-readers

demo: $(VENV)/.built
	$(BIN)/mlic-fast demo

test: lint xmp-readers
	$(PYTEST) tests benchmarks --quick --benchmark-disable -n auto --dist worksteal -m "not slow and not install"

test-full: lint xmp-readers $(VENV)/.ultralytics
	$(PYTEST) tests benchmarks --quick --benchmark-disable -n auto --dist worksteal

test-install: $(VENV)/.dev
	$(BIN)/python -m pytest -q tests/test_install.py -m install --durations=0

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/clang-format --dry-run --Werror $(CXX_FILES)
	$(BIN)/mypy

format: $(VENV)/.dev
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(CXX_FILES)

bench: $(VENV)/.dev
	$(BIN)/python -m pytest benchmarks -q --results benchmarks/results.json
	$(BIN)/python -m benchmarks.publish

# Measures what the files benchmarks/*/results.jsonl lack, except for the papers' claims.
VOC = $(DATA)/VOC2007
WORDS = $(DATA)/words/labels.csv
figures: $(VENV)/.dev
	@test -d "$(DATA)" -a -n "$(WORK)" || { echo "usage: make figures DATA=FOLDER WORK=FOLDER"; exit 2; }
	$(PIP) openvino nncf cleanlab sentence-transformers
	$(BIN)/python -m benchmarks.jobs "$(VOC)" --work "$(WORK)"
	$(BIN)/python -m benchmarks.resolution "$(VOC)"
	$(BIN)/python -m benchmarks.accuracy "$(VOC)" --features "$(WORK)" --glove "$(DATA)/voc_glove.npy"
	$(BIN)/python -m benchmarks.small_sets "$(VOC)" "$(WORDS)" --features "$(WORK)/features"
	$(BIN)/python -m benchmarks.imperfect "$(VOC)" --work "$(WORK)"
	$(BIN)/python -m benchmarks.many_labels "$(WORDS)" --features "$(WORK)/features"
	$(BIN)/python -m benchmarks.names "$(DATA)" --work "$(WORK)"
	$(BIN)/python -m benchmarks.review "$(DATA)" --work "$(WORK)"

# Uses the Python that is there, and downloads nothing.
gpu-check:
	$(PYTHON) -m benchmarks.gpu_check

# Fetches, for the Python of a GPU machine that has no network, the packages that it may lack.
GPU_PYTHON ?= 3.12
GPU_PLATFORM ?= manylinux2014_x86_64
# The machine's own typing-extensions comes first, and may be too old for the newest pydantic.
GPU_PACKAGES ?= 'pydantic==2.10.*' platformdirs
gpu-packages:
	rm -rf gpu-packages
	$(PYTHON) -m pip install --quiet --no-compile --disable-pip-version-check --target gpu-packages \
	    --only-binary :all: --python-version $(GPU_PYTHON) --platform $(GPU_PLATFORM) $(GPU_PACKAGES)

# The tests of XMP compare with these. Where they cannot be installed, those tests are skipped.
xmp-readers: $(VENV)/.dev
	-test -x $(TOOLS)/bin/exiv2 \
	    || micromamba create --quiet --yes --prefix $(TOOLS) --channel conda-forge exiftool exiv2

$(VENV)/.built: pyproject.toml constraints.txt $(NATIVE)
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(PIP) --editable .
	touch $@

# The slow tests of YOLO compare with its loader. It would bring an OpenCV that needs a display.
$(VENV)/.ultralytics: $(VENV)/.dev
	$(PIP) opencv-python-headless
	$(PIP) --no-deps ultralytics
	touch $@

$(VENV)/.dev: $(VENV)/.built
	$(PIP) "mlic-fast[dev]"
	touch $@
