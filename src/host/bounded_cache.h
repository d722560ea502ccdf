// A cache of bounded size.
#pragma once

#include <random>
#include <unordered_map>
#include <utility>
#include <vector>

namespace octile::detail {

/// When full, a new entry replaces one that has not been asked for lately. The search for it starts
/// at random: going in order would drop every key of a cycle that is a little too long, each just
/// before its turn.
template <class Key, class Value, class Hash = std::hash<Key>>
class BoundedCache {
 public:
  explicit BoundedCache(size_t capacity) : capacity_(capacity) {}

  /// Calls `make()` if the key is not known.
  template <class Make>
  const Value& get(const Key& key, Make make) {
    if (const auto found = entries_.find(key); found != entries_.end()) {
      found->second.was_used = true;
      return found->second.value;
    }
    Item& added = *entries_.emplace(key, Entry{make()}).first;
    (items_.size() < capacity_ ? items_.emplace_back() : evict()) = &added;
    return added.second.value;
  }

  [[nodiscard]] size_t size() const { return entries_.size(); }

  void clear() {
    entries_.clear();
    items_.clear();
  }

 private:
  struct Entry {
    Value value;
    bool was_used = false;  // since the search for a victim last passed it
  };
  using Item = std::pair<const Key, Entry>;

  /// Returns the place in `items_` that has come free.
  Item*& evict() {
    size_t place = random_() % capacity_;
    while (std::exchange(items_[place]->second.was_used, false)) place = (place + 1) % capacity_;
    entries_.erase(entries_.find(items_[place]->first));
    return items_[place];
  }

  size_t capacity_;
  std::unordered_map<Key, Entry, Hash> entries_;
  std::vector<Item*> items_;
  std::minstd_rand random_;  // NOLINT(bugprone-random-generator-seed): it need not be secret
};

}  // namespace octile::detail
