find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module NumPy)
find_package(nanobind CONFIG REQUIRED)

nanobind_add_module(_native NB_STATIC NB_SUPPRESS_WARNINGS NOMINSIZE
  allocating.cpp attachment.cpp audit.cpp capsules.cpp columns.cpp events.cpp gpu.cpp guards.cpp
  item_parts.cpp memory.cpp module.cpp numpy.cpp open_items.cpp packing.cpp payloads.cpp
  readers.cpp record_keys.cpp record_map.cpp recorder.cpp records.cpp residency.cpp session.cpp
  store.cpp survey.cpp tree_decoder.cpp tree_encoder.cpp variables.cpp weighing.cpp)
# These include NumPy's or Python's header with other macros.
set_source_files_properties(numpy.cpp variables.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
target_compile_options(_native PRIVATE ${warnings})
target_link_libraries(_native PRIVATE bridge_store bridge_gpu Python::NumPy)

# Making the stub imports the module, so a build for another processor is given one.
if(NOT BRIDGE_STUB)
  set(BRIDGE_STUB ${CMAKE_CURRENT_BINARY_DIR}/_native.pyi)
  nanobind_add_stub(stub MODULE _native OUTPUT _native.pyi PATTERN_FILE
    ${CMAKE_CURRENT_SOURCE_DIR}/stub_patterns.txt PYTHON_PATH $<TARGET_FILE_DIR:_native> DEPENDS _native)
endif()

install(TARGETS _native LIBRARY DESTINATION bridge)
install(FILES ${BRIDGE_STUB} DESTINATION bridge)
