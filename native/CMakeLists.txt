cmake_minimum_required(VERSION 3.18)
project(bridge_native VERSION 0.2.0 LANGUAGES CXX)
if(NOT CMAKE_SYSTEM_NAME STREQUAL "Linux")
  message(FATAL_ERROR "Bridge runs only on Linux, and this is ${CMAKE_SYSTEM_NAME}")
endif()

option(BRIDGE_WERROR "Treat warnings as errors" $ENV{CXX_WARNINGS_ARE_ERRORS})
option(BRIDGE_PYTHON "Build the Python module instead of the C client" OFF)
option(BRIDGE_C_CLIENT "Build the C client" ON)
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
# Most of a build's time would go on reading the same headers, so a library is compiled as one file.
# A private name must therefore be unique within its library.
set(CMAKE_UNITY_BUILD ON)
set(CMAKE_UNITY_BUILD_BATCH_SIZE 0)
add_compile_options(-fno-plt)  # a hand-off makes many short calls into other libraries
set(warnings -Wall -Wextra -Wconversion $<$<BOOL:${BRIDGE_WERROR}>:-Werror>)

find_package(Threads REQUIRED)
add_library(bridge_session STATIC
  copy/copy.cpp copy/streaming.cpp copy/thread_pool.cpp os/heap.cpp os/os.cpp
  os/presence.cpp os/private_pages.cpp
  table/cache_index.cpp table/event_ring.cpp table/table.cpp
  session/attachment.cpp session/caches.cpp session/channels.cpp
  session/events.cpp session/fork.cpp session/handles.cpp session/loans.cpp session/pins.cpp
  session/placement.cpp session/poller.cpp
  session/private_mappings.cpp session/region.cpp session/session.cpp
  session/writable_mapping.cpp session/writers.cpp)
include(table/layout.cmake)
set_source_files_properties(table/table.cpp PROPERTIES
  COMPILE_DEFINITIONS BRIDGE_LAYOUT=0x${BRIDGE_LAYOUT})
# The tests replace some of this file's functions as they link.
set_source_files_properties(os/os.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
target_include_directories(bridge_session PUBLIC .)
target_link_libraries(bridge_session PUBLIC Threads::Threads)

# The C client needs neither of these.
add_library(bridge_store STATIC EXCLUDE_FROM_ALL
  store/allocator.cpp store/cache_usage.cpp store/channel_admin.cpp store/claim_admin.cpp
  store/epochs.cpp store/ghosts.cpp store/handle_index.cpp store/handle_reports.cpp
  store/liveness_futex.cpp store/name_admin.cpp store/preallocator.cpp store/recovery.cpp
  store/residency.cpp store/table_admin.cpp store/table_pages.cpp)
target_link_libraries(bridge_store PUBLIC bridge_session)
add_library(bridge_gpu STATIC EXCLUDE_FROM_ALL
  gpu/background.cpp gpu/driver.cpp gpu/locked_pages.cpp gpu/memory.cpp gpu/recorder.cpp
  gpu/retiring.cpp gpu/transfer.cpp)
target_link_libraries(bridge_gpu PUBLIC bridge_session ${CMAKE_DL_LIBS})

foreach(library bridge_session bridge_store bridge_gpu)
  target_compile_options(${library} PRIVATE ${warnings})
endforeach()

if(BRIDGE_PYTHON)
  add_subdirectory(bindings/python)
elseif(BRIDGE_C_CLIENT)
  add_subdirectory(bindings/c)
endif()
