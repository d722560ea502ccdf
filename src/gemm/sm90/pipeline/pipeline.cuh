// The two rings through which a CTA's roles talk: one of tiles, and one of stages.
//
// Each slot has a `full` and an `empty` barrier, and each role has its own cursor. A cursor's
// parity flips on every lap. Readers wait on `full` with it; writers wait on `empty` with its
// opposite, which on the first lap lets them straight through.
#pragma once

#include "gemm/sm90/pipeline/config.cuh"
#include "sm90/barrier.cuh"

namespace octile::detail {

inline constexpr int kScaleWarps = 2;

OCTILE_DEVICE uint8_t* shared_base() {
  extern __shared__ __align__(kSwizzleBytes) uint8_t shared_bytes[];
  return shared_bytes;
}

OCTILE_DEVICE Header& header() { return *reinterpret_cast<Header*>(shared_base()); }

template <class Stage>
class StageCursor {
 public:
  OCTILE_DEVICE explicit StageCursor(const SharedLayout& layout) : end_(layout.stages_end) {}

  OCTILE_DEVICE Stage* operator->() const {
    return reinterpret_cast<Stage*>(shared_base() + offset_);
  }
  OCTILE_DEVICE Stage& operator*() const { return *operator->(); }
  /// Bytes from `shared_base()`.
  [[nodiscard]] OCTILE_DEVICE uint32_t offset() const { return offset_; }

  OCTILE_DEVICE void advance() {
    offset_ += sizeof(Stage);
    if (offset_ == end_) {
      offset_ = sizeof(Header);
      parity_ ^= 1;
    }
  }

  [[nodiscard]] OCTILE_DEVICE bool is_full() const { return has_passed((*this)->full, parity_); }
  OCTILE_DEVICE void wait_until_full() const { wait((*this)->full, parity_); }
  OCTILE_DEVICE void wait_until_empty() const { wait((*this)->empty, parity_ ^ 1); }

 private:
  uint32_t end_;
  uint32_t offset_ = sizeof(Header);
  uint32_t parity_ = 0;
};

/// The last tile that the feeder sends is one that does not exist.
class TileCursor {
 public:
  /// The tile stays valid until `pop`.
  [[nodiscard]] OCTILE_DEVICE const Tile& front() const {
    wait(slot().full, parity());
    return slot().tile;
  }

  /// The same, for a role that has already waited for it.
  [[nodiscard]] OCTILE_DEVICE const Tile& current() const { return slot().tile; }

  /// Waits for the tile after the front one.
  [[nodiscard]] OCTILE_DEVICE const Tile& second() const {
    TileCursor next = *this;
    next.skip();
    return next.front();
  }

  /// For a role that is a single thread.
  OCTILE_DEVICE void pop() {
    arrive(slot().empty);
    ++position_;
  }

  /// For a role that is a whole warp.
  OCTILE_DEVICE void pop_as_warp() {
    __syncwarp();
    if (lane_index() == 0) arrive(slot().empty);
    ++position_;
  }

  OCTILE_DEVICE void write(const Tile& tile) const {
    wait(slot().empty, parity() ^ 1);
    slot().tile = tile;
    arrive(slot().full);
  }
  OCTILE_DEVICE void skip() { ++position_; }
  /// For the feeder: until every other role is done with the current tile.
  OCTILE_DEVICE void wait_until_popped() const { wait(slot().empty, parity()); }
  [[nodiscard]] OCTILE_DEVICE int position() const { return static_cast<int>(position_); }

 private:
  [[nodiscard]] OCTILE_DEVICE TileSlot& slot() const {
    return header().tiles[position_ % Header::kTileSlots];
  }
  [[nodiscard]] OCTILE_DEVICE uint32_t parity() const { return position_ / Header::kTileSlots % 2; }

  uint32_t position_ = 0;
};

/// Each math warp takes a share of the barriers. One warp's lanes would only take turns, at 50
/// cycles for each.
template <class Config>
OCTILE_DEVICE void init_barriers(const GemmParams& params, int warp) {
  constexpr int kLoaders = Config::Loader::kArrivals + kScaleWarps;
  const int stage_count = Config::shared(params).stages;
  const int readers = Config::kMathWarps * Config::plan(params).cluster.sharers();
  auto* stages = reinterpret_cast<typename Config::Stage*>(&header() + 1);
  if (elect_one()) {
    init(header().inbox_full[warp], 1);
#pragma unroll 1
    for (int slot = warp; slot < Header::kTileSlots; slot += Config::kMathWarps) {
      init(header().tiles[slot].full, 1);
      init(header().tiles[slot].empty, Config::kMathWarps + kLoaders);
    }
#pragma unroll 1
    for (int stage = warp; stage < stage_count; stage += Config::kMathWarps) {
      init(stages[stage].full, kLoaders);
      init(stages[stage].empty, readers);
    }
    if (Config::kFeederCanStore && warp == 1) init(header().output_slots_empty, 1);
    // Without routing, the feeder is writing the first tile, and `publish_header` covers that.
    if (warp == 0 && !Config::groups(params).is_routed()) arrive(header().tiles[0].full);
    fence_barrier_inits();
  }
  __syncwarp();
}

/// Every warp calls this once, in the same place, before it uses what another warp has set up.
OCTILE_DEVICE void publish_header() {
  if (is_in_cluster()) cluster_arrive();
  __syncthreads();
}
/// And this, before it signals another CTA or exits.
OCTILE_DEVICE void wait_for_cluster_headers() {
  if (is_in_cluster()) cluster_wait();
}

}  // namespace octile::detail
