#include "command.h"

#include <ATen/Parallel.h>
#include <malloc.h>

#include <csignal>

#include "arguments.h"
#include "console.h"
#include "core/require.h"
#include "distributed/comm/launch.h"
#include "distributed/comm/mpi_ranks.h"
#include "ranks.h"

namespace palmette::cli {
namespace {

/// Sets this process up as one of the ranks that a launcher has started, or as the only one, and joins them.
std::shared_ptr<distributed::Transport> join_ranks(const Arguments& arguments) {
  const bool alone = arguments.ranks == 1;  // Also under a launcher, whose tasks may be separate runs.
  const int launched = alone ? 1 : distributed::launched_size();
  require(arguments.ranks.value_or(launched) == launched, "--ranks is {}, but the launcher has started {}",
          arguments.ranks.value_or(0), launched);
  if (distributed::launched_size() > 1) settle_as_rank(arguments.threads.has_value());
  ::mallopt(M_TRIM_THRESHOLD, INT32_MAX);  // Each step frees all that the next needs.
  std::signal(SIGPIPE, SIG_IGN);
  return alone ? distributed::solo() : distributed::launched_ranks();
}

/// Returns what is to be printed, and whether that tells of a failure.
std::pair<std::string, bool> run_verb(const Arguments& arguments, Console& console) {
  console.quiet = arguments.quiet;
  console.streams = !arguments.json;
  if (arguments.threads) at::set_num_threads(*arguments.threads);
  const verbs::Outcome outcome =
      arguments.verb->run({.values = arguments.values,
                           .sink = [&](const Event& event) { console.show(event); },
                           .streams = console.streams,
                           .ranks = arguments.verb->on_ranks ? join_ranks(arguments) : nullptr});
  if (!distributed::speaks_for_ranks()) return {"", outcome.failed};
  return {arguments.json ? verbs::json_text(outcome.json) : printable(outcome.summary), outcome.failed};
}

}  // namespace

int run_command(int count, char** words) {
  Console console;
  std::string after_stop;
  const auto say = [&](const char* label, const std::string& text) {
    if (distributed::speaks_for_ranks()) console.say(label, text);
  };
  try {
    const std::optional<Arguments> arguments = parse_arguments(count, words);
    if (!arguments) return 0;
    if (const int ranks = arguments->ranks.value_or(1); ranks > 1 && distributed::launched_size() == 1)
      return launch_ranks(ranks, count, words);
    after_stop = arguments->verb->after_stop;
    const auto [result, failed] = run_verb(*arguments, console);
    console.clear();
    fmt::print("{}", result);
    return std::fflush(stdout) == 0 && std::ferror(stdout) == 0 && !failed ? 0 : 1;
  } catch (const InputError& error) {
    say("error", error.what());
    return 2;
  } catch (const Interrupted& stop) {
    say("stopped", after_stop);
    return 128 + stop.signal;
  } catch (const c10::OutOfMemoryError& error) {
    say("error",
        std::string(error.what_without_backtrace()) +
            "\nIn training, lower train.micro_batch, task.points or the model's size, or take an optimizer "
            "with less state. Otherwise lower whichever of --window, --batch, --tokens and --grid the verb has.");
  } catch (const c10::Error& error) {
    say("error", error.what_without_backtrace());
  } catch (const std::exception& error) {
    say("error", error.what());
  }
  return 1;
}

}  // namespace palmette::cli
