// palmette_hooks: the library's internals, for the tests and benchmarks that compare them with PyTorch. It is not
// installed.
#include "bindings/domain_bindings.h"
#include "bindings/errors.h"
#include "hooks/hooks.h"

PYBIND11_MODULE(palmette_hooks, module) {
  pybind11::module_::import("palmette");  // It loads torch, and registers the types that both modules take.
  pybind11::register_local_exception_translator(palmette::translate_input_error);
  palmette::hooks::bind_collectives(module);
  palmette::hooks::bind_kernels(module);
  palmette::hooks::bind_optim(module);
  for (const palmette::Binder bind : palmette::domain_bindings()) bind(module);
}
