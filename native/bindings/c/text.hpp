// UTF-8, which is all that the worker and the table take.
#pragma once

#include <string>
#include <string_view>

namespace bridge::client {

size_t count_characters(std::string_view text, std::string_view what);  // throws if it is invalid

// At most that many characters of the text, with each invalid byte written as `\xNN`.
std::string escaped(std::string_view text, size_t most_characters);

std::string hex(uint64_t number);  // 16 digits

}  // namespace bridge::client
