#include "domains/language/jinja/template.h"

#include <c10/util/ScopeExit.h>

#include <map>

#include "domains/language/jinja/operators.h"
#include "domains/language/jinja/printing.h"
#include "io/text/encoding.h"

namespace palmette::jinja {
namespace {

struct Scope {
  std::shared_ptr<Scope> outer;
  std::map<std::string, Value> variables;
};
using ScopePtr = std::shared_ptr<Scope>;

Value range_of(const Arguments& a) {
  constexpr size_t kLongest = 100'000;  // As in Jinja's sandbox.
  const bool has_start = a.given.size() > 1;
  const int64_t stop = a.at(has_start ? 1 : 0).integer(), step = a.at(2, "", int64_t{1}).integer();
  require(step != 0, "a range has a step of 0");
  Values all;
  for (Value i = has_start ? a.at(0) : Value(int64_t{0}); step > 0 ? i.integer() < stop : i.integer() > stop;
       i = arithmetic("+", i, step)) {
    require(all.size() < kLongest, "a range has over {} numbers", kLongest);
    all.push_back(i);
  }
  return all;
}

Pairs pairs_in(const Arguments& a) {
  Pairs all = a.at(0).is(Value::Kind::kDict) ? a.at(0).pairs() : Pairs();
  for (const Value& pair : all.empty() ? a.at(0).elements() : Values())
    all.emplace_back(item_of(pair, int64_t{0}), item_of(pair, int64_t{1}));
  all.insert(all.end(), a.named.begin(), a.named.end());
  return all;
}

Value time_text(const std::string& format, const std::tm& now) {
  std::array<char, 1024> text{};
  return std::string(text.data(), std::strftime(text.data(), text.size(), format.c_str(), &now));
}

class Interpreter {
  using enum Node::Kind;
  enum class Flow : uint8_t { kOn, kBroken, kContinued };

 public:
  Interpreter(const Value& variables, const std::tm& now) : scope_(std::make_shared<Scope>()), shared_scopes_{scope_} {
    const auto offer = [&](const char* name, const Function& function) {
      scope_->variables[name] = Value(function, {});
    };
    offer("range", range_of);
    offer("dict", [](const Arguments& a) { return Value(pairs_in(a)); });
    offer("namespace", [this](const Arguments& a) { return new_namespace(pairs_in(a)); });
    offer("raise_exception", [](const Arguments& a) -> Value { refuse("{:.400}", printed(a.at(0))); });
    offer("strftime_now", [now](const Arguments& a) { return time_text(a.at(0).text(), now); });
    for (const auto& [name, value] : variables.pairs()) scope_->variables[name.text()] = value;
  }
  Interpreter(const Interpreter&) = delete;
  Interpreter& operator=(const Interpreter&) = delete;

  /// Only these can refer to themselves, or form long chains.
  ~Interpreter() {
    for (const Value& each : namespaces_) each.clear();
    for (const ScopePtr& each : shared_scopes_) each->variables.clear();
  }

  Rendered render(const Node& body) {
    try {
      std::ignore = run(body);
    } catch (const InputError& error) {
      refuse("line {}: {}", line_, error.what());
    }
    return std::move(out_);
  }

 private:
  Value new_namespace(const Pairs& pairs) {
    Budget::spend(4 * Budget::kStep * (pairs.size() + 1));
    return namespaces_.emplace_back(pairs, Value::Kind::kNamespace);
  }

  /// Until the result ends, variables are set in a new scope within this one.
  [[nodiscard]] auto entered(const ScopePtr& outer) {
    return c10::make_scope_exit(
        [this, before = std::exchange(scope_, std::make_shared<Scope>(outer))] { scope_ = before; });
  }

  [[nodiscard]] Value variable(const std::string& name) const {
    for (const Scope* scope = scope_.get(); scope != nullptr; scope = scope->outer.get()) {
      if (const auto found = scope->variables.find(name); found != scope->variables.end()) return found->second;
    }
    return Value::undefined(name);
  }

  void assign(const Node& target, const Value& value) {
    if (target.kind == kName) {
      scope_->variables[target.name] = value;
    } else if (target.kind == kAttribute) {
      const Value owner = evaluate(target.parts[0]);
      if (!owner.is(Value::Kind::kNamespace)) owner.refuse_as("a namespace");
      owner.set(target.value, value);
    } else {
      const Values items = value.elements();
      require(items.size() == target.parts.size(), "it unpacks {} values into {} names", items.size(),
              target.parts.size());
      for (size_t i = 0; i < items.size(); ++i) assign(target.parts[i], items[i]);
    }
  }

  /// Sets the variable `loop` for an item.
  static void place_in(const Value& loop, const Values& items, int64_t i) {
    const int64_t count = std::ssize(items);
    static const std::array<Value, 9> kNames = {"index0",   "first",  "last",     "index",    "previtem",
                                                "nextitem", "length", "revindex", "revindex0"};
    const std::array<Value, 9> values = {
        i,     i == 0,    i + 1 == count, i + 1, i > 0 ? items[i - 1] : Value(), i + 1 < count ? items[i + 1] : Value(),
        count, count - i, count - i - 1};
    for (size_t k = 0; k < kNames.size(); ++k) loop.set(kNames[k], values[k]);
  }

  Flow run_loop(const Node& node) {
    Values items = evaluate(node.parts[1]).elements();
    std::erase_if(items, [&](const Value& item) {
      if (node.parts[2].value.is_same(true) && node.parts[2].kind == kLiteral) return false;
      const auto leave = entered(scope_);
      assign(node.parts[0], item);
      return !evaluate(node.parts[2]).is_true();
    });
    const Value loop = new_namespace({});
    for (int64_t i = 0; i < std::ssize(items); ++i) {
      const auto leave = entered(scope_);
      assign(node.parts[0], items[i]);
      place_in(loop, items, i);
      scope_->variables["loop"] = loop;
      if (run(node.parts[3]) == Flow::kBroken) break;
    }
    const auto leave = entered(scope_);
    return items.empty() ? run(node.parts[4]) : Flow::kOn;
  }

  Flow run_each(const Node& node) {
    for (const Node& part : node.parts) {
      if (const Flow flow = run(part); flow != Flow::kOn) return flow;
    }
    return Flow::kOn;
  }

  Flow run(const Node& node) {
    const Nesting nesting(depth_, kDeepestEvaluation);
    Budget::spend();
    line_ = node.line;
    switch (node.kind) {
      case kOutput: {
        const std::string text = printed(evaluate(node.parts[0]));
        Budget::require_size((out_.text += text).size());
        return Flow::kOn;
      }
      case kSet:
        assign(node.parts[0], evaluate(node.parts[1]));
        return Flow::kOn;
      case kIf:
        for (size_t i = 0; i < node.parts.size(); i += 2) {
          if (evaluate(node.parts[i]).is_true()) return run(node.parts[i + 1]);
        }
        return Flow::kOn;
      case kFor:
        return run_loop(node);
      case kScope:
      case kGeneration: {
        const auto leave = entered(scope_);
        const size_t first = out_.text.size();
        const Flow flow = run_each(node);
        if (node.kind == kGeneration) out_.generated.push_back({first, out_.text.size()});
        return flow;
      }
      case kBreak:
        return Flow::kBroken;
      case kContinue:
        return Flow::kContinued;
      default:
        return run_each(node);
    }
  }

  /// The text of some statements, which is not written out.
  Value text_of(const Node& body) {
    const auto leave = entered(scope_);
    Rendered outer = std::exchange(out_, {});
    std::ignore = run(body);
    return std::exchange(out_, std::move(outer)).text;
  }

  Value macro(const Node& node) {
    shared_scopes_.push_back(scope_);
    Budget::spend(16 * Budget::kStep);
    return Value(
        [this, &node, home = scope_](const Arguments& a) {
          const auto leave = entered(home);
          const auto parameters = std::span(node.parts).subspan(1);
          Pairs others;
          for (const auto& [name, value] : a.named) {
            const bool is_known = name == "caller" || std::ranges::count(parameters, name, &Node::name) > 0;
            if (is_known) scope_->variables[name] = value;
            if (!is_known) others.emplace_back(name, value);
          }
          for (size_t i = 0; const Node& parameter : parameters) {
            if (i < a.given.size()) scope_->variables[parameter.name] = a.given[i++];
            if (!scope_->variables.contains(parameter.name))
              scope_->variables[parameter.name] = evaluate(parameter.parts[0]);
          }
          scope_->variables.try_emplace("varargs", a.after(parameters.size()).given, Value::Kind::kTuple);
          scope_->variables.try_emplace("kwargs", others);
          return text_of(node.parts[0]);
        },
        {});
  }

  /// Those of a call, a filter or a test.
  Arguments arguments(const Node& node) {
    Arguments all;
    for (const Node& part : std::span(node.parts).subspan(1)) {
      const Value value = evaluate(part.kind == kKeyword ? part.parts[0] : part);
      if (part.kind != kKeyword) {
        all.given.push_back(value);
      } else if (part.name == "*") {
        std::ranges::copy(value.elements(), std::back_inserter(all.given));
      } else if (part.name == "**") {
        for (const Value& key : value.elements()) all.named.emplace_back(key.text(), item_of(value, key));
      } else {
        all.named.emplace_back(part.name, value);
      }
    }
    return all;
  }

  Value evaluate(const Node& node) {
    const Nesting nesting(depth_, kDeepestEvaluation);
    Budget::spend(Budget::kStep + node.name.size());
    switch (node.kind) {
      case kLiteral:
        return node.value;
      case kName:
        return variable(node.name);
      case kCapture:
        return text_of(node.parts[0]);
      case kMacro:
        return macro(node);
      case kList:
      case kTuple:
      case kDict:
        return collection(node);
      default:
        return applied(node, evaluate(node.parts[0]));
    }
  }

  Value collection(const Node& node) {
    Values items;
    for (const Node& part : node.parts) items.push_back(evaluate(part));
    if (node.kind != kDict) return {items, node.kind == kList ? Value::Kind::kList : Value::Kind::kTuple};
    Pairs pairs;
    for (size_t i = 0; i < items.size(); i += 2) pairs.emplace_back(items[i], items[i + 1]);
    return Value(pairs);
  }

  /// The value of an expression whose first part has the value `first`.
  Value applied(const Node& node, Value first) {
    const auto part = [&](size_t i) { return evaluate(node.parts[i]); };
    switch (node.kind) {
      case kAttribute:
        return attribute_of(first, node.value);
      case kItem:
        return item_of(first, part(1));
      case kSlice:
        return slice_of(first, part(1), part(2), part(3));
      case kCall:
        return first(arguments(node));
      case kFilter:
        return filtered(node.name, first, arguments(node));
      case kTest:
        return passes(node.name, first, arguments(node));
      case kNot:
        return !first.is_true();
      case kAnd:
        return first.is_true() ? part(1) : first;
      case kOr:
        return first.is_true() ? first : part(1);
      case kChoice:
        return part(first.is_true() ? 1 : 2);
      case kComparison:
        for (const Node& link : std::span(node.parts).subspan(1)) {
          const Value next = evaluate(link.parts[0]);
          if (!compared(link.name, std::exchange(first, next), next)) return false;
        }
        return true;
      default:
        return arithmetic(node.name, first, part(1));
    }
  }

  ScopePtr scope_;
  std::vector<ScopePtr> shared_scopes_;  // Those that macros hold.
  Values namespaces_;
  Rendered out_;
  int depth_ = 0, line_ = 1;
};

}  // namespace

Template::Template(std::string_view source) {
  require(source.size() <= kLongestSource, "it is longer than {} MiB", kLongestSource >> 20);
  require(io::valid_utf8_prefix(source) == source.size(), "it is not valid UTF-8");
  const Budget budget(Budget::kUsual);
  body_ = std::make_shared<Node>(parse_template(source));
}

Rendered Template::render(const io::OrderedJson& variables, const std::tm& now, int64_t work) const {
  constexpr int64_t kPasses = 256;  // Templates often go through all the messages for each one.
  const Value given = Value::of(variables);
  const Budget budget(work + kPasses * static_cast<int64_t>(given.size()));
  Rendered rendered = Interpreter(given, now).render(*body_);
  require(io::valid_utf8_prefix(rendered.text) == rendered.text.size(), "it writes a text that is not valid UTF-8");
  return rendered;
}

}  // namespace palmette::jinja
