// `palmette check`: whether this build gives right results on a device, and how fast.
#pragma once

#include <optional>

#include "core/file.h"
#include "core/progress.h"

namespace palmette::check {

/// A brief run of one of a domain's jobs, on inputs that it makes.
struct JobCheck {
  std::string name;
  double tolerance;  ///< Of each result, as a share of the CPU's.
  /// Returns numbers that the device should not change. It may read `inputs`, and write to `output`, which is free.
  std::function<std::vector<double>(const std::string& device, const fs::path& inputs, const fs::path& output)> run;
  /// Adds what it reads to a folder that all the checks share, unless another has.
  std::function<void(const fs::path& inputs)> prepare = [](const fs::path&) {};
  bool replays = false;  ///< On a device that captures graphs, it fails unless it has replayed one.
  /// Whether a device has anything for it to check.
  std::function<bool(const std::string& device)> suits = [](const std::string&) { return true; };
};

/// Called from the initialiser of a constant. Returns true.
bool register_job_check(JobCheck check);

struct CheckOptions {
  std::string device = "cpu";
  bool quick = false;  ///< Leave out the large shapes, and with them the speeds of the operations.
};

/// One operation beside its twin, or one job beside the same on one core of the CPU.
struct Comparison {
  std::string name;
  std::string kind;  ///< "operation" or "job".
  bool passed = false;
  std::optional<double> error;  ///< Relative. There is none if it failed to run, or was not finite.
  double tolerance = 0;
  std::optional<double> seconds, reference_seconds;
  std::string failure;  ///< What it threw.
};

struct CheckResult {
  std::string device;
  bool own_kernels = false;  ///< If not, the device runs ATen's operations alone.
  int64_t passed = 0, failed = 0;
  std::vector<Comparison> checks;
  double seconds = 0;
};

CheckResult run_checks(const CheckOptions& options, const EventSink& sink);

}  // namespace palmette::check
