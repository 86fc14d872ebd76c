# Each target runs one Python command. PYTHON=... uses that environment and installs nothing;
# otherwise .venv is made with `python3`. ARGS=... is passed on.
VENV ?= .venv
RESULTS ?= results

ifdef PYTHON
RUN := $(PYTHON)
needs =
else
RUN := $(VENV)/bin/python
needs = $(VENV)/.has-$(1)
endif

.PHONY: demo test lint docs gpu stamp

demo: $(call needs,plot)
	$(RUN) -m tkernels demo $(ARGS)

test: $(call needs,test)
	$(RUN) -m pytest -q -n auto --dist worksteal $(ARGS)

lint: $(call needs,dev)
	$(RUN) -m ruff check .
	$(RUN) -m ruff format --check .
	$(RUN) -m mypy

docs: $(call needs,test)
	$(RUN) -m tools.reference

# Never installs: a machine with a GPU has its own torch, and may have no network.
# With `exec`, a SIGTERM that make passes on reaches the program and not a shell.
gpu:
	exec $(or $(PYTHON),python3) -m tools.gpu --results $(RESULTS) $(ARGS)

stamp:
	$(or $(PYTHON),python3) -m tools.gpu.stamp

$(VENV)/.has-%: pyproject.toml
	test -x $(RUN) || python3 -m venv $(VENV)
	$(RUN) -m pip install --editable ".[$*]"
	touch $@
