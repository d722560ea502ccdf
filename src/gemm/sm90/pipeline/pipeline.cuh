// The two rings through which a CTA's roles talk: one of tiles, and one of stages.
//
// Each slot has a `full` and an `empty` barrier, and each role has its own cursor. A cursor's
// parity flips on every lap. Readers wait on `full` with it; writers wait on `empty` with its
// opposite, which on the first lap lets them straight through.
#pragma once

#include <cuda/std/type_traits>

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

/// A TileCursor for a CTA whose place in the grid gives its only tile.
class OnlyTile {
 public:
  OCTILE_DEVICE explicit OnlyTile(const Tile& tile) : tile_(tile) { tile_.is_last = true; }

  [[nodiscard]] OCTILE_DEVICE const Tile& front() const { return tile_; }
  [[nodiscard]] OCTILE_DEVICE const Tile& current() const { return tile_; }
  [[nodiscard]] OCTILE_DEVICE static Tile second() { return {}; }
  [[nodiscard]] OCTILE_DEVICE static int position() { return 0; }
  OCTILE_DEVICE static void pop() {}
  OCTILE_DEVICE static void pop_as_warp() {}

 private:
  Tile tile_;
};

template <class Config>
OCTILE_DEVICE auto tiles_of(const GemmParams& params) {
  if constexpr (Config::kHasOneTile) {
    const Place place{static_cast<int>(blockIdx.x), static_cast<int>(blockIdx.y),
                      static_cast<int>(blockIdx.z)};
    return OnlyTile(params.first_round.tile_at(tiling_of<Config>(params), 0, place));
  } else {
    return TileCursor();
  }
}

template <class Config>
using Tiles = cuda::std::conditional_t<Config::kHasOneTile, OnlyTile, TileCursor>;

}  // namespace octile::detail
