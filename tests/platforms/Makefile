# Checks other systems and other versions from Linux on x86-64. The main Makefile calls this, with
# the programs of tools.txt on PATH. .ci/run names the Debian packages that it needs,
# and micromamba fetches the Pythons.

ROOT := $(abspath ../..)
BUILD := $(ROOT)/build/platforms
OLDEST := $(file < $(ROOT)/.python-version)
INPUTS := $(addprefix $(ROOT)/,$(shell git -C $(ROOT) ls-files --cached --others --exclude-standard))
SHELL := bash
.SHELLFLAGS := -euo pipefail -c
.DELETE_ON_ERROR:
.ONESHELL:
.PHONY: platforms wheel floors newest free-threaded windows windows-numba windows-c windows-bits
.PHONY: macos workflow

platforms: windows floors newest free-threaded macos wheel workflow

unexport PYTHONPATH FASTOPT_BACKEND
CONDA := micromamba create --quiet --yes --channel conda-forge --prefix
INSTALL := uv pip install --quiet --only-binary :all:
DEPENDENCIES := --requirements $(ROOT)/pyproject.toml --extra test-core

# A copy of the sources for one build, so that no build finds another's objects.
copy_sources = rm -rf $1 && mkdir -p $1 && tar --extract --file $(BUILD)/sources.tar --directory $1

# `fastopt check` and the core tests, by the Python $1. With the package's sources taken out of the
# copy $2, only the installed package can be imported.
define test_installed
rm -rf $2/fastopt && cd $2
$1 -m fastopt info
$1 -m fastopt check $(CHECK)
$1 -m pytest --quiet -m "not slow and not torch$(ALSO_NOT:%= and not %)" \
    @tests/platforms/core.txt
endef

$(BUILD)/sources.tar: $(wildcard $(INPUTS))
	mkdir -p $(BUILD)
	@tar --create --file $@ --directory $(ROOT) $(^:$(ROOT)/%=%)

# Linux. One wheel is built with the oldest tools, and runs on the oldest and the newest Python.

$(BUILD)/floors/ready: $(ROOT)/pyproject.toml
	rm -rf $(@D) && $(CONDA) $(@D) python=$(OLDEST)
	python floors.py > $(@D)/floors.txt
	$(INSTALL) --python $(@D) $(DEPENDENCIES) --requirements $(@D)/floors.txt
	touch $@

$(BUILD)/linux/ready: $(BUILD)/sources.tar $(BUILD)/floors/ready
	$(call copy_sources,$(@D)) && cd $(@D)
	$(BUILD)/floors/bin/python -m pip wheel --quiet --no-build-isolation --no-deps --wheel-dir raw .
	auditwheel repair --wheel-dir dist raw/*.whl
	touch $@

wheel: $(BUILD)/linux/ready
	abi3audit --strict --summary $(BUILD)/linux/dist/*.whl

$(BUILD)/newest/ready: $(ROOT)/pyproject.toml
	rm -rf $(@D) && $(CONDA) $(@D) python
	$(INSTALL) --python $(@D) $(DEPENDENCIES)
	touch $@

floors newest: %: $(BUILD)/%/ready $(BUILD)/linux/ready
	$(INSTALL) --python $(BUILD)/$@ --reinstall --no-deps $(BUILD)/linux/dist/*.whl
	$(call copy_sources,$(BUILD)/$@/sources)
	$(call test_installed,$(BUILD)/$@/bin/python,$(BUILD)/$@/sources)

$(BUILD)/free-threaded/ready: $(ROOT)/pyproject.toml
	rm -rf $(@D) && $(CONDA) $(@D) python-freethreading
	$(INSTALL) --python $(@D) $(DEPENDENCIES)
	touch $@

# Numba takes minutes to compile every kernel, so here it gets only the tests of threads.
free-threaded: export FASTOPT_TEST_BACKENDS := c
free-threaded: CHECK := --backend c
free-threaded: $(BUILD)/free-threaded/ready $(BUILD)/sources.tar
	$(call copy_sources,$(<D)/sources)
	uv pip install --quiet --python $(<D) --reinstall --no-deps $(<D)/sources
	$(call test_installed,$(<D)/bin/python,$(<D)/sources)
	FASTOPT_TEST_BACKENDS=numba $(<D)/bin/python -m pytest --quiet tests/optim/test_python_threads.py

# Windows. Its own Python builds and tests the package under Wine, with Linux's MinGW as compiler.

export WINEPREFIX := $(BUILD)/wine/prefix
export WINEDEBUG := -all
export WINEDLLOVERRIDES := ucrtbase=n,b;mscoree,mshtml,winedbg.exe=d
export WINEPATH := Z:$(BUILD)/wine/python/Library/bin
WINDOWS_PYTHON := $(CURDIR)/piped wine $(BUILD)/wine/python/python.exe
WINDOWS_INSTALL := $(INSTALL) --python-platform windows --python-version $(OLDEST) \
                   --target $(BUILD)/wine/python/Lib/site-packages
ON_LINUX := Z:$(BUILD)/wine/python/python.exe Z:$(CURDIR)/on_linux.py

# Wine 8 lacks what _wmi and CopyFile2 call, and Python manages without both.
$(BUILD)/wine/ready: $(ROOT)/pyproject.toml
	rm -rf $(@D) && $(CONDA) $(@D)/python --platform win-64 python=$(OLDEST)
	$(WINDOWS_INSTALL) $(DEPENDENCIES) pip setuptools
	rm $(@D)/python/DLLs/_wmi.pyd
	echo "import _winapi; del _winapi.CopyFile2" > $(@D)/python/Lib/sitecustomize.py
	x86_64-w64-mingw32-gcc -shared bcryptprimitives.c -o $(@D)/python/bcryptprimitives.dll
	wine winecfg -v win10
	touch $@

$(BUILD)/windows-c/ready: export CC := $(ON_LINUX) x86_64-w64-mingw32-gcc
$(BUILD)/windows-c/ready: export AR := $(ON_LINUX) x86_64-w64-mingw32-ar
$(BUILD)/windows-%/ready: $(BUILD)/sources.tar $(BUILD)/wine/ready
	$(call copy_sources,$(@D)) && cd $(@D)
	$(WINDOWS_PYTHON) -m pip wheel --verbose --no-index --no-build-isolation --no-deps -w dist . > log
	grep --before-context=3 "was not built" log || true
	touch $@

# The two wheels take turns in one Python.
windows: windows-numba windows-bits
	$(MAKE) windows-c

windows-numba: export FASTOPT_TEST_BACKENDS := numba
windows-numba: ALSO_NOT := c_library
windows-c: export FASTOPT_TEST_BACKENDS := c
windows-c: CHECK := --backend c
windows-numba windows-c: %: $(BUILD)/%/ready
	$(WINDOWS_INSTALL) --reinstall --no-deps $(<D)/dist/*.whl
	$(call test_installed,$(WINDOWS_PYTHON),$(<D))

# The wheel's library and clang's, against Linux's.
windows-bits: $(BUILD)/windows-c/ready
	python -m zipfile --extract $(<D)/dist/*.whl $(<D)/unpacked
	abi3audit --strict $(<D)/dist/*.whl
	x86_64-w64-mingw32-objdump -p $(<D)/unpacked/fastopt/*.pyd | grep -o 'python.*dll' | sort -u \
	    | diff - <(echo python3.dll)
	$(MAKE) -C ../c -j$$(nproc) digests CONFIGS="gcc gcc-windows clang-windows" \
	    gcc-windows.library=$(<D)/unpacked/fastopt/lib/libfastopt.a

# macOS, with zig's clang and its copy of Apple's headers. Nothing is run.

macos: macos-aarch64 macos-x86_64
	MACOSX_DEPLOYMENT_TARGET=14.0 uv pip compile --quiet $(ROOT)/pyproject.toml --extra test \
	    --python-platform aarch64-apple-darwin --only-binary :all: > /dev/null

macos-aarch64: SUBDIR := osx-arm64
macos-aarch64: MACHINE := ARM64
macos-x86_64: SUBDIR := osx-64
macos-x86_64: MACHINE := X86_64
macos-%: export CONDA_OVERRIDE_OSX := 11.0
macos-%: ZIG_CC = python -m ziglang cc -target $*-macos.11.0
macos-%: $(BUILD)/sources.tar $(BUILD)/floors/ready
	$(call copy_sources,$(BUILD)/$@) && cd $(BUILD)/$@
	$(CONDA) $$PWD/python --platform $(SUBDIR) --no-deps python=$(OLDEST)
	$(INSTALL) --target python --python-platform $*-apple-darwin --python-version $(OLDEST) numpy
	CC="$(ZIG_CC)" LDSHARED="$(ZIG_CC) -shared -undefined dynamic_lookup" AR="python -m ziglang ar" \
	    CFLAGS="-Werror -Ipython/include/python$(OLDEST) -Ipython/numpy/_core/include" LDFLAGS= \
	    $(BUILD)/floors/bin/python setup.py --quiet build_ext --inplace
	$(ZIG_CC) examples/train.c -Ifastopt/include fastopt/lib/libfastopt.a -o train
	llvm-nm --undefined-only --just-symbol-name fastopt/_fastopt_c*.so | { ! grep -E 'fastopt|cpu'; }
	llvm-objdump --macho --private-header train fastopt/*.so | grep -c $(MACHINE) | diff - <(echo 3)

workflow:
	rm -rf $(BUILD)/$@ && $(CONDA) $(BUILD)/$@ actionlint
	cd $(ROOT) && $(BUILD)/$@/bin/actionlint .github/workflows/*.yml
	for platform in linux macos windows; do
	    cibuildwheel --platform $$platform --print-build-identifiers
	done
