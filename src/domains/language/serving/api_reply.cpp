#include "domains/language/serving/api_reply.h"

#include <random>

#include "domains/language/serving/tool_calls.h"

namespace palmette::language {
namespace {

std::string compact(const io::Json& value) { return value.dump(-1, ' ', false, io::Json::error_handler_t::replace); }

/// Nine letters and digits, which is all that Mistral's templates take as the id of a call.
std::string random_id() { return fmt::format("c{:08x}", std::random_device()()); }

/// Puts pieces together as the API's objects.
class Transcriber {
 public:
  Transcriber(const ApiRequest& request, std::shared_ptr<Answers> answers)
      : is_chat_(request.is_chat),
        streams_(request.streams),
        prompt_tokens_(request.prompt_tokens),
        answers_(std::move(answers)),
        readers_(request.choices.size(), CallReader(request.tools)),
        texts_(request.choices.size()),
        whole_(request.choices.size()),
        head_({{"id", (is_chat_ ? "chatcmpl-" : "cmpl-") + random_id() + random_id()},
               {"object", is_chat_ ? (streams_ ? "chat.completion.chunk" : "chat.completion") : "text_completion"},
               {"created", std::time(nullptr)},
               {"model", request.model}}) {}
  Transcriber(const Transcriber&) = delete;
  Transcriber& operator=(const Transcriber&) = delete;
  ~Transcriber() { answers_->is_abandoned = true; }

  [[nodiscard]] bool is_done() const { return done_ == texts_.size(); }

  /// Waits a little, and returns the events of what has come, if it streams.
  std::string advance() {
    std::string events;
    for (const Answers::Piece& piece : answers_->take()) {
      const bool is_last = !piece.stop_reason.empty();
      const std::string text = readers_[piece.index].add(piece.text, is_last);
      texts_[piece.index] += text;
      if (streams_ && (is_last || piece.tokens == 1 || !text.empty()))
        events += event_of(with(io::Json::array({choice(piece, text)})));
      if (!is_last) continue;
      whole_[piece.index] = choice(piece, texts_[piece.index]);
      ++done_;
      tokens_ += piece.tokens;
      if (piece.index == 0) reused_tokens_ = piece.reused_tokens;
    }
    return events;
  }

  /// The last object, which has the counts of tokens.
  [[nodiscard]] io::Json ending() const {
    io::Json all = with(streams_ ? io::Json::array() : io::Json(whole_));
    all["usage"] = {{"prompt_tokens", prompt_tokens_},
                    {"completion_tokens", tokens_},
                    {"total_tokens", prompt_tokens_ + tokens_},
                    {"prompt_tokens_details", {{"cached_tokens", reused_tokens_}}}};
    return all;
  }

  static std::string event_of(const io::Json& value) { return "data: " + compact(value) + "\n\n"; }

 private:
  [[nodiscard]] io::Json with(const io::Json& choices) const {
    io::Json all = head_;
    all["choices"] = choices;
    return all;
  }

  [[nodiscard]] io::Json choice(const Answers::Piece& piece, const std::string& text) const {
    const std::vector<CallReader::Call>& calls = readers_[piece.index].calls;
    io::Json one = {{"index", piece.index}, {"logprobs", nullptr}, {"finish_reason", nullptr}};
    if (!piece.stop_reason.empty())
      one["finish_reason"] = piece.stop_reason == "length" ? "length" : (calls.empty() ? "stop" : "tool_calls");
    if (!is_chat_) {
      one["text"] = text;
      return one;
    }
    io::Json& message = one[streams_ ? "delta" : "message"] = {
        {"content", text.empty() && !calls.empty() ? io::Json() : io::Json(text)}};
    if (!streams_ || piece.tokens == 1) message["role"] = "assistant";
    for (size_t i = 0; i < calls.size(); ++i) {
      message["tool_calls"][i] = {{"id", random_id()},
                                  {"type", "function"},
                                  {"function", {{"name", calls[i].name}, {"arguments", calls[i].arguments}}}};
      if (streams_) message["tool_calls"][i]["index"] = i;
    }
    return one;
  }

  bool is_chat_, streams_;
  int64_t prompt_tokens_, tokens_ = 0, reused_tokens_ = 0;
  std::shared_ptr<Answers> answers_;
  std::vector<CallReader> readers_;
  std::vector<std::string> texts_;
  std::vector<io::Json> whole_;
  io::Json head_;
  size_t done_ = 0;
};

}  // namespace

HttpReply error_reply(int status, const std::string& text) {
  const char* type = status >= 500 ? "server_error" : (status == 429 ? "rate_limit_error" : "invalid_request_error");
  const io::Json code =
      text.find("context length") != std::string::npos ? io::Json("context_length_exceeded") : io::Json();
  return {status, compact({{"error", {{"message", text}, {"type", type}, {"param", nullptr}, {"code", code}}}})};
}

HttpReply answer_reply(const ApiRequest& request, const std::shared_ptr<Answers>& answers,
                       const std::function<bool()>& is_closed) {
  const auto own = std::make_shared<Transcriber>(request, answers);
  if (!request.streams) {
    while (!own->is_done() && !is_closed()) own->advance();
    return own->is_done() ? HttpReply{.json = compact(own->ending())}
                          : error_reply(400, "the client has closed its side of the connection");
  }
  return {.events = [own, with_usage = request.streams_usage](const HttpReply::Send& send) {
    try {
      while (!own->is_done()) {
        if (!send(own->advance())) return;
      }
      send((with_usage ? Transcriber::event_of(own->ending()) : "") + "data: [DONE]\n\n");
    } catch (const RunError& error) {
      send("data: " + error_reply(500, error.what()).json + "\n\n");
    }
  }};
}

}  // namespace palmette::language
