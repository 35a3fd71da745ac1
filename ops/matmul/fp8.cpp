#include "flashtape/ops/matmul/fp8.h"

#include <map>

#include "flashtape/autograd/observer.h"
#include "flashtape/core/gpu.h"
#include "flashtape/core/storage.h"
#include "flashtape/ops/activation/formulas.h"
#include "flashtape/ops/matmul/fp8_kernels.h"

namespace ft {

using namespace detail;

namespace {

thread_local Fp8Products* innermost = nullptr;

constexpr DType kBytes = DType::boolean;  // No dtype stands for FP8, as no op computes with it.

uint8_t* bytes_of(const Tensor& x) { return x.defined() ? static_cast<uint8_t*>(x.mutable_raw()) : nullptr; }

template <class F>
void dispatch_format(Fp8Format format, const F& f) {
  format == Fp8Format::e4m3 ? f.template operator()<Fp8Format::e4m3>()
                            : f.template operator()<Fp8Format::e5m2>();
}

// On the CPU, the f32 values of one of a factor's layouts, given with its rows contiguous.
Tensor decoded(const Tensor& codes, const Factor& factor) {
  Tensor values = Tensor::empty(codes.shape());
  if (dry_run()) return values;
  const auto* from = static_cast<const uint8_t*>(codes.raw());
  const auto scale = static_cast<float>(factor.scale.item());
  dispatch_format(factor.format, [&]<Fp8Format kFormat>() {
    std::transform(from, from + codes.numel(), values.mutable_data<float>(),
                   [&](uint8_t code) { return Fp8<kFormat>::decode(code) * scale; });
  });
  return values;
}

void imitate_on_cpu(const Factor& a, const Factor& b, const GradTarget& c, const GemmExtras& extras) {
  const auto widened = [](const Tensor& x) { return x.defined() ? x.to(DType::f32) : x; };
  const Tensor sums = Tensor::empty(c.tensor.shape());
  gemm(decoded(a.by_rows, a), transposed(decoded(transposed(b.by_columns), b)), {sums},
       {extras.scale, widened(extras.bias), widened(extras.residual)});
  c.put(sums);
}

void multiply_on_gpu(const Factor& a, const Factor& b, const GradTarget& c, const GemmExtras& extras) {
  const auto corner = [](const Tensor& x) { return x.select(1, 0).select(0, 0); };
  const auto made_dense = [](const Tensor& x) { return x.defined() ? dense(x) : x; };
  const auto address = [](const Tensor& x) { return x.defined() ? x.raw() : nullptr; };
  const Tensor bias = made_dense(extras.bias), residual = made_dense(extras.residual);
  const int64_t depth = a.by_rows.dim(1);
  count_flops(2 * static_cast<double>(c.tensor.numel()) * static_cast<double>(depth));
  const std::array operands{corner(c.tensor), corner(a.by_rows), corner(b.by_columns)};
  run(Device::cuda, Gemm{.batch = Walk({}, operands),
                         .m = c.tensor.dim(0),
                         .n = c.tensor.dim(1),
                         .k = depth,
                         .a = {.transposed = false, .leading = depth},
                         .b = {.transposed = true, .leading = depth},
                         .in = kBytes,
                         .out = c.tensor.dtype(),
                         .scale = extras.scale,
                         .accumulate = c.accumulate,
                         .bias = address(bias),
                         .residual = address(residual),
                         .gelu = nullptr,
                         .workspace = Tensor::empty({Gemm::kGpuWorkspaceBytes}, kBytes, Device::cuda),
                         .fp8 = Gemm::Fp8Inputs{a.format, b.format, a.scale.data<float>(),
                                                b.scale.data<float>(), extras.is_forward}});
}

}  // namespace

Fp8Products::Fp8Products(int least_width) : least_width_(least_width), outer_(innermost) {
  require(least_width >= 0, "FP8: the least width cannot be negative, got ", least_width);
  innermost = this;
}

Fp8Products::~Fp8Products() { innermost = outer_; }

std::vector<std::string> Fp8Products::taken_from(const Parameters& parameters) const {
  std::vector<std::string> names;
  for (const Parameters::Entry& entry : parameters.entries()) {
    if (taken_.contains(entry.var.origin().leaf)) names.push_back(entry.name);
  }
  return names;
}

bool Fp8Products::takes(const Var& weight, bool at_any_width) {
  if (innermost == nullptr || weight.rank() != 2 || weight.dtype() != DType::bf16) return false;
  const int64_t width = std::min(weight.dim(0), weight.dim(1));
  if (weight.dim(0) % 16 != 0 || weight.dim(1) % 16 != 0 || width == 0) return false;
  if (!at_any_width && width < innermost->least_width_) return false;
  if (weight.device() == Device::cuda) {
    require(gpu::target().capability >= 89, "FP8 needs a GPU of compute capability 8.9 (Ada) or later, not ",
            gpu::target().name);
  }
  return true;
}

struct detail::RoundedWeight {
  std::weak_ptr<Storage> storage;
  uint64_t version;
  Factor factor;
};

Factor Fp8Products::rounded(const Var& weight, bool by_columns) {
  const auto round = [&] { return make_factor(weight.value(), {.fp8 = true, .by_columns = by_columns}); };
  if (weight.origin().leaf == nullptr) return round();
  const std::shared_ptr<Storage>& storage = weight.value().storage();
  std::shared_ptr<RoundedWeight>& kept = innermost->taken_[weight.origin().leaf];
  const bool is_current = kept && kept->storage.lock() == storage && kept->version == storage->version;
  if (!is_current || (by_columns && !kept->factor.by_columns.defined()))
    kept = std::make_shared<RoundedWeight>(RoundedWeight{storage, storage->version, round()});
  return kept->factor;
}

Factor detail::round_to_fp8(const Tensor& x, const FactorOptions& options) {
  const Device device = x.device();
  const int64_t rows = x.dim(0), padded_rows = round_up(rows, 16), columns = x.dim(1);
  Tensor largest = options.largest;
  if (!largest.defined()) {
    largest = Tensor::zeros({}, DType::f32, device);
    run(device, LargestMagnitude{x.data<BFloat16>(), x.numel(), largest.mutable_data<float>()});
  }
  Factor result{
      options.by_rows ? Tensor::empty(x.shape(), kBytes, device) : Tensor(),
      options.by_columns ? transposed(Tensor::empty({columns, padded_rows}, kBytes, device)) : Tensor(),
      Tensor::like(largest), options.format};
  dispatch_format(options.format, [&]<Fp8Format kFormat>() {
    const RoundToFp8<kFormat> formula{
        rows,
        padded_rows,
        columns,
        x.data<BFloat16>(),
        largest.data<float>(),
        options.row_factors.defined() ? options.row_factors.data<float>() : nullptr,
        bytes_of(result.by_rows),
        bytes_of(result.by_columns),
        result.scale.mutable_data<float>()};
    run(device, Each<RoundToFp8<kFormat>>{formula.items(), formula});
  });
  return result;
}

void detail::multiply_in_fp8(const Factor& a, const Factor& b, const GradTarget& c,
                             const GemmExtras& extras) {
  if (c.tensor.numel() == 0) return;
  if (a.by_rows.dim(1) == 0) return c.put(Tensor::zeros({}, c.tensor.dtype(), c.tensor.device()));
  c.tensor.device() == Device::cpu ? imitate_on_cpu(a, b, c, extras) : multiply_on_gpu(a, b, c, extras);
  if (extras.gelu.defined()) map_into(extras.gelu, Activation<Gelu>(), c.tensor);
}

std::string detail::describe_fp8(const std::vector<std::string>& weights) {
  if (weights.empty())
    return "FP8 took no layer: a weight's two sizes must be multiples of 16 and at least --fp8-width, and no "
           "adapter may be folded into it";
  std::map<std::string, std::vector<std::string>> by_role;
  for (const std::string& name : weights) {
    const bool is_in_block = name.starts_with("block") && name.find('.') != std::string::npos;
    by_role[is_in_block ? name.substr(name.find('.') + 1) : name].push_back(name);
  }
  std::string list;
  for (const auto& [role, names] : by_role)
    list += join(list.empty() ? "" : ", ",
                 names.size() == 1 ? names[0] : join(role, " in ", names.size(), " blocks"));
  return "FP8 took the products with " + list;
}

}  // namespace ft
