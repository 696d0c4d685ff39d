#include "io/tables/fields.h"

#include <fmt/ranges.h>

#include "core/progress.h"
#include "core/text.h"

namespace palmette::io {
namespace {

std::string plain_field_name(std::string_view name) { return lower_case(trimmed(name)); }

std::string listed_fields(const std::set<std::string>& names) {
  return fmt::format("{:.400}", fmt::format("'{}'", fmt::join(names, "', '")));
}

}  // namespace

bool is_bookkeeping(const std::string& name) {
  // clang-format off
  static const std::set<std::string> kNames = {
      "id", "idx", "ind", "index", "uid", "uuid", "guid", "qid", "hash", "row", "__index_level_0__", "unnamed: 0",
      "source", "src", "origin", "dataset", "subset", "split", "url", "license", "licence", "author", "annotator",
      "model", "generator", "version", "date", "time", "timestamp", "created", "created_at", "updated_at",
      "category", "categories", "subcategory", "topic", "subject", "domain", "type", "tag", "tags", "lang", "language",
      "note", "notes", "remarks", "comment", "comments",
      "difficulty", "level", "meta", "metadata", "length", "num_tokens", "n_tokens", "num_turns", "token_count",
      "dataset_name", "model_name", "task_name", "task_type", "split_type", "question_type", "problem_type"};
  // clang-format on
  const auto ends_with = [&](const char* end) { return name.ends_with(end); };
  return kNames.contains(name) ||
         std::ranges::any_of(std::array{"_id", "-id", "_uuid", "_hash", "_source", "_dataset", "_model"}, ends_with);
}

void SplitCheck::see(std::string_view split) {
  const std::string name = lower_case(split);
  trains_ |= name.starts_with("train");
  if (name.starts_with("test") || name.starts_with("val") || name == "dev" || name == "eval") held_out_ = name;
  require(!trains_ || held_out_.empty(),
          "'split' is train in some records and {:.20} in others, which would be trained on too. Save each part in a "
          "file of its own.",
          held_out_);
}

bool is_blank(const Json& value) {
  if (value.is_structured()) return std::all_of(value.begin(), value.end(), is_blank);
  return value.is_string() ? trimmed(value.get_ref<const std::string&>()).empty() : value.is_null();
}

FieldAudit::FieldAudit(const std::vector<std::string>& ignored, std::string setting) : setting_(std::move(setting)) {
  for (const std::string& name : ignored) ignored_.insert(plain_field_name(name));
}

std::string FieldAudit::remedy(const std::set<std::string>& names) const {
  const char* them = names.size() == 1 ? "it" : "them";
  if (setting_.empty()) return fmt::format("Leave {} out.", them);
  if (setting_.starts_with("--")) {
    return fmt::format("To leave {} out, give {} {:.400}.", them, setting_,
                       fmt::to_string(fmt::join(names, " " + setting_ + " ")));
  }
  std::set<std::string> all = ignored_;
  all.insert(names.begin(), names.end());
  return fmt::format("To leave {} out, set {} = {:.400}.", them, setting_,
                     fmt::to_string(std::vector(all.begin(), all.end())));
}

bool FieldAudit::ignores(const std::string& name) const {
  static const std::set<std::string> kOptional = {"system",
                                                  "system_prompt",
                                                  "system_message",
                                                  "weight",
                                                  "train",
                                                  "training",
                                                  "loss",
                                                  "label",
                                                  "index",
                                                  "split",
                                                  "function_call",
                                                  "tools",
                                                  "functions",
                                                  "documents",
                                                  "chat_template_kwargs",
                                                  "reasoning_content",
                                                  "reasoning",
                                                  "thinking"};
  return ignored_.contains(name) || (ignored_.contains("*") && kOptional.contains(name));
}

void FieldAudit::require_ignored_seen() const {
  for (const std::string& name : ignored_)
    require(name == "*" || seen_ignored_.contains(name),
            "{} names '{}', which is no field that could be left out of any record", setting_, name);
}

void FieldAudit::report(const std::string& origin, const EventSink& sink) const {
  std::vector<std::string> groups;
  const auto add = [&](const std::set<std::string>& names, const std::string& reason) {
    if (!names.empty()) groups.push_back(fmt::format("{} ({})", listed_fields(names), reason));
  };
  add(seen_ignored_, "by " + setting_);
  add(bookkeeping_, "bookkeeping");
  add(blank_, "where empty");
  add(repeated_, "repeating what was read");
  add(passed_on_, "only the reward function gets these");
  if (!groups.empty())
    emit(sink, Event::Kind::kNote, fmt::format("fields left out of {}: {}", origin, fmt::join(groups, "; ")));
}

RecordFields::RecordFields(const Json& record, FieldAudit& audit, AsWritten written)
    : record_(record), audit_(audit), written_(std::move(written)), objects_({&record}) {
  if (!record.is_object()) refuse("expected an object and found {}", excerpt(record));
}

const Json* RecordFields::search(const Json& object, Names names, bool essential) const {
  if (!object.is_object()) return nullptr;
  const Json* blank = nullptr;
  for (const char* name : names) {
    const std::string wanted = lower_case(name);
    if (!essential && audit_.ignores(wanted)) continue;
    for (const auto& item : object.items()) {
      if (item.value().is_null() || plain_field_name(item.key()) != wanted) continue;
      if (!is_blank(item.value())) return &item.value();
      if (blank == nullptr) blank = &item.value();
    }
  }
  return blank;
}

const Json* RecordFields::use(const Json& object, const Json* member) {
  if (object.is_object()) objects_.insert(&object);
  if (member != nullptr) used_.insert(member);
  return member;
}

const Json* RecordFields::find(const Json& object, Names names) const { return search(object, names, false); }

const Json* RecordFields::take(const Json& object, Names names) { return use(object, find(object, names)); }

const Json* RecordFields::take_essential(const Json& object, Names names) {
  return use(object, search(object, names, true));
}

OrderedJson RecordFields::as_written(const Json& value) {
  if (!written_ || !value.is_structured()) return value;
  const std::function<void(const Json&, const OrderedJson&)> pair = [&](const Json& own, const OrderedJson& twin) {
    if (!own.is_structured()) return;
    twins_[&own] = &twin;
    for (size_t i = 0; const auto& item : twin.items()) pair(own.is_array() ? own[i++] : own[item.key()], item.value());
  };
  if (twins_.empty()) pair(record_, ordered_ = written_());
  return *twins_.at(&value);
}

void RecordFields::allow(Names names) { allowed_.insert(names.begin(), names.end()); }

void RecordFields::repeats(Json value) { repeated_.push_back(std::move(value)); }

void RecordFields::pass_on(Names except) { not_passed_on_.emplace(except.begin(), except.end()); }

std::set<std::string>* RecordFields::list_for(const std::string& name, const Json& value, bool outermost) const {
  if (audit_.ignored_.contains(name)) return &audit_.seen_ignored_;
  // A table's column of lists, such as the tools, often holds them as JSON text.
  if (is_blank(value) || value == "[]" || value == "{}") return &audit_.blank_;
  if (outermost && not_passed_on_ && !not_passed_on_->contains(name)) return &audit_.passed_on_;
  if (is_bookkeeping(name) || allowed_.contains(name)) return &audit_.bookkeeping_;
  if (audit_.ignored_.contains("*")) return &audit_.seen_ignored_;
  if (!outermost) return nullptr;
  const Json plain = value.is_string() ? Json(trimmed(value.get_ref<const std::string&>())) : value;
  const bool copies =
      value.is_structured() && std::ranges::any_of(used_, [&](const Json* used) { return *used == value; });
  return copies || std::ranges::find(repeated_, plain) != repeated_.end() ? &audit_.repeated_ : nullptr;
}

void RecordFields::finish() {
  std::set<std::string> unread;
  for (const Json* object : objects_) {
    for (const auto& item : object->items()) {
      if (used_.contains(&item.value())) continue;
      const std::string name = plain_field_name(item.key());
      std::set<std::string>* list = list_for(name, item.value(), object == &record_);
      (list != nullptr ? *list : unread).insert(name);
    }
  }
  if (unread.empty()) return;
  refuse("the field{} {} would not be used, and may change what the record means. {}", unread.size() == 1 ? "" : "s",
         listed_fields(unread), audit_.remedy(unread));
}

}  // namespace palmette::io
