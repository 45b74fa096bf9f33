// Makes the C library give back memory that has been freed.
#pragma once

namespace bridge {

// Gives the system the free memory that this process's `malloc` has kept.
void trim_heap();
// `trim_heap` misses the end of each other thread's heap, which only a `free` gives back.
void trim_on_free(bool is_on);

}  // namespace bridge
