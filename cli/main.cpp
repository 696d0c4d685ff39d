#include <ATen/Parallel.h>
#include <fmt/format.h>
#include <malloc.h>

#include <cstdlib>

#include "arguments.h"
#include "console.h"
#include "palmette/core/error.h"
#include "results.h"

namespace palmette::cli {
namespace {

/// Tensors of the same sizes come and go all the time. By default each would be mapped and faulted in afresh.
void tune_allocator() {
  ::mallopt(M_MMAP_THRESHOLD, 32 << 20);
  ::mallopt(M_TRIM_THRESHOLD, 128 << 20);
  ::setenv("THP_MEM_ALLOC_ENABLE", "1", /*replace=*/0);  // LibTorch then asks for huge pages.
}

std::string run(const Arguments& arguments, Console& console) {
  console.quiet = arguments.quiet;
  if (arguments.threads) at::set_num_threads(*arguments.threads);
  const EventSink sink = [&](const Event& event) { console.show(event); };
  if (arguments.verb == "prune")
    return format_pruning(prune_model(arguments.prune, sink), arguments.prune.output, arguments.json);
  if (arguments.verb == "eval") return format_evaluation(evaluate(arguments.evaluate, sink), arguments.json);
  return format_methods(arguments.method, arguments.json);
}

int run_and_report(int count, char** words) {
  Console console;
  bool resumable = false;
  try {
    const std::optional<Arguments> arguments = parse_arguments(count, words);
    if (!arguments) return 0;
    resumable = arguments->verb == "prune";
    const std::string result = run(*arguments, console);
    console.clear();
    fmt::print("{}", printable(result));
    return std::fflush(stdout) == 0 ? 0 : 1;
  } catch (const InputError& error) {
    console.say("error", error.what());
    return 2;
  } catch (const Interrupted& stop) {
    console.say("stopped",
                resumable ? "run the same command again to go on from the last finished block" : "no result");
    return 128 + stop.signal;
  } catch (const c10::Error& error) {
    console.say("error", error.what_without_backtrace());
  } catch (const std::exception& error) {
    console.say("error", error.what());
  }
  return 1;
}

}  // namespace
}  // namespace palmette::cli

int main(int count, char** words) {
  palmette::cli::tune_allocator();
  palmette::cli::catch_signals();
  return palmette::cli::run_and_report(count, words);
}
