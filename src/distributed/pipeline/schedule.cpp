#include "distributed/pipeline/schedule.h"

#include <deque>
#include <map>
#include <sstream>

#include "core/require.h"
#include "core/text.h"
#include "distributed/pipeline/simulator.h"

namespace palmette::distributed {
namespace {

using Kind = Action::Kind;

constexpr std::string_view kLetters = "FBIW";
constexpr int kMostInLists = 100'000;

/// Groups of micro-batches, each through all of the rank's stages before the next.
Actions in_groups(const ScheduleShape& shape, int rank, Kind kind, int group, int first = 0, int end = INT32_MAX) {
  Actions all;
  end = std::min(end, shape.micro_batches);
  for (; first < end; first += group) {
    for (int i = 0; i < shape.chunks; ++i) {
      const int stage = rank + shape.ranks * (kind == Kind::kForward ? i : shape.chunks - 1 - i);
      for (int micro = first; micro < std::min(end, first + group); ++micro) all.push_back({kind, stage, micro});
    }
  }
  return all;
}

int unit_of(const ScheduleShape& shape) { return std::min(shape.micro_batches, shape.full_unit()); }

/// A unit goes through one stage after another, so that each is fetched once for each direction. In the rank's last
/// stage the two directions take turns.
Actions in_units(const ScheduleShape& shape, int rank) {
  Actions all;
  for (int first = 0, unit = unit_of(shape); first < shape.micro_batches; first += unit) {
    const Actions forwards = in_groups(shape, rank, Kind::kForward, unit, first, first + unit);
    const int count = std::min(unit, shape.micro_batches - first);
    const int ahead = (shape.chunks - 1) * count + std::min(count, shape.ranks - 1 - rank);
    std::ranges::copy(alternating(forwards, in_groups(shape, rank, Kind::kBackward, unit, first, first + unit), ahead),
                      std::back_inserter(all));
  }
  return all;
}

Actions whole_passes(const ScheduleShape& shape, int rank) {
  if (shape.traits().sharded) return in_units(shape, rank);
  const int after = shape.ranks - 1 - rank, group = shape.traits().forwards_first ? shape.micro_batches : shape.ranks;
  const int ahead = shape.chunks == 1 ? after : 2 * after + (shape.chunks - 1) * shape.ranks;
  return alternating(in_groups(shape, rank, Kind::kForward, group), in_groups(shape, rank, Kind::kBackward, group),
                     shape.traits().forwards_first ? shape.chunks * shape.micro_batches : ahead);
}

/// Splits each backward pass but the first stage's, for which nobody waits. A weight gradient then runs where its rank
/// would be idle if every action took one tick, or when more than `most_waiting(rank)` of them wait.
void defer_weight_gradients(Schedule& schedule, const std::function<size_t(size_t)>& most_waiting) {
  const size_t ranks = schedule.lists.size();
  // The tick from which each stage has its input, and its output's gradient.
  std::vector forward(schedule.stages + 1, std::vector(schedule.micro_batches, INT32_MAX)), backward = forward;
  std::ranges::fill(forward[0], 0);
  std::vector<Actions> lists(ranks);
  std::vector<std::deque<Action>> waiting(ranks);
  std::vector<size_t> next(ranks);
  std::vector<int> busy_until(ranks);
  for (int tick = 0, unfinished = 1; unfinished > 0; ++tick) {
    unfinished = 0;
    for (size_t rank = 0; rank < ranks; ++rank) {
      const bool more = next[rank] < schedule.lists[rank].size();
      unfinished += more || !waiting[rank].empty() ? 1 : 0;
      if (busy_until[rank] > tick) continue;
      Action action = more ? schedule.lists[rank][next[rank]] : Action{};
      const bool ready =
          more && (action.kind == Kind::kForward ? forward : backward)[action.stage][action.micro] <= tick;
      if (!waiting[rank].empty() && (!ready || waiting[rank].size() > most_waiting(rank))) {
        lists[rank].push_back(waiting[rank].front());
        waiting[rank].pop_front();
      } else if (ready) {
        ++next[rank];
        if (action.kind == Kind::kForward) {
          (action.stage + 1 < schedule.stages ? forward[action.stage + 1] : backward[action.stage])[action.micro] =
              tick + 1;
        } else if (action.stage == 0) {
          busy_until[rank] = tick + 2;
        } else {
          backward[action.stage - 1][action.micro] = tick + 1;
          action.kind = Kind::kInputGradient;
          waiting[rank].push_back({Kind::kWeightGradient, action.stage, action.micro});
        }
        lists[rank].push_back(action);
      }
    }
  }
  schedule.lists = std::move(lists);
}

Actions closed(const Actions& passes, const ScheduleShape& shape) {
  const int every = !shape.streams ? shape.micro_batches : (shape.traits().sharded ? unit_of(shape) : 1);
  std::vector<int> ended(shape.chunks);
  Actions all;
  for (const Action& action : passes) {
    all.push_back(action);
    if (!action.ends_weights()) continue;
    const int count = ++ended[action.stage / shape.ranks];
    all.back().reduces = count % every == 0 || count == shape.micro_batches;
  }
  all.push_back({Kind::kClose, 0, 0});
  return all;
}

void add_delayed_backward(Actions& all, const ScheduleShape& shape, int rank, int micro) {
  if (micro < 0) return;
  all.push_back({Kind::kBackward, rank, micro, (micro + 1) % shape.micro_batches == 0});
  if (all.back().reduces) all.push_back({Kind::kClose, rank, micro});
}

/// Each stage must take each micro-batch forward, and then backward as B or as I and W.
void require_complete(const Actions& list, const ScheduleShape& shape, int rank) {
  std::map<std::pair<int, int>, std::string> seen;
  for (const Action& action : list) {
    require(action.stage % shape.ranks == rank && action.stage < shape.ranks * shape.chunks,
            "parallel.order: rank {} has no stage {}", rank, action.stage);
    require(action.micro < shape.micro_batches, "parallel.order: rank {} has {}, but there are {} micro-batches", rank,
            action_name(action, shape.chunks > 1), shape.micro_batches);
    seen[{action.stage, action.micro}] += kLetters[static_cast<size_t>(action.kind)];
  }
  for (const Action& action : in_groups(shape, rank, Kind::kForward, 1)) {
    const std::string& kinds = seen[{action.stage, action.micro}];
    require(kinds == "FB" || kinds == "FIW",
            "parallel.order: stage {} must take micro-batch {} through F and B, or F, I and W, and has '{:.12}'",
            action.stage, action.micro, kinds);
  }
}

Schedule users_schedule(const ScheduleShape& shape) {
  require(std::ssize(shape.order) == shape.ranks, "parallel.order has {} lists for a pipeline of {} ranks",
          shape.order.size(), shape.ranks);
  Schedule schedule{shape.ranks * shape.chunks, shape.micro_batches};
  for (int rank = 0; rank < shape.ranks; ++rank) {
    const Actions list = parse_actions(shape.order[rank], rank);
    require_complete(list, shape, rank);
    schedule.lists.push_back(closed(list, shape));
  }
  const std::string stuck = deadlock_of(schedule);
  require(stuck.empty(), "parallel.order would deadlock: {}. The schedule {} fits this mesh.", stuck,
          shape.chunks == 1 ? "1f1b or 2bp" : "gpipe or zeropp");
  return schedule;
}

}  // namespace

Routes::Routes(const Schedule& schedule)
    : micro_batches_(schedule.micro_batches), ranks_(schedule.stages, std::vector<int>(micro_batches_)) {
  for (size_t rank = 0; rank < schedule.lists.size(); ++rank) {
    for (const Action& action : schedule.lists[rank]) {
      if (action.kind == Kind::kForward) ranks_[action.stage][action.micro % micro_batches_] = static_cast<int>(rank);
    }
  }
}

Actions alternating(const Actions& forwards, const Actions& backwards, int ahead) {
  Actions all;
  for (int64_t i = 0; i < std::ssize(forwards) + ahead; ++i) {
    if (i < std::ssize(forwards)) all.push_back(forwards[i]);
    if (i >= ahead) all.push_back(backwards[i - ahead]);
  }
  return all;
}

Actions delayed_batch(const ScheduleShape& shape, int rank, int batch) {
  const int first = batch * shape.micro_batches;
  Actions all;
  if (batch >= 2) all.push_back({Kind::kUpdate, rank, first - 2 * shape.micro_batches});
  for (int micro = first; micro < first + shape.micro_batches; ++micro) {
    all.push_back({Kind::kForward, rank, micro});
    add_delayed_backward(all, shape, rank, micro - (shape.ranks - 1 - rank));
  }
  return all;
}

Actions delayed_drain(const ScheduleShape& shape, int rank, int batches) {
  const int end = batches * shape.micro_batches;
  Actions all;
  for (int micro = end - (shape.ranks - 1 - rank); micro < end; ++micro) add_delayed_backward(all, shape, rank, micro);
  for (int batch = std::max(0, batches - 2); batch < batches; ++batch)
    all.push_back({Kind::kUpdate, rank, batch * shape.micro_batches});
  return all;
}

ScheduleTraits traits_of_schedule(const std::string& name) {
  static const std::map<std::string, ScheduleTraits> kTraits = {{"2bp", {.splits = true}},
                                                                {"gpipe", {.forwards_first = true}},
                                                                {"interleaved", {.whole_rounds = true}},
                                                                {"zeropp", {.splits = true, .sharded = true}},
                                                                {"2bw", {.delayed = true}},
                                                                {"swarm", {.elastic = true}},
                                                                {"custom", {.listed = true}}};
  const auto found = kTraits.find(name);
  return found != kTraits.end() ? found->second : ScheduleTraits();
}

std::string misfit(const ScheduleShape& shape) {
  const int ranks = shape.ranks, count = shape.micro_batches;
  if (shape.traits().delayed && count < ranks)
    return fmt::format("2bw on {0} stages needs at least {0} micro-batches, and there are {1}", ranks, count);
  if (!shape.traits().whole_rounds || count % ranks == 0) return "";
  return fmt::format("interleaved on {} ranks would deadlock with {} micro-batches; it takes {}{}", ranks, count,
                     count > ranks ? fmt::format("{} or ", count / ranks * ranks) : "", (count / ranks + 1) * ranks);
}

Schedule make_schedule(const ScheduleShape& shape) {
  if (!shape.order.empty()) return users_schedule(shape);
  require(misfit(shape).empty(), "{}", misfit(shape));
  Schedule schedule{shape.ranks * shape.chunks, shape.micro_batches, std::vector<Actions>(shape.ranks)};
  for (int rank = 0; rank < shape.ranks; ++rank) {
    Actions& list = schedule.lists[rank];
    if (!shape.traits().delayed) list = whole_passes(shape, rank);
    for (int batch = 0; batch <= shape.batches && shape.traits().delayed; ++batch)
      std::ranges::copy((batch < shape.batches ? delayed_batch : delayed_drain)(shape, rank, batch),
                        std::back_inserter(list));
  }
  if (shape.traits().delayed) return schedule;
  if (shape.splits()) {
    // Without shards, no rank then holds more micro-batches than the first does under 1f1b.
    defer_weight_gradients(schedule,
                           [&](size_t rank) { return shape.traits().sharded ? size_t{2} * (shape.ranks - 1) : rank; });
  }
  for (Actions& list : schedule.lists) list = closed(list, shape);
  return schedule;
}

Schedule forward_schedule(int ranks, int chunks, int micro_batches) {
  Schedule schedule{ranks * chunks, micro_batches};
  for (int rank = 0; rank < ranks; ++rank)
    schedule.lists.push_back(in_groups({"", ranks, chunks, micro_batches}, rank, Kind::kForward, ranks));
  return schedule;
}

std::optional<int> next_stage(std::span<const Action> actions) {
  const auto other = std::ranges::find_if(
      actions, [&](const Action& action) { return action.reads_weights() && action.stage != actions[0].stage; });
  return other != actions.end() ? std::optional(other->stage) : std::nullopt;
}

std::string action_name(const Action& action, bool with_stage) {
  const auto kind = static_cast<size_t>(action.kind);
  if (!action.computes()) return action.kind == Kind::kClose ? "close" : "update";
  return fmt::format("{}{}{}", with_stage ? std::to_string(action.stage) : "", kLetters[kind], action.micro);
}

Actions parse_actions(const std::string& text, int rank) {
  const auto read = [](std::string_view digits, int& value) {
    value = parsed_as<int>(digits).value_or(-1);
    return value >= 0 && value < kMostInLists;
  };
  Actions all;
  std::istringstream words(replaced(lower_case(text), ",", " "));
  for (std::string word; words >> word;) {
    const std::string_view view = word;
    const size_t at = view.find_first_of("fbiw");
    Action& action = all.emplace_back(Action{Kind::kForward, rank, 0});
    require(
        at != std::string::npos && (at == 0 || read(view.substr(0, at), action.stage)) &&
            read(view.substr(at + 1), action.micro),
        "parallel.order: '{:.20}' is no action. Write F, B, I or W and a micro-batch, as in F0; or 2F0 for stage 2.",
        word);
    action.kind = static_cast<Kind>(lower_case(kLetters).find(word[at]));
  }
  return all;
}

}  // namespace palmette::distributed
