#include "flashtape/core/each.cuh"
#include "flashtape/core/map.cuh"
#include "flashtape/core/tensor_fill.h"

namespace ft::detail {
namespace {

template <class Out, class In, class Formula, class Inputs>
void map_any_type(const Walk& walk, const Formula& formula, Inputs inputs) {
  if constexpr (!std::is_same_v<Out, double> && !std::is_same_v<In, double>) {
    walk.aligned ? map_on_gpu<Out, In, 8>(walk, formula, inputs)
                 : map_on_gpu<Out, In, 1>(walk, formula, inputs);
  }
}

}  // namespace

void Fill::cuda() const {
  dispatch(dtype, [&]<class T>() { map_any_type<T, T>(walk, Constant{value}, std::index_sequence<>()); });
}

void Convert::cuda() const {
  dispatch(to, [&]<class To>() {
    dispatch(from, [&]<class From>() { map_any_type<To, From>(walk, Identity(), std::index_sequence<0>()); });
  });
}

template void Map<Sum, 2>::cuda() const;
template void Each<Count>::cuda() const;

}  // namespace ft::detail
