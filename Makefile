SHELL := bash
PYTHON_VERSION := $(file <.python-version)
# A sourced ROS 2 fixes the interpreter. Otherwise it is the first of these that setup.py's python_requires allows.
PYTHON_CANDIDATES := $(if $(ROS_DISTRO),python3,python$(PYTHON_VERSION) python3 python3.13 python3.12)
IS_SUPPORTED := -c 'import sys; sys.exit(not (3, 12) <= sys.version_info < (3, 15))'
PYTHON ?= $(or $(shell for name in $(PYTHON_CANDIDATES); do $$name $(IS_SUPPORTED) 2>/dev/null && echo $$name && break; done),$(error $(NO_PYTHON)))
NO_PYTHON := $(if $(ROS_DISTRO),ROS 2 $(ROS_DISTRO) does not run on Python 3.12 to 3.14: source Jazzy or a later release,$\
	Python 3.12 to 3.14 is not on PATH: run `uv python install $(PYTHON_VERSION)`, or install python$(PYTHON_VERSION) from your distribution or python.org)
# With a sourced ROS 2, tests use it. Without one, they use wheels, in an environment of their own.
TEST_ENV := .venv-$(or $(ROS_DISTRO),test)
# ROS's own plug-ins are written for older releases of pytest.
PYTEST_MODULE := -m pytest -p no:launch_testing -p no:launch_ros
PYTEST := test/with_ros.sh $(TEST_ENV) python $(PYTEST_MODULE)
ONE_THREAD := OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 OPENCV_FOR_THREADS_NUM=1
# The tests start many processes, each of which would compile the package again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test-env test test-slow lint benchmark

demo: .venv/installed
	.venv/bin/stir demo --out out/demo

test-env: $(TEST_ENV)/installed

test: $(TEST_ENV)/installed
ifdef ARGS
	$(PYTEST) $(ARGS)
else
	@# The ROS packages build while the other tests run. The next line reports a failed build.
	test/with_ros.sh $(TEST_ENV) true >/dev/null & trap wait EXIT; \
		$(ONE_THREAD) $(TEST_ENV)/bin/python $(PYTEST_MODULE) --numprocesses 2 --dist loadfile --no-loadscope-reorder \
		-m 'not slow' --ignore test/ros
	$(ONE_THREAD) $(PYTEST) --numprocesses 3 --dist loadfile -m 'not real_time and not slow' test/ros
	$(PYTEST) -m real_time test/ros
endif

test-slow: $(TEST_ENV)/installed
	$(ONE_THREAD) $(PYTEST) --numprocesses 2 -m slow

lint: $(TEST_ENV)/installed
	$(TEST_ENV)/bin/python -m ruff check .
	$(TEST_ENV)/bin/python -m ruff format --check .
	$(TEST_ENV)/bin/python -m mypy
	$(TEST_ENV)/bin/lint-imports --no-cache --no-logo

benchmark: $(TEST_ENV)/installed
	$(TEST_ENV)/bin/python benchmarks/latency.py
	$(TEST_ENV)/bin/python benchmarks/track.py
	$(TEST_ENV)/bin/python benchmarks/evaluate.py
	$(TEST_ENV)/bin/python benchmarks/world_models.py
	test/with_ros.sh $(TEST_ENV) python benchmarks/node.py
	test/with_ros.sh $(TEST_ENV) python benchmarks/predictor.py

.venv/installed: setup.py
	test -x .venv/bin/pip || $(PYTHON) -m venv .venv
	.venv/bin/pip install --quiet --editable .
	touch .venv/COLCON_IGNORE $@

$(TEST_ENV)/installed: setup.py test/requirements-ros.txt
ifdef ROS_DISTRO
	test -x $(TEST_ENV)/bin/pip || $(PYTHON) -m venv --system-site-packages $(TEST_ENV)
	$(TEST_ENV)/bin/pip install --quiet --editable '.[test,lint]' \
		numpy==$$($(PYTHON) -c 'import numpy; print(numpy.__version__)') 'setuptools<80' 'packaging>=24.2'
else
	test -x $(TEST_ENV)/bin/pip || $(PYTHON) -m venv $(TEST_ENV)
	$(TEST_ENV)/bin/pip install --quiet --no-compile --editable '.[test,lint]' -r test/requirements-ros.txt
	@# The wheels name include directories of the machine that built them.
	sed -i 's#"/opt/python/[^"]*"#""#' $(TEST_ENV)/share/*/cmake/*_generator_pyExport.cmake
endif
	touch $(TEST_ENV)/COLCON_IGNORE $@
