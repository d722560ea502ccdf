// Seeded choices, so that a failure can be repeated.
#pragma once

#include <initializer_list>
#include <random>

namespace octile::test {

class Random {
 public:
  explicit Random(unsigned seed) : engine_(seed) {}

  /// Both ends are included.
  int between(int low, int high) { return std::uniform_int_distribution(low, high)(engine_); }

  /// From 1 to 2^`bits`, with every magnitude equally likely.
  int magnitude(int bits) { return between(1, 1 << between(0, bits)); }

  bool one_in(int times) { return between(1, times) == 1; }

  template <class T>
  T pick(std::initializer_list<T> choices) {
    return choices.begin()[between(0, static_cast<int>(choices.size()) - 1)];
  }

 private:
  std::mt19937 engine_;
};

}  // namespace octile::test
