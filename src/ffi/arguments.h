// A call's arguments, read by name. python/octile/_ops declares the names and their order.
#pragma once

#include <tvm/ffi/c_api.h>

#include <array>
#include <forward_list>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "check/checker.h"
#include "octile/launch.h"

namespace octile::detail {

/// Reaches Python as TypeError.
struct WrongType : InvalidArgument {
  using InvalidArgument::InvalidArgument;
};

/// An argument's name as a hash, which for a literal is known at compile time. The parts of an
/// argument are named like "a.scales".
class Name {
 public:
  consteval Name(const char* text) { append(text); }  // NOLINT(google-explicit-constructor)
  explicit Name(const std::string& text) { append(text); }

  [[nodiscard]] constexpr Name part(Name suffix) const {
    Name joined = *this;
    joined.hash_ = hash_ * suffix.shift_ + suffix.hash_;
    joined.shift_ *= suffix.shift_;
    return joined;
  }
  [[nodiscard]] constexpr uint64_t hash() const { return hash_; }

 private:
  constexpr void append(std::string_view text) {
    constexpr uint64_t kBase = 1099511628211;
    for (const char letter : text) {
      hash_ = hash_ * kBase + letter;
      shift_ *= kBase;
    }
  }

  uint64_t hash_ = 0;
  uint64_t shift_ = 1;  // what a hash is multiplied by when this name is appended to it
};

/// Where each of an operation's arguments comes in a call.
class Signature {
 public:
  Signature(std::string call, std::vector<std::string> names);

  [[nodiscard]] const std::string& call() const { return call_; }
  [[nodiscard]] size_t size() const { return names_.size(); }
  /// -1 if the operation does not declare it.
  [[nodiscard]] int position(Name name) const { return slots_[slot_of(name.hash())].position; }
  /// As users read it: "a's scales".
  [[nodiscard]] std::string describe(int position) const;

 private:
  struct Slot {
    uint64_t hash = 0;
    int position = -1;
  };

  /// Where that hash is, or would go.
  [[nodiscard]] uint8_t slot_of(uint64_t hash) const {
    auto slot = static_cast<uint8_t>(hash);
    while (slots_[slot].position >= 0 && slots_[slot].hash != hash) ++slot;
    return slot;
  }

  std::string call_;
  std::vector<std::string> names_;
  std::array<Slot, 256> slots_;
};

/// Where a call's results are to go. python/octile/_runtime/operation.py has the same numbers.
enum class Results {
  kGiven,        // the caller's `out`
  kNew,          // allocated for this call, so whatever it does not compute must be zeroed
  kUnallocated,  // their allocation failed, and the call is to say whether an input is the cause
};

class Arguments {
 public:
  /// `values` are the Results, scratch memory or None, and then what the signature names.
  Arguments(const Signature& signature, std::span<const TVMFFIAny> values);

  [[nodiscard]] Checker checker() const { return Checker(signature_.call(), item_); }
  [[nodiscard]] Results results() const { return results_; }
  /// False if it is None, or not declared.
  [[nodiscard]] bool has(Name name);

  // An option that is not declared keeps its default, and so does an optional one that is None.
  void read(Name name, bool& value);
  void read(Name name, int64_t& value);
  void read(Name name, int& value);
  void read(Name name, float& value);
  /// The text lasts as long as these arguments.
  void read(Name name, std::string_view& value);
  void read(Name name, std::optional<TensorView>& value);
  template <class T>
  void read(Name name, std::optional<T>& value) {
    if (has(name)) read(name, value.emplace());
  }

  template <class T>
  T get(Name name, T value = {}) {
    read(name, value);
    return value;
  }
  template <class T>
  T get_or(Name name, T if_none) {
    return has(name) ? get<T>(name) : if_none;
  }

  TensorView tensor(Name name);
  Operand operand(Name name);
  /// The same for what the call writes.
  TensorView result(Name name);
  Operand quantized_result(Name name);

  /// The length of a list.
  int count(Name name);
  /// From now on, each list stands for one of its items. It must have `count`, unless it is empty.
  void select_item(int item, int count);
  void select_whole() { item_ = -1; }

  /// Comes last: it takes the current stream of the tensors' device, and refuses arguments that
  /// nothing has read.
  void finish(LaunchOptions& options);

  [[nodiscard]] Device device() const { return {gpu_}; }
  /// Empty unless Python has allocated some.
  [[nodiscard]] std::span<std::byte> scratch() const;

 private:
  /// Null if the operation does not declare it.
  const TVMFFIAny* declared(Name name);
  [[nodiscard]] std::string describe(Name name) const;
  [[noreturn]] void wrong_type(Name name, const TVMFFIAny& value, const char* expected) const;

  const Signature& signature_;
  Results results_;
  std::span<const TVMFFIAny> values_;
  const DLTensor* scratch_;
  std::forward_list<std::string> texts_;
  uint64_t was_read_ = 0;
  int item_ = -1;
  int items_ = 0;
  int gpu_ = -1;
};

}  // namespace octile::detail
