#pragma once

#include <benchmark/benchmark.h>

#include <algorithm>
#include <chrono>
#include <vector>

namespace gradcoord::bench {

template <typename Work>
double Seconds(const Work& work) {
  const auto start = std::chrono::steady_clock::now();
  work();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

inline double Quantile(std::vector<double> samples, double share) {
  std::sort(samples.begin(), samples.end());
  return samples[static_cast<size_t>(share * static_cast<double>(samples.size() - 1))];
}

// Times `ours` and `peer` in turn, so that a busy machine slows both. Reports their median times,
// and the median and quartiles of ours / peer. The benchmark must use manual time.
template <typename Ours, typename Peer>
void TimeSideBySide(benchmark::State& state, const Ours& ours, const Peer& peer) {
  ours();
  peer();
  std::vector<double> our_times;
  std::vector<double> peer_times;
  std::vector<double> ratios;
  while (state.KeepRunning()) {
    our_times.push_back(Seconds(ours));
    peer_times.push_back(Seconds(peer));
    ratios.push_back(our_times.back() / peer_times.back());
    state.SetIterationTime(our_times.back());
  }
  state.counters["ms"] = 1e3 * Quantile(our_times, 0.5);
  state.counters["peer_ms"] = 1e3 * Quantile(peer_times, 0.5);
  state.counters["ratio"] = Quantile(ratios, 0.5);
  state.counters["ratio_q1"] = Quantile(ratios, 0.25);
  state.counters["ratio_q3"] = Quantile(ratios, 0.75);
}

}  // namespace gradcoord::bench
