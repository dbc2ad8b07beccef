# Each target makes the virtual environment that it needs.
PYTHON ?= python3
PIP := -m pip install --quiet --disable-pip-version-check
# Most modules of the large environments are never imported, so pip need not compile them.
PIP_LARGE := $(PIP) --no-compile
PYTEST_FLAGS ?= -n 2
# The tests start hundreds of processes, and without its bytecode each would compile the source anew.
unexport PYTHONDONTWRITEBYTECODE

# The core of the tests also runs in these environments: on newer Pythons, and on the oldest dependencies that we allow.
CORE_PYTHONS := 3.12 3.13 3.14
CORE_TARGETS := $(addprefix test-core-,$(CORE_PYTHONS) lowest)
CORE_TESTS := \
	tests/client/test_async_writer.py \
	tests/client/test_everyday_values.py \
	tests/client/test_interrupts.py \
	tests/client/test_processes.py \
	tests/config/test_loading.py \
	tests/dataset/test_batches.py \
	tests/dataset/test_replay.py \
	tests/export/test_json.py \
	tests/formats \
	tests/released \
	tests/rllib/test_packed_values.py \
	tests/test_readme.py
# The tests that flip every bit of a file would take a quarter of each run, and pickled environments need PettingZoo.
CORE_FILTER := -k 'not test_no_flipped_bit and not test_a_recorded_environment_finishes'
UV_INSTALL := .venv-core/uv/bin/uv pip install --quiet --only-binary :all: -e '.[test-core]'

.PHONY: demo test test-slow test-full test-core $(CORE_TARGETS) test-ray test-boot soak fuzz bench lint format clean

demo: .venv/.base
	.venv/bin/rolloutd demo

test: .venv/.test
	.venv/bin/pytest $(PYTEST_FLAGS) -m 'not slow'

# The tests that need nothing more than those, but take too long for every edit.
test-slow: .venv/.test
	.venv/bin/pytest $(PYTEST_FLAGS) -m slow

# What needs outside servers, heavy libraries or a build of the package. It installs and starts them itself.
# Ray's tests use about one core, so the installs run beside them.
test-full: test-slow test-core
	$(MAKE) --jobs=2 test-ray .venv-full/.ready $(patsubst %,.tools/%/.ready,seaweedfs azurite gcs compose lerobot)
	.venv-full/bin/pytest $(PYTEST_FLAGS) tests/full

test-core: $(CORE_TARGETS)

# These pickles were made with NumPy 2, and NumPy 1 cannot load its arrays.
test-core-lowest: CORE_FILTER += --ignore=tests/released/test_version_1_pickles.py

$(CORE_TARGETS): test-core-%: .venv-core/%/.ready
	.venv-core/$*/bin/pytest $(PYTEST_FLAGS) $(CORE_FILTER) $(CORE_TESTS)

# The service under a booted systemd. It needs root, debootstrap and systemd-container, and is no part of CI.
test-boot: .venv/.test
	.venv/bin/pytest tests/boot

# The crash and leak tests at full length. It prints what it has measured.
soak: .venv/.test
	ROLLOUTD_SOAK=1 .venv/bin/pytest -s -v tests/faults/test_kills.py tests/faults/test_live_kills.py tests/upkeep/test_model.py tests/full/test_soak.py tests/full/test_power_loss.py

FUZZ_SECONDS ?= 120
fuzz: .venv/.test
	.venv/bin/python $(PIP) atheris
	.venv/bin/python -m tests.fuzz.frames -max_total_time=$(FUZZ_SECONDS)
	.venv/bin/python -m tests.fuzz.feed -max_total_time=$(FUZZ_SECONDS)
	.venv/bin/python -m tests.fuzz.spool -max_total_time=$(FUZZ_SECONDS)
	.venv/bin/python -m tests.fuzz.pickles -max_total_time=$(FUZZ_SECONDS)

# rolloutd beside its peers, for about an hour. It wants a quiet machine, and is no part of CI.
bench: .venv-bench/.ready .tools/reverb/.ready .tools/lerobot-bench/.ready
	$(PYTHON) tests/ray/isolated .venv-bench/bin/python -m tests.bench $(BENCH)

# Ray has an environment of its own, since it pins other libraries, and runs where it can reach only loopback.
test-ray: .venv-ray/.ready
	$(PYTHON) tests/ray/isolated .venv-ray/bin/pytest tests/ray

lint: .venv/.lint
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports

format: .venv/.lint
	.venv/bin/ruff check --fix-only .
	.venv/bin/ruff format .

clean:
	rm -rf .venv .venv-core .venv-full .venv-ray .venv-bench .tools dist

.venv/.base: pyproject.toml
	$(PYTHON) -m venv .venv
	.venv/bin/python $(PIP) -e .
	touch $@

.venv/.test .venv/.lint: .venv/.%: .venv/.base
	.venv/bin/python $(PIP) -e '.[$*]'
	touch $@

# d3rlpy pins an older gymnasium than ours, so it goes in first, as docs/trainers.md tells users to do.
.venv-full/.ready: pyproject.toml tests/full/requirements.txt
	$(PYTHON) -m venv .venv-full
	.venv-full/bin/python $(PIP_LARGE) --constraint tests/full/requirements.txt d3rlpy
	.venv-full/bin/python $(PIP_LARGE) -e '.[test,s3,gcs,azure,minari]' -r tests/full/requirements.txt
	touch $@

# uv can resolve to the lower bounds in pyproject.toml, which pip cannot.
.venv-core/uv/.ready:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python $(PIP) 'uv>=0.5'
	touch $@

$(CORE_PYTHONS:%=.venv-core/%/.ready): .venv-core/%/.ready: pyproject.toml .venv-core/uv/.ready
	@command -v micromamba >/dev/null || { echo "make test-core needs micromamba on PATH, to install Python $*" >&2; exit 1; }
	rm -rf $(@D)
	micromamba create --yes --quiet --no-pyc --prefix "$(CURDIR)/$(@D)" --override-channels --channel conda-forge python=$*
	$(UV_INSTALL) --python $(@D)/bin/python
	touch $@

# The oldest dependencies have wheels only for the oldest Python, which is the one to give as PYTHON.
.venv-core/lowest/.ready: pyproject.toml .venv-core/uv/.ready
	$(PYTHON) -m venv --clear --without-pip $(@D)
	$(UV_INSTALL) --python $(@D)/bin/python --resolution lowest-direct
	touch $@

.venv-ray/.ready: pyproject.toml tests/ray/requirements.txt
	$(PYTHON) -m venv .venv-ray
	.venv-ray/bin/python $(PIP_LARGE) -e '.[test,rllib]' -c tests/ray/requirements.txt
	touch $@

.venv-bench/.ready: pyproject.toml tests/bench/requirements.txt
	$(PYTHON) -m venv .venv-bench
	.venv-bench/bin/python $(PIP) -e '.[images,minari]' -r tests/bench/requirements.txt
	touch $@

.tools/reverb/.ready: tests/bench/reverb-requirements.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python $(PIP) -r $<
	touch $@

# LeRobot needs Python 3.12, and PyPI's torchvision would bring several gigabytes of CUDA.
# The benchmark also runs torchcodec, LeRobot's faster decoder, of which conda-forge has builds only for an older PyTorch.
.tools/lerobot/.ready: PACKAGES := 'pytorch=2.13.0=cpu*' 'torchvision=0.28.0=cpu*'
.tools/lerobot-bench/.ready: PACKAGES := 'torchcodec=0.10.0=cpu*' 'torchvision=*=cpu*'
.tools/lerobot-bench/.ready: OURS := -e '.[images]'
.tools/lerobot/.ready .tools/lerobot-bench/.ready: tests/full/lerobot-requirements.txt
	@command -v micromamba >/dev/null || { echo "make needs micromamba on PATH, to install LeRobot" >&2; exit 1; }
	rm -rf $(@D)
	micromamba create --yes --quiet --no-pyc --prefix "$(CURDIR)/$(@D)" --override-channels --channel conda-forge \
		python=3.12 pip $(PACKAGES)
	$(@D)/bin/python $(PIP_LARGE) --root-user-action ignore -r $< $(OURS)
	@# One of its dependencies installs a package named `tests`, which would hide ours.
	rm -rf $(@D)/lib/python3.12/site-packages/tests
	touch $@

# The object stores that the tests publish to: S3, Azure and GCS.
.tools/seaweedfs/.ready:
	@command -v micromamba >/dev/null || { echo "make test-full needs micromamba on PATH, to install SeaweedFS" >&2; exit 1; }
	rm -rf $(@D)
	micromamba create --yes --quiet --prefix "$(CURDIR)/$(@D)" --override-channels --channel conda-forge 'seaweedfs>=4.18'
	touch $@

.tools/azurite/.ready:
	@command -v npm >/dev/null || { echo "make test-full needs npm and Node.js 20 or later on PATH, to install Azurite" >&2; exit 1; }
	npm install --prefix $(@D) --loglevel error --no-audit --no-fund --ignore-scripts azurite@3.35.0
	touch $@

.tools/gcs/.ready:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python $(PIP) 'gcp-storage-emulator>=2026.7'
	touch $@

# The client alone, which checks deploy/compose.yaml with no container engine.
.tools/compose/.ready:
	@command -v micromamba >/dev/null || { echo "make test-full needs micromamba on PATH, to install Docker Compose" >&2; exit 1; }
	rm -rf $(@D)
	micromamba create --yes --quiet --prefix "$(CURDIR)/$(@D)" --override-channels --channel conda-forge 'docker-compose>=2.24'
	touch $@
