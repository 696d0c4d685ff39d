#include "domains/language/rounding/text_mix.h"

#include "domains/language/chat/shown_chats.h"

namespace palmette::language {
namespace {

// The first few of each kind are for judging.
constexpr size_t kJudgedOpenings = 4;
constexpr std::array kProse = {"The history of the city begins",
                               "Scientists have long known that",
                               "When she opened the door,",
                               "In 1998,",
                               "The",
                               "According to the report,",
                               "He was born in",
                               "The first step is to",
                               "I have",
                               "Yesterday the council",
                               "The species is found",
                               "Chapter 3\n\n",
                               "The album was released",
                               "During the war,",
                               "The team won",
                               "Theorem 2.",
                               "Patients with",
                               "Die Stadt",
                               "The company announced",
                               "La historia"};
constexpr std::array kCode = {"def fibonacci(n):\n",     "#include <stdio.h>\n",
                              "import os\nimport sys\n", "function parse(",
                              "import numpy as np\n",    "#include <vector>\n",
                              "public class ",           "const express = require(",
                              "class Node:\n",           "SELECT ",
                              "#!/bin/bash\n",           "{\n  \"name\": "};
constexpr std::array kQuestions = {"Why is the sky blue?",
                                   "Give me three tips for sleeping better.",
                                   "Write a Python function that reverses a list.",
                                   "What is 17 times 12? Show your steps.",
                                   "Explain how vaccines work.",
                                   "Write a short story about a lighthouse keeper.",
                                   "What caused the French Revolution?",
                                   "Write an email that asks my landlord to repair the heating.",
                                   "How do I sort a dictionary by its values in Python?",
                                   "Plan three days in Rome for me.",
                                   "A train covers 180 km in 2.5 hours. What is its mean speed?",
                                   "Compare cats and dogs as pets.",
                                   "Translate into Spanish: The library closes at six.",
                                   "Hello! Who are you?",
                                   "How do I bake bread?",
                                   "Summarise the plot of Hamlet."};

}  // namespace

TextMix::TextMix(io::ModelSource& source, const DecoderConfig& config, const std::string& chat_template) {
  const Tokenizer tokenizer = Tokenizer::load(source);
  const auto add = [&](const char* kind, const char* text, TokenIds ids) {
    std::erase_if(ids, [&](int64_t id) { return id >= config.vocabulary; });
    openings_[kind].push_back({kind, text, std::move(ids)});
  };
  for (const char* text : kProse) add("prose", text, tokenizer.encode(text, true, false));
  for (const char* text : kCode) add("code", text, tokenizer.encode(text, true, false));
  if (chat_template.empty() && !ChatTemplate::of(source)) return;
  ShownChats chats(source, config, chat_template);
  for (const char* text : kQuestions) add("chat", text, chats.prompt({.turns = {{.role = "user", .text = text}}}, {}));
}

std::vector<Opening> TextMix::mixed(int64_t count, std::span<const char* const> pattern, size_t first,
                                    size_t choices) const {
  std::vector<Opening> all;
  std::map<std::string, size_t> taken;
  for (int64_t i = 0; i < count; ++i) {
    const std::string wanted = pattern[i % pattern.size()], kind = openings_.contains(wanted) ? wanted : "prose";
    const std::vector<Opening>& own = openings_.at(kind);
    all.push_back(own[first + taken[kind]++ % std::min(choices, own.size() - first)]);
    if (kind != wanted) all.back().ids.clear();  // A model without a template begins a document by itself.
  }
  return all;
}

std::vector<Opening> TextMix::to_calibrate(int64_t count) const {
  return mixed(count, std::array{"prose", "chat", "code", "prose", "chat", "prose", "chat", "prose"}, kJudgedOpenings,
               SIZE_MAX);
}

std::vector<Opening> TextMix::to_judge(int64_t count) const {
  return mixed(count, std::array{"prose", "code", "chat", "prose"}, 0, kJudgedOpenings);
}

std::vector<Opening> TextMix::to_show() const {
  std::vector<Opening> all = {openings_.at("prose")[0], openings_.at("code")[0]};
  const std::vector<Opening>& more = openings_.at(openings_.contains("chat") ? "chat" : "prose");
  all.insert(all.end(), more.begin() + (openings_.contains("chat") ? 0 : 1), more.begin() + 2);
  return all;
}

}  // namespace palmette::language
