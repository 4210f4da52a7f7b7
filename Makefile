VENV ?= .venv

.PHONY: demo test lint

demo: $(VENV)/.installed-plot,serve
	$(VENV)/bin/lcattn generate --prompt "Why is the sky blue?" --max-tokens 80

test: $(VENV)/.installed-dev
	$(VENV)/bin/pytest --numprocesses auto --maxprocesses 8 --dist worksteal $(ARGS)

lint: $(VENV)/.installed-dev
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy

.PRECIOUS: $(VENV)/.installed-%
$(VENV)/.installed-%: pyproject.toml constraints.txt
	scripts/setup.sh $(VENV) $*
	@touch $@
