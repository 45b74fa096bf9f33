// Prints the nanoseconds that one host mark costs with no Python in the way.
#include <algorithm>
#include <chrono>
#include <cstdio>
#include <string>
#include <vector>

#include "gpu/recorder.hpp"

int main() {
  constexpr int kMarks = 100'000;
  auto& recorder = bridge::gpu::Recorder::create();
  const std::string bytes(80, 'x');  // what the event in `recorder.py` packs to
  std::vector<double> rounds;
  for (int round = 0; round < 11; ++round) {
    const auto start = std::chrono::steady_clock::now();
    for (int i = 0; i < kMarks; ++i) recorder.record(bytes);
    const std::chrono::duration<double, std::nano> took = std::chrono::steady_clock::now() - start;
    if (recorder.counts().buffered != kMarks) return 1;
    recorder.drain();
    rounds.push_back(took.count() / kMarks);
  }
  std::sort(rounds.begin(), rounds.end());
  std::printf("%f\n", rounds[rounds.size() / 2]);
}
