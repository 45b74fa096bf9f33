// The names of element types. An unknown one throws.
#pragma once

#include <string>

#include "bindings/dlpack.hpp"

namespace bridge::client {

uint64_t item_bytes(const std::string& dtype);
dlpack::DataType dlpack_type(const std::string& dtype);
const char* name_of(dlpack::DataType type);

}  // namespace bridge::client
