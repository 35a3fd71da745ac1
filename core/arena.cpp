#include "flashtape/core/arena.h"

#include <algorithm>

namespace ft::detail {
namespace {

size_t align(size_t bytes, size_t to) { return (bytes + to - 1) / to * to; }

// A small, long-lived block at the foot of a large hole spoils it for the large temporary that left it and
// will want it again (unfused attention's scores, in every layer). So a block passes over a hole that is many
// times its size and a good part of the arena, and goes on top.
bool spoils(size_t hole, size_t block, size_t top) { return hole / 8 > block && hole > top / 16; }

}  // namespace

std::optional<size_t> Arena::allocate(size_t bytes, size_t limit) {
  limit = std::min(limit, pages_->capacity());
  if (bytes > limit) return std::nullopt;
  bytes = align(bytes, kAlignment);
  const auto best = holes_by_size_.lower_bound({bytes, 0});
  const bool fits = best != holes_by_size_.end();
  if ((!fits || spoils(best->first, bytes, top_)) && raise_top(bytes, limit)) return top_ - bytes;
  if (!fits) return std::nullopt;
  const auto [size, offset] = *best;
  remove_hole(offset, size);
  if (size > bytes) add_hole(offset + bytes, size - bytes);
  return offset;
}

void Arena::free(size_t offset, size_t bytes) {
  size_t begin = offset, end = offset + align(bytes, kAlignment);
  if (const auto after = holes_.find(end); after != holes_.end()) {
    end += after->second;
    remove_hole(after->first, after->second);
  }
  if (auto before = holes_.lower_bound(begin); before != holes_.begin()) {
    --before;
    if (before->first + before->second == begin) {
      begin = before->first;
      remove_hole(before->first, before->second);
    }
  }
  if (end == top_) {
    top_ = begin;
  } else {
    add_hole(begin, end - begin);
  }
}

void Arena::trim() { reserved_ = pages_->shrink(reserved_, align(top_, Pages::kGranule)); }

bool Arena::raise_top(size_t bytes, size_t limit) {
  const size_t top = top_ + bytes;
  if (top > limit) return false;
  if (top > reserved_) {
    if (!pages_->grow(reserved_, align(top, Pages::kGranule))) return false;
    reserved_ = align(top, Pages::kGranule);
  }
  top_ = top;
  return true;
}

void Arena::add_hole(size_t offset, size_t bytes) {
  holes_.emplace(offset, bytes);
  holes_by_size_.emplace(bytes, offset);
}

void Arena::remove_hole(size_t offset, size_t bytes) {
  holes_.erase(offset);
  holes_by_size_.erase({bytes, offset});
}

}  // namespace ft::detail
