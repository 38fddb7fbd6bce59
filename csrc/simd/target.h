/* Compiles the functions between BEGIN_TARGET and END_TARGET for an instruction set, so that no
 * file needs compiler flags of its own. */
#pragma once

#define PRAGMA(text) _Pragma(#text)

#if defined(__clang__)
#define BEGIN_TARGET(features) \
    PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define END_TARGET PRAGMA(clang attribute pop)
#else
#define BEGIN_TARGET(features) PRAGMA(GCC push_options) PRAGMA(GCC target(features))
#define END_TARGET PRAGMA(GCC pop_options)
#endif

/* GCC for Windows aligns the stack to 16 bytes only, and yet spills wider registers with aligned
 * moves. These assembler macros turn each aligned move into its unaligned twin. */
#if defined(_WIN32) && !defined(__clang__)
#define REPLACE(old, new) __asm__(".macro " #old " all:vararg\n" #new " \\all\n.endm");
REPLACE(vmovaps, vmovups)
REPLACE(vmovapd, vmovupd)
REPLACE(vmovdqa, vmovdqu)
REPLACE(vmovdqa32, vmovdqu32)
REPLACE(vmovdqa64, vmovdqu64)
#undef REPLACE
#endif
