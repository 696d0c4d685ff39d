#include "domains/language/chat/chat_data.h"

#include <c10/util/hash.h>
#include <fmt/ranges.h>

#include "core/text.h"
#include "io/sha256.h"
#include "io/tables/records.h"

namespace palmette::language {
namespace {

constexpr size_t kTogether = 64, kShownFaults = 10;

}  // namespace

ImageList images_of(const Chats& chats) {
  ImageList all;
  for (const Chat* chat : chats) all.insert(all.end(), chat->images.begin(), chat->images.end());
  return all;
}

ChatReader::ChatReader(const ChatCodec& codec, ImageStore* images, const Needs& needs, io::FieldAudit& audit,
                       const EventSink& sink)
    : codec_(codec),
      images_(images),
      needs_(needs),
      audit_(audit),
      spelling_(codec.spelling()),
      progress_(sink, "checking the conversations", 1) {}

void ChatReader::read(const fs::path& file, const io::Reading& how,
                      const std::function<bool(const std::vector<Chat>&)>& enough) {
  const auto size = static_cast<double>(fs::file_size(file));
  double done = 0;
  io::Input input(file);
  io::for_each_record(
      input, how,
      [&](const io::Json& record, const std::string& place, const io::AsWritten& written) {
        add(record, place, file.parent_path(), written);
        progress_.set(std::min(1.0, (done += static_cast<double>(record.dump().size())) / size));
        return !enough || !enough(chats_);
      },
      [&](const std::string& fault) { waiting_.push_back({.fault = fault}); });
}

void ChatReader::add(const io::Json& record, const std::string& place, const fs::path& base,
                     const io::AsWritten& written) {
  Waiting& item = waiting_.emplace_back(Waiting{place});
  try {
    io::reading(place, [&] {
      io::RecordFields fields(record, audit_, written);
      item.conversation = parse_conversation(fields, needs_.use, codec_.sees());
      for (const std::string& image : item.conversation.images) item.chat.images.push_back(images_->add(image, base));
      const std::vector<Turn>& turns = item.conversation.turns;
      item.chat.has_unwanted = std::ranges::any_of(turns, &Turn::unwanted);
      const bool teaches = !needs_.answers || !item.chat.has_unwanted || std::ranges::any_of(turns, &Turn::trained);
      if (const io::Json* split = fields.find(record, {"split"}); split != nullptr && split->is_string())
        splits_.see(split->get_ref<const std::string&>());
      if (needs_.reward != nullptr) needs_.reward->claim(fields);
      if (needs_.scored && teaches) item.chat.facts = needs_.reward->facts_of(fields, item.conversation);
      fields.finish();
      if (!teaches) {
        waiting_.pop_back();
        ++unwanted_;
        return;
      }
      for (const Turn& turn : turns) spelling_.add(turn.text);
      if (item.conversation.rejected) spelling_.add(item.conversation.rejected->text);
    });
  } catch (const InputError& error) {
    item.fault = error.what();
  }
  if (waiting_.size() >= kTogether) flush();
}

void ChatReader::identify(Waiting& item) const {
  Chat& chat = item.chat;
  const std::vector<Turn>& turns = item.conversation.turns;
  const auto then = [](size_t before, std::string_view text) {
    return c10::hash_combine(before, std::hash<std::string_view>()(text));
  };
  const auto said_in = [](const Turn& turn) {
    return std::string(trimmed(turn.text)) + (turn.others.empty() ? "" : turn.others.dump());
  };
  size_t hash = 0, before = 0;
  auto image = chat.images.begin();
  for (const Turn& turn : turns) {
    const bool last = &turn == &turns.back();
    if (last && turn.answers() && needs_.use == RecordUse::kPrompts) break;
    before = then(hash, turn.role);
    hash = then(before, said_in(turn));
    for (size_t at = 0; image != chat.images.end() && (at = turn.text.find(kImageMarker, at)) != std::string::npos;
         ++at)
      hash = then(hash, (*images_)[*image++].hash);
    if (!last && turn.answers() && needs_.use == RecordUse::kAnswers) chat.beginnings.push_back(hash);
  }
  chat.wholes = {hash};
  if (item.conversation.rejected) chat.wholes.push_back(then(before, said_in(*item.conversation.rejected)));
}

void ChatReader::encode(Waiting& item) const {
  Chat& chat = item.chat;
  std::vector<Turn>& turns = item.conversation.turns;
  std::vector<Tiling> tilings;
  for (const int64_t image : chat.images) {
    require((*images_)[image].fault.empty(), "{}", (*images_)[image].fault);
    chat.tiles += tilings.emplace_back((*images_)[image].tiling).tiles();
  }
  const int64_t of_images = chat.tiles > 0 ? chat.tiles * codec_.tokens_in_tile() : 0;
  const auto require_training_memory = [&](int64_t tokens, const char* counted) {
    require(tokens <= needs_.window, "it has {}{} tokens{}, and {} is {}", counted, tokens,
            of_images > 0 ? fmt::format(", {} of them for images at this task.image_size", of_images) : "",
            needs_.window_name, needs_.window);
  };
  require_training_memory(of_images, "over ");
  const auto is_plain = [](const Turn& turn) { return turn.reasoning.empty() && turn.others.empty(); };
  if (!item.conversation.variables.empty() || !std::ranges::all_of(turns, is_plain)) {
    const bool prompts = !turns.back().answers();
    const std::set<std::string> lost = codec_.fields_left_out(codec_.dialogue_of(item.conversation, prompts), prompts);
    require(lost.empty(), "the chat template has no place for its '{}'. Choose a template that has. {}",
            fmt::join(lost, "', '"), audit_.remedy(lost));
  }
  static_cast<EncodedChat&>(chat) = codec_.encode(item.conversation, tilings);
  require(!needs_.answers || chat.terms() > 0, "it has no assistant turn to learn from");
  identify(item);
  if (item.conversation.rejected) {
    turns.back() = *item.conversation.rejected;
    const EncodedChat other = codec_.encode(item.conversation, tilings);
    chat.prompt = std::min(chat.prompt, other.prompt);
    chat.rejected.assign(other.ids.begin() + chat.prompt, other.ids.end());
    require_training_memory(std::ssize(other.ids), "");
  }
  if (needs_.answers) {
    require_training_memory(std::ssize(chat.ids), "");
  } else {
    require_training_memory(chat.prompt + needs_.new_tokens, "with task.new_tokens ");
  }
  for (const Turn& turn : turns) {
    if (needs_.scored && turn.role == "user")
      chat.question = fmt::format("{:.200}", trimmed(replaced(turn.text, kImageMarker, "")));
  }
}

void ChatReader::flush() {
  if (images_ != nullptr) images_->check();
  for (Waiting& item : waiting_) {
    try {
      if (!item.fault.empty()) throw InputError(item.fault);
      io::reading(item.place, [&] { encode(item); });
      for (const std::string& role : std::exchange(item.chat.roles_left_out, {})) ++lost_turns_[role];
      chats_.push_back(std::move(item.chat));
    } catch (const InputError& error) {
      ++faults_;
      if (first_faults_.size() < kShownFaults) first_faults_.emplace_back(error.what());
    }
  }
  waiting_.clear();
  progress_.advance(0);
}

std::vector<Chat> ChatReader::take() {
  flush();
  return std::exchange(chats_, {});
}

void ChatReader::warn_of_lost_turns(const std::string& origin, const EventSink& sink) const {
  for (const auto& [role, count] : lost_turns_)
    emit(sink, Event::Kind::kWarning,
         fmt::format("the chat template leaves out some {} text in {} of {}", role, counted(count, "conversation"),
                     origin));
}

std::string ChatReader::fault_lines() const {
  const int64_t more = faults_ - std::ssize(first_faults_);
  return fmt::format("\n  {}{}", fmt::join(first_faults_, "\n  "),
                     more > 0 ? fmt::format("\n  and {} more", more) : "");
}

std::string fingerprint(const std::vector<Chat>& chats, const ImageStore* images) {
  std::string hash;
  for (const Chat& chat : chats) {
    hash += fmt::format("{} {} {} {}", chat.ids, chat.rejected, chat.terms(), chat.facts);
    if (chat.has_unwanted) hash += fmt::to_string(chat.trained);
    for (const int64_t image : chat.images) hash += (*images)[image].hash;
    hash = io::sha256(hash);
  }
  return hash;
}

}  // namespace palmette::language
