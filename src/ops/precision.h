#pragma once

#include <ATen/Context.h>
#include <c10/core/AutogradState.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

namespace palmette::ops {

/// A guard under which ATen multiplies in the type of the factors, whatever autocast or torch's matmul precision says.
/// Gram matrices, factorisations and orthogonalisation magnify the rounding of TF32 or bfloat16 beyond use.
/// It covers its own thread, where backward passes then run too. oneDNN has only one setting for the whole process.
class FullPrecision {
 public:
  FullPrecision();
  FullPrecision(const FullPrecision&) = delete;
  FullPrecision& operator=(const FullPrecision&) = delete;
  ~FullPrecision();

 private:
  c10::impl::ExcludeDispatchKeyGuard no_autocast_{c10::autocast_dispatch_keyset};
  at::NoTF32Guard no_tf32_;
  bool multithreaded_ = c10::AutogradState::get_tls_state().get_multithreading_enabled();
};

/// A guard under which, if it is `on`, ATen takes only deterministic algorithms, and refuses an operation that has
/// none. The setting is that of the whole process.
class Determinism {
 public:
  explicit Determinism(bool on);
  Determinism(const Determinism&) = delete;
  Determinism& operator=(const Determinism&) = delete;
  ~Determinism();

 private:
  bool on_;
  bool before_ = at::globalContext().deterministicAlgorithms();
  bool warned_before_ = at::globalContext().deterministicAlgorithmsWarnOnly();
};

}  // namespace palmette::ops
