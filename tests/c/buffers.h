/* Buffers of exact size. Each ends at an unreadable page, or `slack` bytes short of it, and has
 * marked bytes on both sides. That also catches masked vector accesses, which sanitizers miss. */
#pragma once

#include <stddef.h>

/* Not zeroed. For the main thread only. */
void *new_buffer(size_t bytes, size_t slack);

/* Checks the marks around all buffers, and frees them. */
void release_buffers(void);
