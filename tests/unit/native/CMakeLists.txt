# The C++ tests, and the C client's test program. CONTRIBUTING.md shows how to run them by hand.
cmake_minimum_required(VERSION 3.20)
project(bridge_tests LANGUAGES C CXX)

set(STANDIN "" CACHE FILEPATH "The stand-in CUDA driver, without which the GPU's tests are left out")
set(CMAKE_CXX_STANDARD 17)
add_subdirectory(../../../native native EXCLUDE_FROM_ALL)
if(GTEST_SOURCE)  # for a machine that the installed library was not built for
  add_library(gtest_main STATIC ${GTEST_SOURCE}/src/gtest-all.cc ${GTEST_SOURCE}/src/gtest_main.cc)
  target_include_directories(gtest_main SYSTEM PUBLIC ${GTEST_SOURCE} ${GTEST_SOURCE}/include)
  add_library(GTest::gtest_main ALIAS gtest_main)
else()
  find_package(GTest REQUIRED)
endif()
include(GoogleTest)
enable_testing()
add_compile_options(-Wall -Wextra -Wconversion $<$<BOOL:${BRIDGE_WERROR}>:-Werror>)

add_executable(table_test table_test.cpp placement_test.cpp)
target_link_libraries(table_test PRIVATE bridge_store GTest::gtest_main)
# Mapping's constructor and destructor, which `table_test.cpp` replaces
target_link_options(table_test PRIVATE
  LINKER:--wrap=_ZN6bridge7MappingC1EiRKSt6vectorISt4pairImmESaIS3_EENS_6AccessE
  LINKER:--wrap=_ZN6bridge7MappingD1Ev)
gtest_add_tests(TARGET table_test)

if(CMAKE_CXX_FLAGS MATCHES "sanitize=thread")
  add_test(NAME Sanitizer.ReportsAReadAfterAnUnpin COMMAND table_test --gtest_filter=Table.Views*)
  set_tests_properties(Sanitizer.ReportsAReadAfterAnUnpin PROPERTIES
    ENVIRONMENT "READ_AFTER_UNPIN=1;TSAN_OPTIONS=halt_on_error=1" PASS_REGULAR_EXPRESSION "data race")
endif()

if(STANDIN)
  add_executable(gpu_test gpu_test.cpp)
  target_include_directories(gpu_test PRIVATE ../../support/standin)
  target_link_libraries(gpu_test PRIVATE bridge_store bridge_gpu GTest::gtest ${STANDIN})
  gtest_add_tests(TARGET gpu_test)
endif()

if(BRIDGE_C_CLIENT)
  add_executable(peer ../../system/languages/peer.c)
  target_link_libraries(peer PRIVATE bridge_client bridge_session)
endif()
