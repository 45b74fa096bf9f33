// The arena and the table segment, as their owner has them. That is the supervisor, so that they
// outlive each worker; clients take its liveness for the service's.
#pragma once

#include "store/liveness_futex.hpp"
#include "table/table.hpp"

namespace bridge {

struct SharedMemory {
  SharedMemory(const Geometry& geometry, uint64_t arena_bytes)
      : table_fd(Table::create(geometry)),
        arena_fd(create_segment("bridge-arena", arena_bytes)),
        table(table_fd.get()) {}

  const UniqueFd table_fd, arena_fd;
  const Table table;
  const LivenessFutex liveness{table.liveness()};
};

}  // namespace bridge
