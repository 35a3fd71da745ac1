#include "flashtape/ops/reduce/sum.cuh"

namespace ft::detail {

FT_INSTANTIATE_FOR_GPU(PartialSums, PlainTerm);

}  // namespace ft::detail
