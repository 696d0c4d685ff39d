#include "domains/language/serving/api_request.h"

#include <fmt/ranges.h>

#include <random>

#include "domains/language/text/windows.h"

namespace palmette::language {
namespace {

/// Refuses a field that is not known, or that asks for what the server cannot do.
void require_honoured(const io::Json& body, bool is_chat) {
  static const std::set<std::string> kRead = {"model",
                                              "max_tokens",
                                              "max_completion_tokens",
                                              "temperature",
                                              "top_p",
                                              "top_k",
                                              "n",
                                              "seed",
                                              "stop",
                                              "stream",
                                              "stream_options",
                                              "presence_penalty",
                                              "frequency_penalty",
                                              "repetition_penalty",
                                              "user",
                                              "metadata",
                                              "store",
                                              "service_tier",
                                              "safety_identifier",
                                              "prompt_cache_key"};
  static const std::set<std::string> kOfChats = {"messages", "tools", "documents", "chat_template_kwargs",
                                                 "reasoning_effort"};
  static const std::map<std::string, io::Json> kOnly = {{"logprobs", io::Json::array({false})},
                                                        {"top_logprobs", io::Json::array({0})},
                                                        {"parallel_tool_calls", io::Json::array({true})},
                                                        {"echo", io::Json::array({false})},
                                                        {"best_of", io::Json::array({1})},
                                                        {"suffix", io::Json::array({""})},
                                                        {"logit_bias", io::Json::array({io::Json::object()})},
                                                        {"tool_choice", io::Json::array({"auto", "none"})},
                                                        {"response_format", io::Json::array({{{"type", "text"}}})}};
  for (const auto& item : body.items()) {
    const std::string& key = item.key();
    if (item.value().is_null() || kRead.contains(key) || (is_chat ? kOfChats.contains(key) : key == "prompt")) continue;
    require(kOnly.contains(key), "the field '{:.60}' is not supported", key);
    require(std::ranges::count(kOnly.at(key), item.value()) > 0, "'{}' is {}, and only {} is supported", key,
            io::excerpt(item.value()), kOnly.at(key).dump());
  }
}

double number_within(const io::Json& body, const char* key, double usual, double least, double most) {
  const double value = io::value_or(body, key, usual);
  require(value >= least && value <= most, "'{}' is {}, outside [{}, {}]", key, value, least, most);
  return value;
}

Request drawing_in(const io::Json& body, Request usual) {
  const int64_t top_k = io::value_or(body, "top_k", usual.sampling.top_k);
  const bool is_filtered = io::value_or<int64_t>(body, "top_k", 0) > 0 || io::value_or(body, "top_p", 1.0) < 1;
  const double temperature = usual.sampling.temperature == 0 && is_filtered ? 1 : usual.sampling.temperature;
  usual.sampling = {.temperature = number_within(body, "temperature", temperature, 0, std::max(2.0, temperature)),
                    .top_k = top_k > 0 ? top_k : INT64_MAX,
                    .top_p = std::max(number_within(body, "top_p", usual.sampling.top_p, 0, 1), 1e-12)};
  usual.penalties = {.repetition = number_within(body, "repetition_penalty", usual.penalties.repetition, 0.01, 100),
                     .presence = number_within(body, "presence_penalty", 0, -2, 2),
                     .frequency = number_within(body, "frequency_penalty", 0, -2, 2)};
  return usual;
}

std::vector<TokenIds> prompts_in(const io::Json& body, const Tokenizer& tokenizer, int64_t most) {
  const io::Json& given = io::member(body, "prompt");
  const bool is_list = given.is_array() && !given.empty() && !given[0].is_number();
  require(!is_list || std::ssize(given) <= most, "'prompt' has {} items, and the server takes {} at once", given.size(),
          most);
  std::vector<TokenIds> all;
  for (const io::Json& prompt : is_list ? given : io::Json::array({given})) {
    require(prompt.is_string() || (prompt.is_array() && std::ranges::all_of(prompt, &io::Json::is_number_unsigned)),
            "'prompt' is {}, not a text, a list of token ids, or a list of either", io::excerpt(prompt));
    all.push_back(prompt.is_string() ? tokenizer.encode(prompt.get<std::string>()) : prompt.get<TokenIds>());
    require(std::ranges::all_of(all.back(), [](int64_t id) { return id >= 0; }),
            "'prompt' has an id beyond the model's tokens");
  }
  return all;
}

/// Returns the conversation of a body. Unlike a file to train on, a message may have fields that no template shows.
Conversation conversation_in(const io::OrderedJson& body) {
  require(body.contains("messages") && body["messages"].is_array(), "'messages' must be a list");
  io::OrderedJson written = io::OrderedJson::object();
  for (const char* key : {"messages", "tools", "documents", "chat_template_kwargs"}) {
    if (body.contains(key)) written[key] = body[key];
  }
  for (io::OrderedJson& message : written["messages"]) {
    const bool has_image =
        message.contains("content") &&
        std::ranges::any_of(message["content"], [](const io::OrderedJson& part) { return part.contains("image_url"); });
    require(!has_image, "the server reads only text, and a message has an image");
    if (message.is_object() && message["content"].is_null()) message["content"] = "";
  }
  const io::Json record = written;
  io::FieldAudit audit({}, "");
  io::RecordFields fields(record, audit, [&] { return written; });
  fields.allow({"name", "refusal", "annotations", "audio", "cache_control"});
  Conversation conversation = parse_conversation(fields, RecordUse::kPrompts, /*sees=*/false);
  fields.finish();
  if (body.contains("reasoning_effort")) conversation.variables["reasoning_effort"] = body["reasoning_effort"];
  return conversation;
}

}  // namespace

ApiRequest::ApiRequest(std::string_view text, bool chat, const LoadedModel& loaded, int64_t context,
                       int64_t most_choices)
    : is_chat(chat) {
  constexpr size_t kMostStops = 16, kLongestStop = 256;
  const io::OrderedJson ordered = io::parse_ordered(text, "the body");
  const io::Json body = io::parse_record(text, "the body");
  require(body.is_object(), "the body must be a JSON object");
  require_honoured(body, is_chat);
  model = io::text_of(body, "model");
  streams = io::value_or(body, "stream", false);
  streams_usage = io::value_or(io::member(body, "stream_options"), "include_usage", false);
  for (const io::Json& stop : io::member(body, "stop")) {
    require(stop.is_string() && stops.emplace_back(stop).size() - 1 < kLongestStop && stops.size() <= kMostStops,
            "'stop' takes up to {} texts of 1 to {} bytes", kMostStops, kLongestStop);
  }
  std::vector<TokenIds> prompts;
  if (is_chat) {
    if (!loaded.codec) refuse("this model has no chat template. Use /v1/completions, or serve it with --template.");
    const Dialogue dialogue = loaded.codec->dialogue_of(conversation_in(ordered), true);
    std::set<std::string> lost = loaded.codec->fields_left_out(dialogue, true);
    lost.erase("reasoning_content");  // Earlier reasoning is usually dropped.
    require(lost.empty(), "this model's chat template has no place for '{}'", fmt::join(lost, "', '"));
    lost = roles_left_out(loaded.codec->chat_template(), dialogue);
    require(lost.empty(), "this model's chat template leaves out a message with the role '{}'",
            fmt::join(lost, "', '"));
    prompts = {loaded.codec->prompt(dialogue)};
    for (const io::Json& tool : io::member(body, "tool_choice") != "none" ? io::member(body, "tools") : io::Json())
      tools.insert(io::text_of(tool.contains("function") ? tool["function"] : tool, "name"));
  } else {
    prompts = prompts_in(body, loaded.tokenizer, most_choices);
  }
  const auto copies = io::value_or<int64_t>(body, "n", 1);
  require(copies >= 1 && copies <= most_choices / std::ssize(prompts),
          "'n' is {}, and the server takes 1 to {} completions at once", copies, most_choices);
  const char* limit = io::member(body, "max_completion_tokens").is_null() ? "max_tokens" : "max_completion_tokens";
  Random seeds(io::value_or<int64_t>(body, "seed", std::random_device()()));
  for (const TokenIds& prompt : prompts) {
    Request request = drawing_in(body, loaded.drawing);
    require_in_vocabulary(request.prompt = opening_ids(prompt, loaded.config), loaded.config.vocabulary);
    const int64_t room = context - std::ssize(request.prompt);
    require(room >= 1, "the prompt has {} tokens, and the context length is {}", request.prompt.size(), context);
    request.tokens = io::value_or(body, limit, std::min(room, is_chat ? room : 16));
    require(request.tokens >= 1 && request.tokens <= room,
            "'{}' is {}, and after {} tokens of prompt the context length of {} leaves 1 to {}", limit, request.tokens,
            request.prompt.size(), context, room);
    prompt_tokens += std::ssize(request.prompt);
    for (int64_t i = 0; i < copies; ++i) choices.emplace_back(request).seed = seeds.next();
  }
}

}  // namespace palmette::language
