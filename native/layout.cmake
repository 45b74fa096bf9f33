# Sets BRIDGE_LAYOUT to a hash of the code that lays out the shared table and takes steps on it.
# Two builds share a table only if their hashes are equal. Comments and spacing do not count.
set(layout_code "")
foreach(name control.hpp control.cpp queue.hpp ring.hpp ring.cpp attachment.cpp loans.cpp post.cpp)
  set(path ${CMAKE_CURRENT_LIST_DIR}/core/${name})
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${path})
  file(READ ${path} text)
  string(REGEX REPLACE "//[^\n]*|[ \t\r\n]" "" text "${text}")
  string(APPEND layout_code "${text}")
endforeach()
string(SHA256 layout_hash "${layout_code}")
string(SUBSTRING ${layout_hash} 0 16 BRIDGE_LAYOUT)
