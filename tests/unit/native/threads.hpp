// What the C++ tests share.
#pragma once

#include <gtest/gtest.h>

#include <chrono>
#include <stdexcept>
#include <thread>
#include <vector>

using namespace std::chrono_literals;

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
    if (std::chrono::steady_clock::now() > deadline) throw std::runtime_error("it never came true");
  }
}
