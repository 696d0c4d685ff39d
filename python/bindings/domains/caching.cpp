// Binds the cache policies, for palmette.Cache.
#include <pybind11/functional.h>
#include <pybind11/stl.h>

#include "bindings/domain_bindings.h"
#include "domains/caching/policies/policy.h"

namespace py = pybind11;

namespace palmette {
namespace {

void bind_cache(py::module_& module) {
  py::class_<CacheIndex>(module, "CacheIndex")
      .def(py::init([](int64_t capacity, const std::string& policy, const Settings& settings, uint64_t seed,
                       const std::function<std::vector<uint64_t>()>& advisor) {
        return CacheIndex({capacity, policy, settings, seed, advisor});
      }))
      .def("request",
           [](CacheIndex& index, uint64_t id, int64_t size, double next_use) {
             index.request({id, size, next_use});
             return index.evicted();
           })
      .def("erase", &CacheIndex::erase)
      .def_property_readonly("capacity", &CacheIndex::capacity)
      .def_property_readonly("used", &CacheIndex::used)
      .def_property_readonly("queries", &CacheIndex::queries);
  module.def("takes_predictions", [](const std::string& policy) {
    return caching::policy_kind(policy).foresight != caching::Foresight::kNone;
  });
}

const bool kCachingBound = register_bindings(bind_cache);

}  // namespace
}  // namespace palmette
