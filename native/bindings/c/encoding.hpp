// Messages to and from MessagePack. Whatever is malformed throws a bad request.
#pragma once

#include <string_view>

#include "generated/messages.hpp"

namespace bridge::client {

// `encoding.cpp` lists the messages that these are compiled for.
template <typename Message>
std::string encode(const Message& message);
template <typename Message>
Message decode(std::string_view bytes);

// That it is a map of JSON values, and that nothing follows it.
void check_metadata(std::string_view bytes);

}  // namespace bridge::client
