#include "flashtape/ops/loss/sampled.h"

#include <numbers>
#include <numeric>

#include "flashtape/ops/embedding/embedding.h"
#include "flashtape/ops/loss/formulas.h"
#include "flashtape/ops/loss/loss.h"

namespace ft {

using namespace detail;

namespace {

// The distinct targets, in the order of their first use.
std::vector<int32_t> classes_among(const Tensor& targets, int64_t classes) {
  std::vector<uint8_t> is_listed(classes);
  std::vector<int32_t> listed;
  for (const int32_t target : targets.to_vector<int32_t>()) {
    if (target >= classes) fail("sampled softmax: target ", target, " is not one of ", classes, " classes");
    if (target >= 0 && std::exchange(is_listed[target], 1) == 0) listed.push_back(target);
  }
  return listed;
}

}  // namespace

int64_t ClassSample::distinct(const Tensor& targets, int64_t classes) {
  return std::ssize(classes_among(targets, classes));
}

// The others are a stretch of one cycle through all classes. Its stride, the golden section, spreads any
// stretch evenly over common and rare tokens. The stretches of consecutive steps start that same section
// apart.
ClassSample ClassSample::choose(const Tensor& targets, int64_t classes, int64_t size, int64_t step) {
  std::vector<int32_t> ids = classes_among(targets, classes);
  const int64_t needed = std::ssize(ids);
  require(needed < size && size <= classes, "sampled softmax: a sample of ", size, " of ", classes,
          " classes cannot hold ", needed, " distinct targets and others");
  std::vector<int32_t> places(classes, static_cast<int32_t>(size));
  for (int32_t place = 0; place < needed; ++place) places[ids[place]] = place;

  auto stride = static_cast<int64_t>(static_cast<double>(classes) / std::numbers::phi);
  while (std::gcd(stride, classes) != 1) ++stride;
  for (int64_t id = step % classes * stride % classes * stride; std::ssize(ids) < size; id += stride) {
    id %= classes;
    if (places[id] != size) continue;
    places[id] = static_cast<int32_t>(ids.size());
    ids.push_back(static_cast<int32_t>(id));
  }
  return {Tensor::from(ids), Tensor::from(places)};
}

Var sampled_cross_entropy(const Var& x, const Var& weight, const Tensor& targets, const ClassSample& sample,
                          double softcap) {
  require(targets.defined() && targets.dtype() == DType::i32 && sample.places.defined(),
          "sampled_cross_entropy: expected i32 targets and a sample, got ", targets, " and ", sample.places);
  const Device device = x.device();
  const Tensor classes = targets.to(device).contiguous(), table = sample.places.to(device).contiguous();
  const Tensor places = Tensor::like(classes);
  const RenumberTargets formula{IndexCheck("cross_entropy: target", table.numel(), device),
                                classes.data<int32_t>(), table.data<int32_t>(),
                                places.mutable_data<int32_t>()};
  run(device, Each<RenumberTargets>{places.numel(), formula});
  IndexCheck::finish();
  return linear_cross_entropy(x, embedding(weight, sample.ids), places, {}, softcap);
}

}  // namespace ft
