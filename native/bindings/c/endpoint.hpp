// Where a worker is, and the plain sockets that lead there.
#pragma once

#include <functional>
#include <memory>
#include <string>

#include "session/attachment.hpp"

namespace bridge::client {

struct Endpoint {
  std::string url;
  std::string path;  // empty for TCP

  // NULL is the default one.
  static Endpoint parse(const char* url);

  // Throws unless something listens there. Gives a URL for ZeroMQ, which would wait in silence.
  std::string probe() const;

  // Throws if the worker refuses, or has another layout of the table.
  std::shared_ptr<Attachment> attach(const std::function<void()>& check_time) const;
};

}  // namespace bridge::client
