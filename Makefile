# make produce CONFIG=char_diffusion_complex    in one terminal
# make train                                    in another
#
# CONFIG   a bundled name or a TOML file        QUEUE    the queue directory
# CORPUS   a file, directory, glob or name      OUT      where the trainer writes
# WORKERS  how many producer processes          PROMPT   for `make sample`
# ARGS     more options, such as ARGS="--set train.max_steps=200"

PYTHON ?= python3
BIN := .venv/bin

# Values reach the command through the environment, so that no character in them means anything to
# make or to the shell. Only the command line counts: names such as CONFIG are common in environments.
define pass
export MAKE_$(1) := $$(if $$(filter command line,$$(origin $(1))),$$(value $(1)))
unexport $(1)
endef
$(foreach name,CONFIG CORPUS QUEUE OUT WORKERS PROMPT,$(eval $(call pass,$(name))))
option = $(if $(value MAKE_$(1)),$(2)"$$MAKE_$(1)")

config = "$${MAKE_CONFIG:-char_diffusion}"
queue = $(call option,QUEUE,--queue=)
stream = $(queue) $(call option,CORPUS,--set=corpus=)
workers = $(call option,WORKERS,--workers=)
out = $(call option,OUT,--out=)

.PHONY: help prepare produce train run sample status test test-slow test-lowest lint docs bench chaos nfs env-run env-test env-bench env-lowest

help:
	@sed -n '1,/^$$/s/^# \{0,1\}//p' Makefile
	@echo "Targets: prepare produce train run sample status test test-slow test-lowest lint docs bench chaos nfs"

prepare: env-run
	@exec $(BIN)/batchspool prepare $(config) $(call option,CORPUS,--set=corpus=) $(workers) $(ARGS)

produce: env-run
	@exec $(BIN)/batchspool produce $(config) $(stream) $(workers) $(ARGS)

train: env-run
	@exec $(BIN)/batchspool train $(if $(value MAKE_CONFIG),$(config)) $(stream) $(out) $(ARGS)

run: env-run
	@exec $(BIN)/batchspool run $(config) $(stream) $(workers) $(out) $(ARGS)

sample: env-run
	@exec $(BIN)/batchspool sample $(call option,OUT) $(call option,PROMPT,--prompt=) $(ARGS)

status: env-run
	@exec $(BIN)/batchspool status $(queue) $(ARGS)

# Three workers even on two cores, since the tests spend a third of their time waiting.
test: env-test
	$(BIN)/pytest -n 3 --dist worksteal -m "not slow" $(ARGS)

test-slow: env-test
	$(BIN)/pytest -n 3 --dist worksteal -m slow $(ARGS)

test-lowest: env-lowest
	.venv-lowest/bin/pytest -n 2 tests/formats tests/consumer/test_queue.py tests/faults/test_damage.py \
	    tests/loader/test_batches.py tests/loader/test_randomness.py tests/loader/test_changes.py $(ARGS)

# mypy needs the package under its own name, and the repository root may have any.
lint: env-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	@mkdir -p .venv/typed && ln -sfn ../.. .venv/typed/batchspool
	cd .venv/typed && ../bin/mypy --config-file ../../pyproject.toml -m batchspool -m batchspool.__main__ \
	    $(addprefix -p batchspool.,cli common consumer loader packing producers trainer)

docs: env-test
	$(BIN)/sphinx-build --fail-on-warning --quiet --fresh-env --conf-dir docs . out/site

bench: env-bench
	$(BIN)/python -m benchmarks $(call option,CORPUS,--corpus=) $(ARGS)

chaos: env-test
	$(BIN)/python tests/chaos.py $(ARGS)

nfs: env-test
	$(BIN)/python tests/faults/nfs/run.py

env-run env-test env-bench env-lowest: env-%:
	@exec $(PYTHON) scripts/make_env.py $*
