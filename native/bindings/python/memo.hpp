// Remembers Python's answers, so that a call like an earlier one need not ask again.
#pragma once

#include <string>
#include <unordered_map>

namespace bridge::python {

// Use it under the GIL.
template <typename Answer>
class Memo {
 public:
  template <typename Ask>
  Answer find(const std::string& key, Ask ask) {
    if (const auto found = answers_.find(key); found != answers_.end()) return found->second;
    const std::string own = key;  // asking runs Python code, which may come back here
    Answer answer = ask();
    if (answers_.size() >= kMost) decltype(answers_)().swap(answers_);
    return answers_.try_emplace(own, std::move(answer)).first->second;
  }

 private:
  static constexpr size_t kMost = 4096;
  std::unordered_map<std::string, Answer> answers_;
};

}  // namespace bridge::python
