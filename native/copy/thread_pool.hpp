// Threads that are kept to help with large copies, since starting one costs as much as copying a
// megabyte. They sleep in between, and a forked child starts its own.
#pragma once

#include <functional>

namespace bridge {

// Runs `work` on this thread, and on up to `helpers` others that wake while it is still running.
// So `work` must take its share from a common count, and must not throw. If another caller has the
// helpers, this one works alone.
void run_with_helpers(unsigned helpers, const std::function<void()>& work);

}  // namespace bridge
