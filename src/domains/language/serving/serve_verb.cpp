// `palmette serve`: a model behind OpenAI's API.
#include <c10/util/ScopeExit.h>

#include "core/plain_tensors.h"
#include "core/text.h"
#include "domains/language/inference/drawing.h"
#include "domains/language/inference/template_field.h"
#include "domains/language/model/memory_use.h"
#include "domains/language/serving/api_reply.h"
#include "io/sha256.h"

namespace palmette::language {
namespace {

struct ServeOptions : GenerateOptions {
  std::string host = "127.0.0.1", name, key = environment("PALMETTE_API_KEY");
  int64_t port = 8000, queue = 64, patience = 30;
  double largest_body = 4;
  std::optional<int64_t> context;
};

bool is_loopback(std::string_view host) {
  const bool is_numeric = host.find_first_not_of(".0123456789") == std::string::npos;
  return host == "localhost" || host == "::1" || host == "[::1]" || (is_numeric && host.starts_with("127."));
}

class Service {
 public:
  Service(const ServeOptions& options, const LoadedModel& loaded)
      : options_(options),
        loaded_(loaded),
        name_(options.name.empty() ? options.model : options.name),
        context_(options.context.value_or(std::min<int64_t>(loaded.config.context, 8192))),
        queue_(loaded, batch(), options.queue) {
    require(context_ >= 2 && context_ <= loaded.config.context, "--context is {}, outside [2, {}]", context_,
            loaded.config.context);
    require_memory(cache_bytes(loaded.config, context_), loaded.current.device,
                   fmt::format("a --context of {}", context_), "Lower it.");
  }

  [[nodiscard]] int64_t batch() const { return options_.batch.value_or(16); }
  [[nodiscard]] RequestQueue& queue() { return queue_; }

  /// Without a key, a web page could have its visitor's browser call a server on loopback, also under the page's own
  /// name.
  [[nodiscard]] HttpReply admit(const HttpRequest& request) const {
    if (!options_.key.empty()) {  // Hashes are compared, so that the time tells nothing about the key.
      const bool has_key = io::sha256(request.header("Authorization")) == io::sha256("Bearer " + options_.key);
      return has_key ? HttpReply() : error_reply(401, "the header 'Authorization: Bearer KEY' is missing or wrong");
    }
    const std::string host = request.header("Host");
    const bool is_renamed = is_loopback(options_.host) && !host.empty() &&
                            !is_loopback(host.ends_with(']') ? host : host.substr(0, host.rfind(':')));
    if (!is_renamed && request.header("Origin").empty()) return {};
    return error_reply(403,
                       "a request from a web page, or to another name than localhost, needs a server with a --key");
  }

  HttpReply answer(const HttpRequest& request) {
    const std::string call = request.method + " " + request.path.substr(request.path.starts_with("/v1/") ? 3 : 0);
    const io::Json card = {{"id", name_},
                           {"object", "model"},
                           {"created", started_},
                           {"owned_by", "palmette"},
                           {"max_model_len", context_}};
    if (call == "GET /health") return {.json = "{}"};
    if (call == "GET /models") return {.json = io::to_text({{"object", "list"}, {"data", io::Json::array({card})}})};
    if (call == "GET /models/" + name_) return {.json = io::to_text(card)};
    if (call != "POST /completions" && call != "POST /chat/completions")
      return error_reply(404, "there are GET /v1/models, POST /v1/completions and POST /v1/chat/completions");
    try {
      ApiRequest asked = io::reading("the request", [&] {
        return ApiRequest(request.body, call != "POST /completions", loaded_, context_, batch() + options_.queue);
      });
      if (!options_.name.empty() && !asked.model.empty() && asked.model != name_)
        return error_reply(404, fmt::format("there is no model '{:.80}', only '{}'", asked.model, name_));
      asked.model = name_;
      const std::shared_ptr<Answers> answers = queue_.submit(asked.choices, asked.stops);
      return answers ? answer_reply(asked, answers, request.is_closed)
                     : error_reply(429, "the queue is full. Try again later.");
    } catch (const InputError& error) {
      return error_reply(400, error.what());
    } catch (const std::exception& error) {
      return error_reply(500, error.what());
    }
  }

 private:
  const ServeOptions& options_;
  const LoadedModel& loaded_;
  std::string name_;
  int64_t context_;
  std::time_t started_ = std::time(nullptr);
  RequestQueue queue_;
};

verbs::Outcome run_serve(const ServeOptions& options, const verbs::Call& call) {
  constexpr int64_t kSpareConnections = 32;  // For clients that are idle or slow, and those that are turned away.
  const PlainTensors plain;
  const auto require_within = [](const char* flag, auto value, double least, double most) {
    require(value >= least && value <= most, "{} is {}, outside [{}, {}]", flag, value, least, most);
  };
  require_within("--port", options.port, 0, 65535);
  require_within("--batch", options.batch.value_or(1), 1, 1024);
  require_within("--queue", options.queue, 0, 1024);
  require_within("--max-body", options.largest_body, 0.001, 64);
  require_within("--timeout", options.patience, 1, 3600);
  const LoadedModel loaded(options, /*needs_template=*/false, call.sink);
  Service service(options, loaded);
  const HttpServer server(
      {options.host, static_cast<int>(options.port), static_cast<size_t>(options.largest_body * 1e6),
       static_cast<size_t>(service.batch() + options.queue + kSpareConnections), static_cast<int>(options.patience)},
      {std::bind_front(&Service::admit, &service), std::bind_front(&Service::answer, &service),
       [](int status, const std::string& text) { return error_reply(status, text).json; }});
  const auto close = c10::make_scope_exit([&] { service.queue().close(); });
  if (!is_loopback(options.host) && options.key.empty())
    emit(call.sink, Event::Kind::kWarning, "anyone who reaches this address can use the model. Give a --key.");
  const std::string host = options.host.find(':') != std::string::npos ? "[" + options.host + "]" : options.host;
  emit(call.sink, Event::Kind::kNote, fmt::format("serving at http://{}:{}/v1", host, server.port()));
  for (;; service.queue().work()) emit(call.sink, Event::Kind::kText, "");  // The sink ends it, by throwing.
}

bool register_serve() {
  using O = ServeOptions;
  verbs::VerbTable<O> table({.name = "serve",
                             .function = "serve",
                             .summary = "Serve a model through OpenAI's API",
                             .details = "It runs until it is interrupted.",
                             .after_stop = "the server has stopped"});
  table.model()
      .field(&O::host, {"host", "--host", "ADDRESS", "Where it listens; 0.0.0.0 is everywhere [127.0.0.1]"})
      .field(&O::port, {"port", "--port", "P", "0 takes a free one [8000]"})
      .field(&O::key, {"key", "--key", "KEY", "What clients must give as their API key [PALMETTE_API_KEY, or none]"})
      .field(&O::name,
             {"name", "--name", "NAME", "The model's name, which requests must then give [MODEL, and any will do]"})
      .field(&O::chat_template, template_field())
      .group("Limits")
      .field(&O::batch, {"batch", "--batch", "N", "The most completions that run at once [16]"})
      .field(&O::queue, {"queue", "--queue", "N", "The most that wait besides [64]"})
      .field(&O::context, {"context", "--context", "T",
                           "Tokens of a prompt and its answer [8192, or the model's context if shorter]"})
      .field(&O::largest_body, {"max_body", "--max-body", "MB", "The largest request [4]"})
      .field(&O::patience, {"timeout", "--timeout", "S", "After so many seconds of silence a client is dropped [30]"})
      .field(&O::prefix_memory,
             {"prefix_memory", "--prefix-memory", "GB", "For the starts that prompts share; 0 keeps none [0.5]"});
  return sampling_fields(table).device().runs({}, run_serve);
}

const bool kServeVerb = register_serve();

}  // namespace
}  // namespace palmette::language
