// `palmette chat`: a conversation in the terminal.
#include <poll.h>
#include <unistd.h>

#include "core/plain_tensors.h"
#include "core/text.h"
#include "domains/language/inference/completion_writer.h"
#include "domains/language/inference/drawing.h"
#include "domains/language/inference/template_field.h"
#include "domains/language/serving/loaded_model.h"
#include "io/text/encoding.h"

namespace palmette::language {
namespace {

struct ChatOptions : GenerateOptions {
  std::vector<std::string> turns;  ///< The user's, which Python gives in place of standard input.
};

/// Standard input by lines. While it waits, the sink can still stop the job.
class TypedLines {
 public:
  explicit TypedLines(EventSink sink) : sink_(std::move(sink)) {}

  std::optional<std::string> next() {
    constexpr int kPatience = 100;  // In milliseconds.
    if (::isatty(STDIN_FILENO) == 1) fmt::print(stderr, "> ");
    while (!ended_ && pending_.find('\n') == std::string::npos) {
      emit(sink_, Event::Kind::kText, "");
      pollfd input{.fd = STDIN_FILENO, .events = POLLIN};
      if (::poll(&input, 1, kPatience) <= 0) continue;
      std::array<char, 1 << 16> bytes{};
      const ssize_t count = ::read(STDIN_FILENO, bytes.data(), bytes.size());
      ended_ = count <= 0;
      pending_.append(bytes.data(), std::max<ssize_t>(count, 0));
      require(pending_.size() <= jinja::kLargestValue, "a line is longer than {} MiB", jinja::kLargestValue >> 20);
    }
    if (pending_.empty()) return std::nullopt;
    const std::string line = pending_.substr(0, pending_.find('\n'));
    pending_.erase(0, line.size() + 1);
    return std::string(trimmed(line));
  }

 private:
  EventSink sink_;
  std::string pending_;
  bool ended_ = false;
};

class Chatting {
 public:
  Chatting(const GenerateOptions& options, const EventSink& sink)
      : options_(options),
        sink_(sink),
        loaded_(options, /*needs_template=*/true, sink),
        batcher_(loaded_.decoder, 1, loaded_.prefixes.get()),
        seeds_(options.seed.value_or(0)) {
    reset();
  }

  void reset() {
    talk_.turns = options_.system ? std::vector<Turn>{{"system", *options_.system}} : std::vector<Turn>();
  }

  void answer(const std::string& line) {
    constexpr int64_t kChunk = 256;
    require(io::valid_utf8_prefix(line) == line.size(), "that line is not valid UTF-8");
    Conversation talk = talk_;
    talk.turns.push_back({"user", line});
    Request request = loaded_.drawing;
    request.prompt = fitted_prompt(talk);
    request.tokens = std::min(most_tokens(), loaded_.config.context + 1 - std::ssize(request.prompt));
    request.seed = seeds_.next();
    CompletionWriter writer(loaded_.detokenizer, request.prompt, {});
    const Completion& said = writer.completion;
    request.take = [&](int64_t token) {
      const bool is_last = std::ssize(said.ids) + 1 == request.tokens;
      emit(sink_, Event::Kind::kText, writer.add(token, loaded_.ends_at(token) ? "token" : (is_last ? "length" : "")));
      return said.stop_reason.empty();
    };
    batcher_.require_fits(request);
    batcher_.add(request, Batcher::Keeps::kAll);
    while (batcher_.read(kChunk)) emit(sink_, Event::Kind::kText, "");
    while (!batcher_.is_idle()) batcher_.decode();
    emit(sink_, Event::Kind::kText, "\n");
    if (said.stop_reason == "length")
      emit(sink_, Event::Kind::kNote, fmt::format("the answer was cut off after {} tokens", request.tokens));
    talk.turns.push_back({"assistant", std::string(trimmed(said.text))});
    talk_ = talk;
  }

  [[nodiscard]] io::Json messages() const {
    io::Json all = io::Json::array();
    for (const Turn& turn : talk_.turns) all.push_back({{"role", turn.role}, {"content", turn.text}});
    return all;
  }

 private:
  [[nodiscard]] int64_t most_tokens() const { return options_.tokens.value_or(1024); }

  /// Drops the oldest questions and answers until the context has room for an answer.
  TokenIds fitted_prompt(Conversation& talk) const {
    if (!loaded_.codec) refuse("the model has no chat template");
    const ChatCodec& codec = *loaded_.codec;
    const int64_t context = loaded_.config.context, first = options_.system ? 1 : 0;
    for (size_t dropped = 0;; dropped += 2) {
      const TokenIds ids = codec.prompt(codec.dialogue_of(talk, true));
      if (std::ssize(ids) + std::min(most_tokens(), context / 4) <= context || std::ssize(talk.turns) == first + 1) {
        require(!ids.empty() && std::ssize(ids) <= context, "that has {} tokens, and the model's context is {}",
                ids.size(), context);
        if (dropped > 0)
          emit(sink_, Event::Kind::kNote,
               fmt::format("the context is full, so the oldest {} turns are forgotten", dropped));
        return ids;
      }
      talk.turns.erase(talk.turns.begin() + first, talk.turns.begin() + first + 2);
    }
  }

  const GenerateOptions& options_;
  const EventSink& sink_;
  LoadedModel loaded_;
  Batcher batcher_;
  Random seeds_;
  Conversation talk_;
};

void answer_typed_lines(Chatting& chatting, const EventSink& sink) {
  emit(sink, Event::Kind::kNote, "type a line for each turn. /reset starts again, and /quit or Ctrl-D ends.");
  TypedLines lines(sink);
  for (std::optional<std::string> line; (line = lines.next()) && line != "/quit" && line != "/exit";) {
    try {
      if (line == "/reset") chatting.reset();
      if (line != "/reset" && line != "") chatting.answer(*line);
    } catch (const InputError& error) {
      if (::isatty(STDIN_FILENO) == 0) throw;
      emit(sink, Event::Kind::kWarning, error.what());
    }
  }
}

verbs::Outcome run_chat(const ChatOptions& options, const verbs::Call& call) {
  const PlainTensors plain;
  require(options.tokens.value_or(1) >= 1, "--tokens must be at least 1");
  Chatting chatting(options, call.sink);
  for (const std::string& turn : options.turns) chatting.answer(turn);
  if (call.front_end == verbs::FrontEnd::kCommand) answer_typed_lines(chatting, call.sink);
  return {{{"messages", chatting.messages()}}};
}

bool register_chat() {
  using O = ChatOptions;
  verbs::VerbTable<O> table({.name = "chat",
                             .function = "chat",
                             .summary = "Talk to a model, turn by turn",
                             .streams = true,
                             .after_stop = "the conversation has ended"});
  table.model()
      .field(&O::turns, {.name = "turns",
                         .help = "What the user says, each after the answer to the last",
                         .need = verbs::Need::kRequired,
                         .front_end = verbs::FrontEnd::kPython})
      .field(
          &O::system,
          {.name = "system", .flag = "--system", .placeholder = "TEXT", .help = "A system turn", .allows_empty = true})
      .field(&O::chat_template, template_field())
      .field(&O::tokens, {"tokens", "--tokens", "N", "The most tokens in an answer [1024]"})
      .field(&O::prefix_memory,
             {"prefix_memory", "--prefix-memory", "GB", "For the earlier turns, which are otherwise read again [0.5]"});
  return sampling_fields(table)
      .field(&O::seed, {"seed", "--seed", "N", "For the draws [0]"})
      .device()
      .runs({{"messages", "list[dict[str, str]]"}}, run_chat);
}

const bool kChatVerb = register_chat();

}  // namespace
}  // namespace palmette::language
