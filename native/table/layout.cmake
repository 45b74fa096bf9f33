# Sets BRIDGE_LAYOUT to a hash of the code that lays out the shared table and takes steps on it.
# Two builds share a table only if their hashes are equal. Comments and spacing do not count.
set(layout_code "")
foreach(name
    table/table.hpp table/table.cpp table/queue.hpp table/claims.hpp table/event_ring.hpp table/event_ring.cpp
    table/cache_index.hpp table/cache_index.cpp session/caches.cpp
    session/channels.cpp session/events.cpp session/handles.cpp session/loans.cpp session/pins.cpp)
  set(path ${CMAKE_CURRENT_LIST_DIR}/../${name})
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${path})
  file(READ ${path} text)
  string(REGEX REPLACE "//[^\n]*|[ \t\r\n]" "" text "${text}")
  string(APPEND layout_code "${text}")
endforeach()
string(SHA256 layout_hash "${layout_code}")
string(SUBSTRING ${layout_hash} 0 16 BRIDGE_LAYOUT)
