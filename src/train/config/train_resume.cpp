#include "train/config/train_resume.h"

#include "core/progress.h"
#include "core/text.h"
#include "distributed/pipeline/mesh.h"
#include "distributed/sync/presets.h"
#include "io/option_json.h"
#include "optim/solvers/solver.h"
#include "train/task/task_kinds.h"

namespace palmette::training {
namespace {

using io::Json;

const DomainTaskKind& kind_in(const Json& settings) { return stored_kind(io::as_settings(settings)); }

bool is_one_of(const std::string& key, std::initializer_list<const char*> names) {
  return std::ranges::any_of(names, [&](const char* name) { return key == std::string("train.") + name; });
}

/// Whole numbers, flags and choices can change what state an optimizer has, and so can a momentum that was off. A first
/// value would be overwritten by the state. In most tasks the seed also draws the features and the held-out samples.
bool is_forcible(const std::string& key, const Json& settings) {
  const auto ends_with = [&](std::initializer_list<const char*> names) {
    return std::ranges::any_of(names, [&](const char* name) { return key.ends_with(name); });
  };
  if (key == "train.seed") return kind_in(settings).traits.reseedable;
  if (ends_with({".damping", ".first_weight", ".initial_accumulator_value", ".reps_rel", ".first_step"})) return false;
  const bool tunes = key.starts_with("optimizer.") || optim::is_inner_key(key) || key == "parallel.outer_lr";
  const bool adds_state = ends_with({".momentum", ".beta1", ".averaging"}) && settings.at(key) == 0;
  return key.starts_with("train.") || (tunes && settings.at(key).is_number_float() && !adds_state);
}

/// A layout leaves no trace in the state of an exact method, unless it is 2bw.
bool is_free_layout_key(const std::string& key, const Json& before, const Json& after) {
  const auto names = [&](const OptionInfo& option) { return key == "parallel." + option.name; };
  if (key == "parallel.correction" || std::ranges::none_of(distributed::cutting_keys(), names)) return false;
  if (key == "parallel.drain_every" || key == "parallel.speeds") return true;
  const auto is_delayed = [&](const Json& all) { return distributed::traits_of_schedule(all.at(key)).delayed; };
  if (key == "parallel.schedule" && (is_delayed(before) || is_delayed(after))) return false;
  return distributed::traits_of_sync(after.at("parallel.sync")).every_step && after.at("parallel.codec") == "none";
}

void require_same_contents(const Json& saved, const Json& now, const std::string& key) {
  require(io::member(saved.at("hashes"), key) == io::member(now.at("hashes"), key),
          "cannot resume: '{}' is {}, whose contents differ from those of {} when the run began", key,
          io::excerpt(io::member(now.at("settings"), key)), io::excerpt(io::member(saved.at("settings"), key)));
}

void add_unrecorded_options(Json& settings, const std::string& section, const std::string& name_key) {
  const std::string name = lower_case(trimmed(io::value_or<std::string>(settings, name_key, "")));
  for (const MethodInfo& info : methods()) {
    for (const OptionInfo& option : info.options) {
      if (info.name != name || !option.unrecorded) continue;
      std::visit([&](const auto& value) { settings.emplace(section + "." + option.name, value); }, *option.unrecorded);
    }
  }
}

}  // namespace

bool add_later_keys(Json& record) {
  if (record.is_null()) return false;
  add_unrecorded_options(record["settings"], "optimizer", "optimizer.name");
  for (const std::string_view inner : optim::kInnerKeys)
    add_unrecorded_options(record["settings"], std::string(inner), fmt::format("optimizer.{}", inner));
  const DomainTaskKind& kind = kind_in(record.at("settings"));
  return kind.add_later_keys && kind.add_later_keys(record["settings"]);
}

Settings earlier_settings(const Json& record, int ranks) {
  if (record.is_null()) return {};
  Settings settings = io::as_settings(record.at("settings"));
  const Settings& built_in = stored_kind(settings).built_in_inputs;
  for (const auto& item : record.at("hashes").items()) {
    const std::string& key = item.key();
    if (!built_in.contains(key) || lower_case(settings[key]) != built_in.at(key)) settings.erase(key);
  }
  for (const OptionInfo& option : distributed::cutting_keys()) {
    if (io::value_or(record, "ranks", 1) != ranks) settings.erase("parallel." + option.name);
  }
  return settings;
}

void require_resumable(const Json& saved, const Json& now, bool force, const EventSink& sink) {
  const Json &before = saved.at("settings"), &after = now.at("settings");
  // Other keys follow from these, so they are named first.
  require(io::member(before, "task.kind") == after.at("task.kind"), "cannot resume: 'task.kind' was {}",
          io::excerpt(io::member(before, "task.kind")));
  require_same_contents(saved, now, "model.from");
  const DomainTaskKind& kind = kind_in(after);
  for (const auto& [key, word] : kind.built_in_inputs) {
    if (io::member(before, key) != io::member(after, key)) require_same_contents(saved, now, key);
  }
  std::vector<std::string> keys = {"parallel.method", "optimizer.name", "sparse.method"};
  for (const auto& item : after.items()) keys.push_back(item.key());
  for (const std::string& key : keys) {
    require(before.contains(key) || std::ranges::count(key, '.') < 2, "cannot resume: '{}' is new. Leave it out.", key);
    if (!before.contains(key) || before[key] == after[key] || now["hashes"].contains(key)) continue;
    if (is_one_of(key, {"log_every", "validate_every", "checkpoint_every", "keep_checkpoints", "recompute", "memory"}))
      continue;

    if (key == "sparse.memory" || std::ranges::count(kind.free_keys, key) > 0) continue;
    if (key == "parallel.timeout" || key.starts_with("parallel.shard") || key == "parallel.bucket_mb" ||
        key == "parallel.clock")
      continue;
    const std::string change =
        fmt::format("'{}' was {} and is now {}", key, io::excerpt(before[key]), io::excerpt(after[key]));
    if (is_free_layout_key(key, before, after)) {
      emit(sink, Event::Kind::kNote, change);
      continue;
    }
    const bool free = is_one_of(
        key, {"steps", "epochs", "tokens", "seconds", "target_loss", "target_error", "tolerance", "micro_batch"});
    const bool forcible = is_forcible(key, before);
    require(free || (forcible && force), "cannot resume: {}. Set it back{}.", change,
            forcible ? ", or add --force to go on with the new value" : "");
    emit(sink, Event::Kind::kWarning, change + ", so the run will differ from an unbroken one");
  }
  for (const Json* record : {&saved, &now}) {
    for (const auto& item : record->at("hashes").items()) require_same_contents(saved, now, item.key());
  }
  if (io::value_or(saved, "ranks", 1) != now["ranks"])
    emit(sink, Event::Kind::kNote,
         fmt::format("the run goes from {} ranks to {}", io::value_or(saved, "ranks", 1), now["ranks"].dump()));
  if (const auto device = io::value_or<std::string>(saved, "device", "cpu");
      device != now["device"].get<std::string>()) {
    emit(sink, Event::Kind::kNote,
         fmt::format("the run goes from the device {} to {}, so it will round differently from an unbroken one", device,
                     now["device"].get<std::string>()));
  } else if (io::member(saved, "threads") != now["threads"]) {
    emit(sink, Event::Kind::kNote,
         fmt::format("the run had {} threads and now has {}, so its last bits may differ from an unbroken one's",
                     io::excerpt(io::member(saved, "threads")), now["threads"].dump()));
  }
}

}  // namespace palmette::training
