// The keys of a RecordMap as bytes, which are equal if the keys are. See `protocol/records.md`.
#pragma once

#include "bindings.hpp"

namespace bridge::python {

enum class KeyUse {
  kStoring,    // takes only what comes back as an equal key of a like type
  kLookingUp,  // also takes any number that equals an integer, as a dict does
};

// Appends the key's bytes. False if a map cannot have such a key.
bool write_key(nb::handle key, KeyUse use, std::string& out);

// Throws std::invalid_argument if the bytes are no key.
nb::object read_key(std::string_view bytes);

}  // namespace bridge::python
