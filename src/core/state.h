#pragma once

#include <ATen/core/Tensor.h>

#include <map>
#include <string>

namespace palmette {

/// State by name, "<parameter>.<slot>". The tensors are the live ones: copying into them restores the state.
using NamedState = std::map<std::string, at::Tensor>;

}  // namespace palmette
