#include "domains/language/chat/shown_chats.h"

#include <ATen/ATen.h>
#include <c10/core/GradMode.h>

#include "core/random.h"
#include "core/text.h"
#include "domains/language/model/packed_batch.h"
#include "domains/language/model/vision.h"
#include "io/sha256.h"

namespace palmette::language {

ShownChats::ShownChats(io::ModelSource& source, const DecoderConfig& config, const std::string& choice)
    : codec_(ChatCodec::load(source, config, choice)),
      store_(codec_.sees() ? std::make_unique<ImageStore>(codec_.processor()) : nullptr) {}

TokenIds ShownChats::numbered(TokenIds ids, const ImageList& images, size_t length) {
  ids.resize(std::min(ids.size(), length));
  auto next = ids.begin();
  for (const int64_t image : images) {
    const int64_t rows = (*store_)[image].tiling.tiles() * codec_.tokens_in_tile();
    for (int64_t row = 0; row < rows && (next = std::find(next, ids.end(), kImageId)) != ids.end(); ++row) {
      if (first_rows_.try_emplace(image, rows_).second) {
        shown_.push_back(image);
        rows_ += rows;
      }
      *next++ = -1 - first_rows_[image] - row;
    }
  }
  return ids;
}

TokenIds ShownChats::prompt(Conversation conversation, const fs::path& base) {
  ImageList images;
  std::vector<Tiling> tilings;
  for (const std::string& image : conversation.images) {
    images.push_back(store_->add(image, base));
    store_->check();
    require((*store_)[images.back()].fault.empty(), "{}", (*store_)[images.back()].fault);
    tilings.push_back((*store_)[images.back()].tiling);
  }
  if (codec_.sees()) place_images(conversation.turns, images.size());
  return numbered(codec_.prompt(codec_.dialogue_of(conversation, true), tilings), images, SIZE_MAX);
}

std::vector<Chat> ShownChats::read(const fs::path& file, ChatReader::Needs needs, const io::Reading& how,
                                   const std::vector<std::string>& ignored_fields,
                                   const std::function<bool(const std::vector<Chat>&)>& enough) {
  io::FieldAudit audit(ignored_fields, "--ignore-field");
  const Reward any("exact", {});  // The file may also be one to train on with a reward.
  needs.reward = &any;
  ChatReader reader(codec_, store_.get(), needs, audit, how.sink);
  reader.read(file, how, enough);
  std::vector<Chat> chats = reader.take();
  require(reader.faults() == 0, "some conversations cannot be used:{}", reader.fault_lines());
  audit.report(file.string(), how.sink);
  reader.warn_of_lost_turns(file.string(), how.sink);
  reader.spelling().require_known(file.string(), how.sink);
  if (reader.unwanted() > 0)
    emit(how.sink, Event::Kind::kWarning,
         fmt::format("leaving out {} marked as not to be learnt", counted(reader.unwanted(), "conversation")));
  return chats;
}

std::vector<Chat> ShownChats::answered(const fs::path& file, int64_t most, int64_t window, const io::Reading& how,
                                       const std::vector<std::string>& ignored_fields) {
  std::vector<Chat> chats = read(file, {.window = window, .window_name = "--window, or the model's context,"}, how,
                                 ignored_fields, [&](const std::vector<Chat>& all) { return std::ssize(all) >= most; });
  require(!chats.empty(), "{} holds no conversation to score", file.string());
  chats.resize(std::min(most, std::ssize(chats)));
  for (Chat& chat : chats) chat.ids = numbered(chat.ids, chat.images, SIZE_MAX);
  return chats;
}

at::Tensor ShownChats::windows(const fs::path& file, int64_t count, int64_t length, uint64_t seed,
                               const io::Reading& how, const std::vector<std::string>& ignored_fields) {
  size_t seen = 0;
  int64_t tokens = 0;  // Four times what is needed are read, to draw from.
  const std::vector<Chat> chats =
      read(file, {.answers = false}, how, ignored_fields, [&](const std::vector<Chat>& all) {
        for (; seen < all.size(); ++seen) tokens += std::min(length, std::ssize(all[seen].ids));
        return tokens >= 4 * count * length;
      });
  TokenIds all;
  for (const int64_t i : Random(seed).permutation(std::ssize(chats))) {
    if (std::ssize(all) == count * length) break;
    std::ranges::copy(numbered(chats[i].ids, chats[i].images, length - all.size() % length), std::back_inserter(all));
  }
  require(std::ssize(all) == count * length,
          "too few conversations: {} gives {} windows of {} tokens, and this run needs {}, the held-out ones included. "
          "Give more, or lower --samples or --window.",
          file.string(), std::ssize(all) / length, length, count);
  return at::tensor(all).view({count, length});
}

std::string ShownChats::hash() const {
  std::string all;
  for (const int64_t image : shown_) all += (*store_)[image].hash;
  return io::sha256(all);
}

at::Tensor ShownChats::embeddings(const LanguageModel& model, const EventSink& sink) const {
  if (shown_.empty()) return {};
  const c10::NoGradGuard no_grad;
  const VisionTower tower(model.config().vision, [&](const std::string& name) { return model.load(name); });
  tower.prepare(codec_.patches_in_tile());
  Progress progress(sink, "looking at the images", static_cast<double>(rows_));
  std::vector<at::Tensor> rows;
  for (const int64_t image : shown_) {
    for (const at::Tensor& tile : store_->tiles({image})[0].split(1)) {
      rows.push_back(tower.tokens(codec_.processor().normalised(tile).to(model.device())));
      progress.advance(static_cast<double>(codec_.tokens_in_tile()));
    }
  }
  return at::cat(rows);
}

}  // namespace palmette::language
