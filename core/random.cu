#include "flashtape/core/each.cuh"
#include "flashtape/core/philox.h"

namespace ft::detail {

template void Each<DrawNormal>::cuda() const;
template void Each<DrawUniform>::cuda() const;
template void Each<DrawInteger>::cuda() const;

}  // namespace ft::detail
