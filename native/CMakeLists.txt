cmake_minimum_required(VERSION 3.18)
project(bridge_native LANGUAGES CXX)

option(BRIDGE_WERROR "Treat warnings as errors" ON)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(warnings -Wall -Wextra -Wconversion $<$<BOOL:${BRIDGE_WERROR}>:-Werror>)

find_package(Threads REQUIRED)
add_library(bridge_core STATIC
  core/attachment.cpp core/control.cpp core/copy.cpp core/helpers.cpp core/loans.cpp core/os.cpp
  core/post.cpp core/region.cpp core/ring.cpp core/streaming.cpp
  gpu/background.cpp gpu/driver.cpp gpu/memory.cpp gpu/recorder.cpp gpu/transfer.cpp
  worker/allocator.cpp worker/keeper.cpp worker/ledger.cpp worker/pulse.cpp
  worker/queues.cpp worker/recovery.cpp worker/stock.cpp)
target_include_directories(bridge_core PUBLIC core gpu worker)
target_compile_options(bridge_core PRIVATE ${warnings})
target_link_libraries(bridge_core PUBLIC Threads::Threads ${CMAKE_DL_LIBS})

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
nanobind_add_module(_native NB_STATIC NB_SUPPRESS_WARNINGS NOMINSIZE
  python/allocating.cpp python/arrays.cpp python/attachment.cpp python/capsules.cpp python/gpu.cpp
  python/lane.cpp python/memory.cpp python/module.cpp python/post.cpp python/recorder.cpp
  python/worker.cpp)
target_compile_options(_native PRIVATE ${warnings})
target_link_libraries(_native PRIVATE bridge_core)
install(TARGETS _native LIBRARY DESTINATION bridge)
