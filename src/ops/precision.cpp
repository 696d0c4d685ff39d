#include "ops/precision.h"

#include <mutex>
#include <optional>

namespace palmette::ops {
namespace {

using Precision = at::Float32Precision;

Precision onednn_precision() {
  return at::globalContext().float32Precision(at::Float32Backend::MKLDNN, at::Float32Op::MATMUL);
}

void set_onednn_precision(Precision precision) {
  at::globalContext().setFloat32Precision(at::Float32Backend::MKLDNN, at::Float32Op::MATMUL, precision);
}

/// The guards that live in all threads, and the setting that the last of them puts back.
struct PrecisionGuards {
  std::mutex mutex;
  int count = 0;
  std::optional<Precision> replaced;
} precision_guards;

}  // namespace

FullPrecision::FullPrecision() {
  c10::AutogradState::get_tls_state().set_multithreading_enabled(false);
  const std::scoped_lock lock(precision_guards.mutex);
  ++precision_guards.count;
  const Precision wanted = onednn_precision();
  if (wanted != Precision::TF32 && wanted != Precision::BF16) return;
  // NONE inherits a wider setting. Putting that back, where it gives the same, lets the wider one keep its effect.
  set_onednn_precision(Precision::NONE);
  precision_guards.replaced = onednn_precision() == wanted ? Precision::NONE : wanted;
  set_onednn_precision(Precision::IEEE);
}

FullPrecision::~FullPrecision() {
  c10::AutogradState::get_tls_state().set_multithreading_enabled(multithreaded_);
  const std::scoped_lock lock(precision_guards.mutex);
  if (--precision_guards.count > 0 || !precision_guards.replaced) return;
  set_onednn_precision(*precision_guards.replaced);
  precision_guards.replaced.reset();
}

Determinism::Determinism(bool on) : on_(on) {
  if (!on) return;
  ::setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8", /*replace=*/0);
  at::globalContext().setDeterministicAlgorithms(true, /*warn_only=*/false);
}

Determinism::~Determinism() {
  if (on_) at::globalContext().setDeterministicAlgorithms(before_, warned_before_);
}

}  // namespace palmette::ops
