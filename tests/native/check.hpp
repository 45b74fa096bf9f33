// What the C++ tests share.
#pragma once

#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <thread>
#include <vector>

using namespace std::chrono_literals;

#define CHECK(condition)                                                 \
  if (!(condition)) {                                                    \
    std::fprintf(stderr, "%s:%d: %s\n", __FILE__, __LINE__, #condition); \
    std::_Exit(1);                                                       \
  }

#define RUN(test) test(), std::puts(#test " passed"), std::fflush(stdout)

constexpr int kThreads = 4;

template <typename Work>
void in_threads(Work work) {
  std::vector<std::thread> threads;
  for (int i = 0; i < kThreads; ++i) threads.emplace_back(work, i);
  for (std::thread& thread : threads) thread.join();
}

template <typename Condition>
void eventually(Condition condition) {
  const auto deadline = std::chrono::steady_clock::now() + 60s;
  for (; !condition(); std::this_thread::sleep_for(1ms)) {
    CHECK(std::chrono::steady_clock::now() < deadline);
  }
}
