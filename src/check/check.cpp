#include "check/check.h"

#include <ATen/Parallel.h>
#include <c10/util/ScopeExit.h>
#include <c10/util/tempfile.h>

#include "core/device.h"
#include "ops/device.h"
#include "ops/device_module.h"
#include "ops/replayed.h"
#include "ops/twins.h"
#include "palmette/core/error.h"

namespace palmette::check {
namespace {

std::map<std::string, JobCheck>& job_checks() {
  static std::map<std::string, JobCheck> instance;
  return instance;
}

/// The mean time of a form, over about a tenth of a second.
double seconds_of(const ops::Twins::Form& form, c10::Device device) {
  for (int calls = 1;; calls *= 4) {
    ops::synchronize(device);
    const Stopwatch clock;
    for (int i = 0; i < calls; ++i) std::ignore = ops::results_of(form);
    ops::synchronize(device);
    if (clock.seconds() > 0.03) return clock.seconds() / calls;
  }
}

double compare(const ops::TunedOperation& operation, c10::Device device, bool quick, Comparison& row) {
  const ops::TrustedKernels trusted;  // A kernel that is wrong would otherwise be left out, and its twin compared.
  const double error = ops::disagreement(operation.prepare(device, ops::Extent::kSmall));
  if (quick) return error;
  const ops::Twins large = operation.prepare(device, ops::Extent::kLarge);
  const double large_error = ops::disagreement(large);
  row.seconds = seconds_of(large.tuned, device);
  row.reference_seconds = seconds_of(large.twin, device);
  return std::max(error, large_error);
}

double compare(const JobCheck& job, const std::string& device, const fs::path& folder, Comparison& row) {
  const auto timed = [&](const std::string& where, std::optional<double>& seconds) {
    fs::remove_all(folder / "output");
    const Stopwatch clock;
    std::vector<double> values = job.run(where, folder, folder / "output");
    seconds = clock.seconds();
    return values;
  };
  job.prepare(folder);
  const int64_t replays = ops::Replayed::replays();
  const std::vector<double> found = timed(device, row.seconds);
  if (job.replays && ops::captures_graphs(c10::Device(device)) && ops::Replayed::replays() == replays)
    throw RunError("no graph was replayed");
  const auto restore = c10::make_scope_exit([threads = at::get_num_threads()] { at::set_num_threads(threads); });
  at::set_num_threads(1);
  const std::vector<double> expected = timed("cpu", row.reference_seconds);
  double worst = found.size() == expected.size() ? 0 : INFINITY;
  for (size_t i = 0; i < found.size() && std::isfinite(worst); ++i) {
    const double error = std::abs(found[i] - expected[i]) / std::max(std::abs(expected[i]), 1e-30);
    worst = error <= worst ? worst : error;  // It keeps NaN.
  }
  return worst;
}

/// Runs a comparison, which returns its error. One that throws has failed, and the others go on.
Comparison judged(Comparison row, const std::function<double(Comparison&)>& run) {
  try {
    if (const double error = run(row); std::isfinite(error)) row.error = error;
  } catch (const c10::Error& error) {
    row.failure = error.what_without_backtrace();
  } catch (const std::exception& error) {
    row.failure = error.what();
  }
  row.passed = row.error && *row.error <= row.tolerance;
  return row;
}

}  // namespace

bool register_job_check(JobCheck check) {
  const std::string name = check.name;
  job_checks()[name] = std::move(check);
  return true;
}

CheckResult run_checks(const CheckOptions& options, const EventSink& sink) {
  const Stopwatch clock;
  const CurrentDevice current(options.device);
  const c10::Device device = current.device;
  const bool host = ops::traits_of(device).main_memory;
  CheckResult result{.device = device.str(), .own_kernels = host || ops::module_of(device) != nullptr};
  if (!result.own_kernels)
    emit(sink, Event::Kind::kWarning,
         "this Palmette was built without nvcc, so it has no kernels or graphs for the device");
  if (const ops::DeviceModule* module = ops::module_of(device); module != nullptr && module->make_backend == nullptr)
    emit(sink, Event::Kind::kWarning, "this Palmette was built without NCCL, so it has no collectives to check");
  Progress progress(sink, "checking", static_cast<double>(ops::tuned_operations().size() + job_checks().size()));
  for (const ops::TunedOperation& operation : ops::tuned_operations()) {
    if (host ? operation.on_cpu : operation.on_devices && (result.own_kernels || !operation.kernel)) {
      result.checks.push_back(judged({.name = operation.name, .kind = "operation", .tolerance = operation.tolerance},
                                     [&](Comparison& row) { return compare(operation, device, options.quick, row); }));
    }
    progress.advance();
  }
  const c10::TempDir scratch = c10::make_tempdir("palmette-check-");
  const auto clean = c10::make_scope_exit([&] { fs::remove_all(scratch.name); });
  for (const JobCheck& job : job_checks() | std::views::values) {
    if (job.suits(result.device)) {
      result.checks.push_back(judged({.name = job.name, .kind = "job", .tolerance = job.tolerance},
                                     [&](Comparison& row) { return compare(job, result.device, scratch.name, row); }));
    }
    progress.advance();
  }
  result.passed = std::ranges::count(result.checks, true, &Comparison::passed);
  result.failed = std::ssize(result.checks) - result.passed;
  result.seconds = clock.seconds();
  return result;
}

}  // namespace palmette::check
