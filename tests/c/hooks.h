/* Counts the library's allocations and threads, and makes them fail. link.txt routes them here. */
#pragma once

#include <stdatomic.h>

extern atomic_int allocations, frees, threads_started;
extern atomic_bool allocation_fails, thread_start_fails;
