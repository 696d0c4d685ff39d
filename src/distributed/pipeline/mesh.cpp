#include "distributed/pipeline/mesh.h"

#include <fmt/ranges.h>

#include <cmath>
#include <numeric>
#include <ranges>

#include "core/require.h"
#include "palmette/core/options.h"

namespace palmette::distributed {
namespace {

constexpr int kMostRanks = 1 << 20;

std::vector<OptionInfo> common_keys() {
  return {text_option("stages", "Ranks along a pipeline; or a list, with a number for each replica.", "1"),
          count_option("tensor", 1, "Ranks that share each layer.", 1, kMostRanks),
          text_option("cuts", "The first layer of each stage after the first; by default chosen by measurement."),
          text_option("speeds", "Each rank's relative speed, in place of any measurement."),
          text_option("subspace", "Dimensions sent between stages, or 0 for all; or a list, by replica.")};
}

std::vector<MethodInfo> schedules() {
  const auto chunks = [](int64_t usual) { return count_option("chunks", usual, "Stages on each rank.", 1, 1024); };
  const char* const family = "schedule";
  const char* const megatron = "Narayanan et al. 2021, arXiv:2104.04473";
  return {
      {"2bp",
       family,
       "1f1b that sends each input gradient at once, and does weight gradients while it would wait.",
       "Rae, Lee and Richings 2024, arXiv:2405.18047",
       {},
       Fidelity::kInvariant,
       "Takes the steps of one process, and its simulated time has the known closed form. Unlike the paper, rank r "
       "keeps at most r weight gradients waiting, and does not concatenate them."},
      {"1f1b",
       family,
       "A forward and a backward pass in turn, so that few micro-batches are held.",
       megatron,
       {},
       Fidelity::kInvariant,
       "Takes the steps of one process, and its simulated time has the known closed form."},
      {"gpipe",
       family,
       "All the forward passes, and then all the backward ones.",
       "Huang et al. 2019, arXiv:1811.06965",
       {chunks(1)},
       Fidelity::kInvariant,
       "Takes the steps of one process, and its simulated time has the known closed form."},
      {"interleaved",
       family,
       "1f1b with several stages on each rank, for a shorter wait and more messages.",
       megatron,
       {chunks(2)},
       Fidelity::kInvariant,
       "Takes the steps of one process, and its simulated time has the known closed form."},
      {"zeropp",
       family,
       "Sharded stages, each fetched ahead, and once for a unit of micro-batches.",
       "Tang et al. 2024, arXiv:2402.03791",
       {chunks(2), count_option("unit", 0, "Micro-batches in a unit; 0 for twice the pipeline's ranks.", 0, 1e6)},
       Fidelity::kReconstructed,
       "Its units do not overlap, and weight gradients are placed by a greedy simulation in which every pass takes the "
       "same time. It takes the steps of one process."},
      {"2bw",
       family,
       "1f1b that never drains: each gradient is one step late.",
       "Narayanan et al. 2021, arXiv:2006.09503; the correction is from arXiv:2606.30634",
       {flag_option("correction", true, "Move by twice each update, less the one before."),
        count_option("drain_every", 20, "Steps between the meetings, at which a run logs, saves or stops.", 1, 1e4)},
       Fidelity::kInvariant,
       "Matches a serial loop with one step of delay. The correction is from a third party's account of its paper."},
      {"swarm",
       family,
       "Several peers for each stage, chosen by their speed; it outlives any but a stage's last.",
       "Ryabinin et al. 2023, arXiv:2301.11913",
       {count_option("rebalance_every", 10, "Steps between chances for a peer to change its stage; 0 for none.", 0)},
       Fidelity::kReconstructed,
       "Unlike the paper it routes one step at a time, repeats a whole step after losing a peer, and takes new peers "
       "only by resuming. Tests check that it counts each micro-batch once when a peer is lost."},
      {"custom",
       family,
       "The lists of actions that you write.",
       "Checked for deadlock before the run",
       {chunks(1), text_option("order", "For each rank of a pipeline, its actions, such as \"F0 F1 B0 I1 W1\".")},
       Fidelity::kInvariant,
       "A hand-written order takes the steps of one process, and lists that are incomplete or would deadlock are "
       "refused."}};
}

OptionInfo schedule_key() {
  std::vector<std::string> names;
  for (const MethodInfo& schedule : schedules()) names.push_back(schedule.name);
  return choice_option("schedule", names, "");
}

bool register_schedules() {
  for (MethodInfo schedule : schedules()) {
    std::ranges::copy(common_keys(), std::back_inserter(schedule.options));
    register_method(schedule);
  }
  return true;
}

const bool kSchedulesRegistered = register_schedules();

/// Why that many ranks cannot run it; empty if they can.
std::string fault_of(int length, int slices, int chunks, const Divisible& model) {
  if (std::string fault = model.fault_of_slices(slices); !fault.empty()) return fault;
  if (int64_t{length} * chunks <= model.layers) return "";
  return fmt::format("{} stages are more than the model's {} layers", int64_t{length} * chunks, model.layers);
}

std::string nearest_meshes(int length, int slices, int chunks, int ranks, const Divisible& model) {
  std::multimap<double, std::string> found;
  for (int p = 1; p <= std::min(ranks, model.layers); ++p) {
    for (int t = 1; t <= std::min<int64_t>(ranks / p, model.heads) && ranks % p == 0; ++t) {
      if (ranks / p % t != 0 || !fault_of(p, t, p > 1 ? chunks : 1, model).empty()) continue;
      const double distance = std::abs(std::log(1.0 * p / length)) + std::abs(std::log(1.0 * t / slices));
      found.emplace(distance, fmt::format("stages = {}, tensor = {}", p, t));
    }
  }
  const auto names = found | std::views::values | std::views::take(3);
  return fmt::format("On {} rank{} the nearest that fit are: {}.", ranks, ranks == 1 ? "" : "s",
                     fmt::join(std::vector(names.begin(), std::ranges::next(names.begin(), names.end())), "; "));
}

}  // namespace

std::vector<OptionInfo> cutting_keys() {
  std::vector<OptionInfo> all = common_keys();
  all.push_back(schedule_key());
  for (const MethodInfo& schedule : schedules()) std::ranges::copy(schedule.options, std::back_inserter(all));
  return all;
}

Options cutting_options(const Settings& settings, const Settings& earlier) {
  const auto given = [&](const OptionInfo& option) { return settings.contains("parallel." + option.name); };
  Settings defaults = std::ranges::any_of(cutting_keys(), given) ? Settings() : earlier;
  if (settings.contains("parallel.order")) defaults["parallel.schedule"] = "custom";
  const std::string name = Options("parallel", {schedule_key()}, settings, defaults).text("schedule");
  std::vector<OptionInfo> declared = method(name).options;
  declared.push_back(schedule_key());
  const Options all("parallel", cutting_keys(), settings);
  for (const auto& [key, value] : all.values()) {
    if (std::ranges::count(declared, key, &OptionInfo::name) == 0) all.forbid(key, "parallel.schedule is " + name);
  }
  Options cutting("parallel", declared, settings, defaults);
  const std::vector<int> lengths = counts_in(cutting, "stages", 1);
  require(!lengths.empty(), "parallel.stages is empty");
  require(!schedule_traits(cutting).listed || !cutting.text("order").empty(),
          "parallel.schedule is custom, which needs parallel.order");
  for (const auto& [key, value] : cutting.values()) {
    if (std::ranges::max(lengths) == 1 && key != "stages" && key != "tensor")
      cutting.forbid(key, "parallel.stages is 1");
  }
  return cutting;
}

std::vector<int> counts_in(const Options& options, const std::string& key, int least) {
  std::vector<int> all;
  for (const std::string& item : options.list(key)) {
    const OptionValue value = parse_option("parallel." + key, item, count_option("", 0, "", least, kMostRanks));
    all.push_back(static_cast<int>(std::get<int64_t>(value)));
  }
  return all;
}

std::vector<double> speeds_in(const Options& cutting, int ranks) {
  std::vector<double> all;
  for (const std::string& item : cutting.list("speeds"))
    all.push_back(std::get<double>(parse_option("parallel.speeds", item, real_option("", 1, "", 1e-6, 1e6))));
  require(all.empty() || std::ssize(all) == ranks, "parallel.speeds has {} numbers for {} ranks", all.size(), ranks);
  return all;
}

ScheduleTraits schedule_traits(const Options& cutting) { return traits_of_schedule(cutting.text("schedule")); }

bool cuts_model(const Options& cutting) {
  return std::ranges::max(counts_in(cutting, "stages", 1)) > 1 || cutting.integer("tensor") > 1;
}

int chunks_of(const Options& cutting) {
  return cutting.values().contains("chunks") ? static_cast<int>(cutting.integer("chunks")) : 1;
}

ScheduleShape schedule_shape(const Options& cutting, int ranks, int micro_batches, bool streams) {
  const std::string& name = cutting.text("schedule");
  if (ranks == 1) return {schedule_traits(cutting).delayed ? name : "1f1b", 1, 1, micro_batches, 0, streams};
  ScheduleShape shape{name, ranks, chunks_of(cutting), micro_batches, 0, streams};
  if (schedule_traits(cutting).sharded) shape.unit = static_cast<int>(cutting.integer("unit"));
  if (schedule_traits(cutting).listed) shape.order = cutting.list("order");
  return shape;
}

int micro_batches_for(const Options& cutting, int ranks, int64_t samples, int64_t micro_batch, int64_t usual) {
  int64_t count = (samples - 1) / (micro_batch > 0 ? micro_batch : usual) + 1;
  if (micro_batch > 0 || ranks == 1) return static_cast<int>(count);
  if (schedule_traits(cutting).listed) {
    const Actions first = parse_actions(cutting.list("order")[0], 0);
    return first.empty() ? 1 : std::ranges::max(first, {}, &Action::micro).micro + 1;
  }
  count = std::max(count, std::min(samples, int64_t{4} * ranks));
  if (!schedule_traits(cutting).whole_rounds) return static_cast<int>(count);
  return static_cast<int>(std::max<int64_t>(1, std::min(samples, count + ranks - 1) / ranks) * ranks);
}

Cuts given_cuts(const Options& cutting, int stages, int layers) {
  Cuts cuts = counts_in(cutting, "cuts", 1);
  if (cuts.empty()) return cuts;
  require(std::ssize(cuts) == stages - 1, "parallel.cuts has {} numbers, and {} stages need {}", cuts.size(), stages,
          stages - 1);
  cuts.insert(cuts.begin(), 0);
  cuts.push_back(layers);
  require(std::ranges::adjacent_find(cuts, std::greater_equal()) == cuts.end(),
          "parallel.cuts must rise, and stay below the model's {} layers", layers);
  return cuts;
}

std::string Divisible::fault_of_slices(int slices) const {
  if (heads % slices != 0)
    return fmt::format("parallel.tensor = {} does not divide the model's {} key heads", slices, heads);
  if (slices == 1 || narrowest >= int64_t{2} * slices) return "";
  return fmt::format("parallel.tensor = {} needs {} tokens and as many channels in an MLP, and the model has only {}",
                     slices, int64_t{2} * slices, narrowest);
}

RankMesh::RankMesh(const Options& cutting, int ranks, const Divisible& model)
    : lengths_(counts_in(cutting, "stages", 1)),
      slices_(static_cast<int>(cutting.integer("tensor"))),
      listed_(lengths_.size() > 1) {
  const int longest = std::ranges::max(lengths_), chunks = longest > 1 ? chunks_of(cutting) : 1;
  const int64_t needed = std::reduce(lengths_.begin(), lengths_.end(), int64_t{0}) * slices_;
  const bool any_number = schedule_traits(cutting).elastic;
  std::string fault = fault_of(longest, slices_, chunks, model);
  if (fault.empty() && (listed_ ? ranks != needed : (any_number ? ranks < needed : ranks % needed != 0))) {
    const char* const how = listed_ ? "" : (any_number ? "at least " : "a multiple of ");
    fault = fmt::format("parallel.stages = {} with parallel.tensor = {} takes {}{} ranks",
                        listed_ ? fmt::format("{}", lengths_) : std::to_string(longest), slices_, how, needed);
  }
  if (!fault.empty()) refuse("{}. {}", fault, nearest_meshes(longest, slices_, chunks, ranks, model));
  if (!listed_) lengths_.assign(ranks / needed, longest);
}

int RankMesh::rank_at(const Coordinates& coordinates) const {
  const int before = listed_ ? std::reduce(lengths_.begin(), lengths_.begin() + coordinates.replica) + coordinates.place
                             : coordinates.place * replicas() + coordinates.replica;
  return before * slices_ + coordinates.slice;
}

RankMesh::Coordinates RankMesh::coordinates_of(int rank) const {
  Coordinates coordinates{0, rank / slices_, rank % slices_};
  if (!listed_) return {coordinates.place % replicas(), coordinates.place / replicas(), coordinates.slice};
  while (coordinates.place >= lengths_[coordinates.replica]) coordinates.place -= lengths_[coordinates.replica++];
  return coordinates;
}

}  // namespace palmette::distributed
