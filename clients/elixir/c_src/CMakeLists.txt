cmake_minimum_required(VERSION 3.18)
project(bridge_nif LANGUAGES CXX)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
add_subdirectory(../../../native native EXCLUDE_FROM_ALL)

add_library(bridge_nif MODULE nif.cpp)
target_compile_features(bridge_nif PRIVATE cxx_std_17)
target_compile_options(bridge_nif PRIVATE
  -Wall -Wextra -Wconversion $<$<BOOL:${BRIDGE_WERROR}>:-Werror>)
target_include_directories(bridge_nif SYSTEM PRIVATE ${ERTS_INCLUDE})
target_link_libraries(bridge_nif PRIVATE bridge_client)
target_link_options(bridge_nif PRIVATE LINKER:-z,nodelete LINKER:-Bsymbolic)
set_target_properties(bridge_nif PROPERTIES PREFIX "" LIBRARY_OUTPUT_DIRECTORY ${PRIV})
