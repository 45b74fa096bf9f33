// Ranges of the host arena that are registered with the driver, which copies those at full speed
// and without blocking. Registering is slow and unregistering waits for the whole device, so a
// range stays registered until the worker gives some of its pages back, or the client leaves.
#pragma once

#include <optional>

#include "gpu/driver.hpp"
#include "session/region.hpp"

namespace bridge::gpu {

// The same bytes in page-locked memory. Nothing if they are not in a mapping of the whole arena, or
// if the system refuses. The result does not pin the block, and is valid only while that is pinned.
std::optional<Region> lock_pages(Device& device, const Region& region);

}  // namespace bridge::gpu
