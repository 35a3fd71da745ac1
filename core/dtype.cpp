#include "flashtape/core/dtype.h"

#include <array>

#include "flashtape/core/error.h"

namespace ft {
namespace {

struct Traits {
  std::string_view name;
  size_t size;
  bool floating;
};

// In the order of DType.
constexpr std::array<Traits, 6> kTraits{{{"f32", 4, true},
                                         {"bf16", 2, true},
                                         {"f16", 2, true},
                                         {"f64", 8, true},
                                         {"i32", 4, false},
                                         {"bool", 1, false}}};

const Traits& traits(DType dtype) { return kTraits[static_cast<size_t>(dtype)]; }

}  // namespace

size_t size_of(DType dtype) { return traits(dtype).size; }
bool is_floating(DType dtype) { return traits(dtype).floating; }
std::string_view name_of(DType dtype) { return traits(dtype).name; }
std::ostream& operator<<(std::ostream& out, DType dtype) { return out << name_of(dtype); }

DType parse_dtype(std::string_view name) {
  for (size_t i = 0; i < kTraits.size(); ++i) {
    if (kTraits[i].name == name) return static_cast<DType>(i);
  }
  fail("unknown dtype '", name, "': expected f32, bf16, f16, f64, i32 or bool");
}

}  // namespace ft
