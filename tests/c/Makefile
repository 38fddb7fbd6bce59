# Builds the library and the C tests in each configuration, runs them, and compares their digests.
#
#   make -C tests/c -j4 PYTHON=...             the usual configurations
#   make -C tests/c CONFIGS="gcc clang-asan"   some configurations
#   make -C tests/c CONFIGS=gcc ONLY=pool      the tests with "pool" in their names
#
# PYTHON needs NumPy, whose headers csrc/python includes. LAUNCHER may be ccache.

ROOT := ../..
BUILD ?= $(ROOT)/build/c-tests
PYTHON ?= python3
# clang-asan and gcc-tsan run only if named, since the other compiler has those sanitizers too.
CONFIGS ?= gcc clang gcc-asan clang-ubsan clang-tsan no-avx gcc-aarch64 clang-aarch64

WARNINGS := -Werror -Wall -Wextra -Wpedantic -Wconversion -Wstrict-prototypes -Wundef -Wvla \
            -Wformat=2 -Wwrite-strings -Wpointer-arith -Wimplicit-fallthrough
SANITIZE := -O1 -g1 -fno-sanitize-recover=all -fsanitize
# Unrolled and instrumented, one kernel file takes clang minutes.
CLANG_ROLLED := clang -mllvm -pragma-unroll-threshold=0 -Wno-pass-failed \
                -Wno-unused-command-line-argument
QEMU_AARCH64 := qemu-aarch64 -cpu cortex-a72 -L /usr/aarch64-linux-gnu

# A configuration has a compiler or borrows another's program. It may have a runner, and `only`
# some of the tests. Given a `library` that is built already, it compiles only the tests.
gcc.cc := gcc -Wlogical-op
clang.cc := clang -Wshadow
gcc-asan.cc := gcc $(SANITIZE)=address,undefined,float-cast-overflow
# Apart, because clang 14 crashes on AVX-512 code under both.
clang-asan.cc := $(CLANG_ROLLED) $(SANITIZE)=address
clang-ubsan.cc := $(CLANG_ROLLED) $(SANITIZE)=undefined
gcc-tsan.cc := gcc $(SANITIZE)=thread
gcc-tsan.only := thread pool
clang-tsan.cc := $(CLANG_ROLLED) $(SANITIZE)=thread
clang-tsan.only := thread pool
no-avx.program := gcc
no-avx.runner := qemu-x86_64 -cpu qemu64
gcc-aarch64.cc := aarch64-linux-gnu-gcc
gcc-aarch64.runner := $(QEMU_AARCH64)
clang-aarch64.cc := clang --target=aarch64-linux-gnu
clang-aarch64.runner := $(QEMU_AARCH64)
# tests/platforms/Makefile runs these two. MinGW's isfinite converts a double in a dead branch.
gcc-windows.cc := x86_64-w64-mingw32-gcc -Wno-float-conversion
gcc-windows.link := -static -Wl,--wrap=__imp__beginthreadex
clang-windows.cc := clang --target=x86_64-w64-mingw32 -Wshadow
clang-windows.link := $(gcc-windows.link) -L/usr/lib/gcc/x86_64-w64-mingw32/12-win32
$(foreach config,gcc-windows clang-windows,$(eval $(config).runner := wine) \
                                           $(eval $(config).suffix := .exe))

# Neither qemu-user nor the thread sanitizer lets a threaded program's child start threads.
$(foreach config,gcc-tsan clang-tsan no-avx gcc-aarch64 clang-aarch64,$(eval $(config).only += -fork))

export TSAN_OPTIONS := halt_on_error=1

FLAGS := $(shell cat $(ROOT)/csrc/flags.txt) $(WARNINGS) -pthread -I$(ROOT)/csrc
SOURCES := $(sort $(shell cd $(ROOT) && find csrc tests/c -name '*.c' -not -path 'csrc/python/*'))

.PHONY: all python digests
all: python digests

# A test that ran in several configurations must have printed the same line in all of them.
digests: $(CONFIGS:%=run-%)
	@cd $(BUILD) && for name in $$(cat $(CONFIGS:=.digests) | tr -d '\r' | sort -u | cut -d' ' -f1 | uniq -d); do \
	    grep "^$$name " $(CONFIGS:=.digests); differ=1; done; test -z "$$differ"
	@echo "The same bits in: $(CONFIGS)"

python:
	includes=$$($(PYTHON) -c "import numpy, sysconfig; \
	    print('-isystem', numpy.get_include(), '-isystem', sysconfig.get_path('include'))") && \
	for cc in "$(gcc.cc)" "$(clang.cc)"; do \
	    $$cc $(FLAGS) $$includes -DPy_LIMITED_API=0x030B0000 -fsyntax-only $(ROOT)/csrc/python/*.c \
	    || exit; done

define CONFIGURATION
.PHONY: run-$1
run-$1: $(BUILD)/$(or $($1.program),$1)/c-tests$($1.suffix)
	$(LAUNCHER) $($1.runner) $$< $(or $(ONLY),$($1.only)) > $(BUILD)/$1.digests

$(BUILD)/$1/c-tests$($1.suffix): $($1.library) \
    $(patsubst %.c,$(BUILD)/$1/%.o,$(filter $(if $($1.library),tests/)%,$(SOURCES)))
	@$($1.cc) $$(filter %.o,$$^) $($1.library) @link.txt $($1.link) -o $$@

$(BUILD)/$1/%.o: $(ROOT)/%.c $(ROOT)/csrc/flags.txt Makefile
	@mkdir -p $$(@D)
	@$(LAUNCHER) $(firstword $($1.cc)) $(FLAGS) $(wordlist 2,99,$($1.cc)) -MMD -MP -c $$< -o $$@

-include $(SOURCES:%.c=$(BUILD)/$1/%.d)
endef
$(foreach config,$(sort gcc $(CONFIGS)),$(eval $(call CONFIGURATION,$(config))))
