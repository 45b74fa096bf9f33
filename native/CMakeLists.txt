cmake_minimum_required(VERSION 3.18)
project(bridge_native VERSION 0.1.0 LANGUAGES CXX)

option(BRIDGE_WERROR "Treat warnings as errors" ON)
option(BRIDGE_PYTHON "Build the Python module instead of the C client" OFF)
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(warnings -Wall -Wextra -Wconversion $<$<BOOL:${BRIDGE_WERROR}>:-Werror>)

find_package(Threads REQUIRED)
add_library(bridge_table STATIC
  core/attachment.cpp core/control.cpp core/copy.cpp core/fork.cpp core/helpers.cpp core/loans.cpp
  core/os.cpp core/post.cpp core/region.cpp core/ring.cpp core/streaming.cpp)
include(layout.cmake)
set_source_files_properties(core/control.cpp PROPERTIES
  COMPILE_DEFINITIONS BRIDGE_LAYOUT=0x${BRIDGE_LAYOUT})
target_include_directories(bridge_table PUBLIC core)
target_compile_options(bridge_table PRIVATE ${warnings})
target_link_libraries(bridge_table PUBLIC Threads::Threads)

if(NOT BRIDGE_PYTHON)
  add_subdirectory(client)
  return()
endif()

add_library(bridge_core STATIC
  gpu/background.cpp gpu/driver.cpp gpu/memory.cpp gpu/recorder.cpp gpu/transfer.cpp
  worker/allocator.cpp worker/keeper.cpp worker/ledger.cpp worker/pulse.cpp
  worker/queues.cpp worker/recovery.cpp worker/stock.cpp)
target_include_directories(bridge_core PUBLIC gpu worker)
target_compile_options(bridge_core PRIVATE ${warnings})
target_link_libraries(bridge_core PUBLIC bridge_table ${CMAKE_DL_LIBS})

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
nanobind_add_module(_native NB_STATIC NB_SUPPRESS_WARNINGS NOMINSIZE
  python/allocating.cpp python/arrays.cpp python/attachment.cpp python/capsules.cpp python/gpu.cpp
  python/lane.cpp python/memory.cpp python/module.cpp python/post.cpp python/recorder.cpp
  python/worker.cpp)
target_compile_options(_native PRIVATE ${warnings})
target_link_libraries(_native PRIVATE bridge_core)
install(TARGETS _native LIBRARY DESTINATION bridge)
