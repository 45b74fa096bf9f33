// The arena and the control segment, as their owner has them. That is the supervisor, so that they
// outlive each worker; clients take its pulse for the service's.
#pragma once

#include "control.hpp"
#include "pulse.hpp"

namespace bridge {

struct Segments {
  Segments(const Geometry& geometry, uint64_t arena_bytes)
      : control_fd(Control::create(geometry)),
        arena_fd(create_segment("bridge-arena", arena_bytes)),
        control(control_fd.get()) {}

  const UniqueFd control_fd, arena_fd;
  const Control control;
  const Pulse pulse{control.pulse()};
};

}  // namespace bridge
