#include "domains/language/chat/chat_set.h"

#include <unordered_set>

#include "core/random.h"
#include "domains/language/chat/screens.h"
#include "domains/language/text/overlap.h"
#include "domains/language/text/tokenizing.h"
#include "io/sha256.h"
#include "ops/parallel.h"

namespace palmette::language {
namespace {

/// Each name has screens of its own.
void draw_screens(ChatReader& reader, int64_t count, const std::string& name, const std::string& stage,
                  bool every_button) {
  constexpr int64_t kDrawnTogether = 1024;
  const uint64_t stream = std::stoull(io::sha256(name).substr(0, 15), nullptr, 16);
  for (int64_t first = 0; first < count; first += kDrawnTogether) {
    std::vector<io::Json> records(std::min(kDrawnTogether, count - first));
    ops::parallel_tasks(std::ssize(records),
                        [&](int64_t i) { records[i] = drawn_screen(Random(stream + first + i).next(), every_button); });
    for (io::Json& record : records) {
      for (const char* field : stage == "dpo" ? std::vector{"messages"} : std::vector{"chosen", "rejected"})
        record.erase(field);
      reader.add(record, "a drawn screen", {});
    }
  }
}

void read_files(ChatReader& reader, const Options& task, const std::string& key, const TaskSetup& setup) {
  require(!task.text(key).empty(), "task.data names no file. Write data = \"chats.jsonl\" under [task].");
  for (const fs::path& path : files_named(task, key, setup).paths)
    reader.read(path, {{task.text("encoding")}, setup.sink, true});
}

/// Erases the training samples that repeat a held-out one, and returns how many they were. A conversation also
/// repeats one that it continues, or that continues it.
size_t drop_held_out(std::vector<Chat>& training, const std::vector<Chat>& validation) {
  std::unordered_set<size_t> wholes, beginnings;
  for (const Chat& chat : validation) {
    wholes.insert(chat.wholes.begin(), chat.wholes.end());
    beginnings.insert(chat.beginnings.begin(), chat.beginnings.end());
  }
  return std::erase_if(training, [&](const Chat& chat) {
    return std::ranges::any_of(chat.wholes,
                               [&](size_t hash) { return wholes.contains(hash) || beginnings.contains(hash); }) ||
           std::ranges::any_of(chat.beginnings, [&](size_t hash) { return wholes.contains(hash); });
  });
}

RecordUse use_in(const std::string& stage) {
  if (stage == "dpo") return RecordUse::kPairs;
  return stage == "grpo" ? RecordUse::kPrompts : RecordUse::kAnswers;
}

}  // namespace

ChatSet::ChatSet(const Options& task, const TaskSetup& setup, const ChatCodec& codec, int64_t context,
                 const Reward& reward)
    : images(codec.sees() ? std::make_unique<ImageStore>(codec.processor()) : nullptr), seed_(setup.seed) {
  const std::string& stage = task.text("stage");
  const int64_t window = task.integer("window"), screens = task.integer("screens"),
                most = task.integer("validation_samples");
  require(window <= context, "task.window is {}, beyond the model's context of {}", window, context);
  if (screens > 0) task.forbid("data", "task.screens are drawn in its place");
  const bool splits = screens == 0 && task.text("validation").empty();
  if (screens > 0 && task.text("validation").empty()) task.forbid("ignore_fields", "task.screens are drawn");
  const ChatReader::Needs needs{
      use_in(stage), stage != "grpo", window > 0 ? window : context, task.integer("new_tokens"),
      &reward,       reward.given()};
  ChatReader::Needs training_needs = needs;
  training_needs.scored &= stage == "grpo" || splits;

  std::string faults;
  const auto take = [&](ChatReader& reader, const std::string& key) {
    std::vector<Chat> chats = reader.take();
    skipped += reader.faults();
    if (reader.faults() > 0) faults += reader.fault_lines();
    reader.warn_of_lost_turns(key, setup.sink);
    if (!setup.resumes) reader.spelling().require_known(key, setup.sink);
    if (reader.unwanted() > 0) {
      emit(setup.sink, Event::Kind::kWarning,
           fmt::format(
               "leaving out {} of the samples of {}, whose 'label' or 'weight' marks every answer as not to be learnt",
               reader.unwanted(), key));
    }
    return chats;
  };
  io::FieldAudit audit(task.list("ignore_fields"), "task.ignore_fields");
  ChatReader first(codec, images.get(), training_needs, audit, setup.sink),
      second(codec, images.get(), needs, audit, setup.sink);
  if (screens > 0)
    draw_screens(first, screens, fmt::format("{} {}", stage, seed_), stage, stage == "sft" || stage == "align");
  if (screens == 0) read_files(first, task, "data", setup);
  training = take(first, "task.data");
  if (!task.text("validation").empty()) {
    read_files(second, task, "validation", setup);
  } else if (screens > 0) {
    draw_screens(second, most, "validation", stage, false);
  }
  validation = take(second, "task.validation");

  const std::string count = fmt::format("{} sample{}", skipped, skipped == 1 ? "" : "s");
  require(skipped == 0 || task.flag("skip_bad"), "{} cannot be used. To go on without, set task.skip_bad = true.{}",
          count, faults);
  if (skipped > 0) emit(setup.sink, Event::Kind::kWarning, fmt::format("skipping {}:{}", count, faults));
  if (skipped == 0) audit.require_ignored_seen();
  if (screens == 0 || !task.text("validation").empty()) audit.report("the conversations", setup.sink);
  require(training.size() > (splits ? 1 : 0), "task.data holds {} usable samples, too few to train{}", training.size(),
          splits ? " and to validate" : "");
  const size_t all = training.size();
  if (splits) hold_out_end(task);
  require(!validation.empty(), "task.validation holds no usable sample");
  if (!task.flag("allow_overlap")) {
    const size_t repeats = drop_held_out(training, validation);
    require(!training.empty(), "all {} samples of task.data repeat {}, which leaves none to train on. {}", all,
            splits ? "those that are held out" : "task.validation", overlap_remedy(!splits));
    if (repeats > 0) {
      emit(setup.sink, splits ? Event::Kind::kNote : Event::Kind::kWarning,
           fmt::format("leaving {} of the samples of task.data out of training, since they repeat held-out ones",
                       repeats));
    }
  }
  validation.resize(std::min<size_t>(validation.size(), most));
}

// Copies count once. Otherwise the end of a file that lists its samples several times would hold them all.
void ChatSet::hold_out_end(const Options& task) {
  std::vector<int64_t> distinct;  // From the last one backwards.
  std::unordered_set<size_t> seen;
  for (int64_t i = std::ssize(training) - 1; i >= 0; --i) {
    if (task.flag("allow_overlap") || seen.insert(training[i].wholes[0]).second) distinct.push_back(i);
  }
  const int64_t all = std::ssize(distinct), most = task.integer("validation_samples");
  const int64_t held = task.given("validation_samples") ? most : std::clamp<int64_t>(all / 10, 1, most);
  require(held < all || all == 1, "task.validation_samples is {}, which leaves none of the {} to train on", held, all);
  distinct.resize(std::min(held, all));
  for (const int64_t i : distinct) {
    validation.push_back(std::move(training[i]));
    training.erase(training.begin() + i);
  }
  std::ranges::reverse(validation);
}

Chats ChatSet::drawn(const Samples& samples) const {
  const int64_t count = std::ssize(training);
  Chats chats;
  for (int64_t i = 0; i < samples.count; ++i)
    chats.push_back(&training[shuffled(samples[i] % count, count, Random(seed_).next() + samples[i] / count)]);
  return chats;
}

Chats ChatSet::held_out(const Samples& samples) const {
  Chats chats;
  for (int64_t i = 0; i < samples.count && samples[i] < std::ssize(validation); ++i)
    chats.push_back(&validation[samples[i]]);
  return chats;
}

Settings ChatSet::hashes() const {
  return {{"task.data", fingerprint(training, images.get())},
          {"task.validation", fingerprint(validation, images.get())}};
}

}  // namespace palmette::language
