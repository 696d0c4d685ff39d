// What domains add to the extension module besides their verbs. Each has one file for that, domains/NAME.cpp.
#pragma once

#include <pybind11/pybind11.h>

#include <vector>

namespace palmette {

using Binder = void (*)(pybind11::module_&);

inline std::vector<Binder>& domain_bindings() {
  static std::vector<Binder> all;
  return all;
}

/// Returns true, so that it can initialise a constant.
inline bool register_bindings(Binder binder) {
  domain_bindings().push_back(binder);
  return true;
}

}  // namespace palmette
