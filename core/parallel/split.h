// Split, which says how a tensor is divided among the ranks of a group.
#pragma once

#include "flashtape/core/parallel/group.h"

namespace ft {

// Dimension `dim` of the whole tensor consists of `sections`, such as the rows for q, for k and for v. Each
// rank holds an equal, consecutive part of every section. By default, a Split leaves the tensor whole.
struct Split {
  Group group{};
  int dim = 0;
  std::vector<int64_t> sections{};  // their sizes in the whole tensor

  bool is_whole() const { return group.size() == 1; }
  Shape whole_shape(const Shape& share) const;
  // Returns this rank's share, on the same device.
  Tensor share_of(const Tensor& whole) const;
  // Returns the whole tensor, on the CPU. Every rank of the group must call it. If the tensor is not split,
  // this and share_of() return their argument.
  Tensor whole_of(const Tensor& share) const;
  // Fills `share` through a function that can fill only a whole tensor, such as one that reads a file.
  void fill_share(const Tensor& share, const std::function<void(const Tensor& whole)>& fill) const;
};

namespace detail {
// For messages: "1, 2, 3, 6" for 6.
std::string list_divisors(int64_t number);
}  // namespace detail

}  // namespace ft
