#include "domains/language/inference/completion_writer.h"

namespace palmette::language {

CompletionWriter::CompletionWriter(const Detokenizer& detokenizer, const TokenIds& prompt,
                                   std::vector<std::string> stops)
    : completion{.prompt_tokens = std::ssize(prompt), .prompt_ids = prompt},
      stream_(detokenizer),
      stops_(std::move(stops)) {
  for (const int64_t id : prompt) stream_.push(id);  // A token's text depends on whether any came before it.
}

std::string CompletionWriter::add(int64_t token, const std::string& ending) {
  std::string& text = completion.text;
  completion.ids.push_back(token);
  completion.stop_reason = ending;
  if (ending != "token") text += stream_.push(token);
  if (!ending.empty()) text += stream_.finish();
  size_t cut = std::string::npos;
  for (const std::string& stop : stops_) cut = std::min(cut, text.find(stop, settled_));
  if (cut != std::string::npos) {
    text.resize(cut);
    completion.stop_reason = "text";
  }
  const auto may_begin = [&](const std::string& stop) {
    return stop.starts_with(std::string_view(text).substr(settled_));
  };
  const size_t begin = settled_;
  while (settled_ < text.size() && (!completion.stop_reason.empty() || std::ranges::none_of(stops_, may_begin)))
    ++settled_;
  return text.substr(begin, settled_ - begin);
}

}  // namespace palmette::language
