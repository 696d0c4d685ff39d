#include "domains/language/inference/divergence.h"

#include <ATen/ATen.h>

#include "domains/language/tokenizer/tokenizer.h"

namespace palmette::language {
namespace {

/// What the slices of a model's logits so far tell of each row. All but the tokens are float64.
struct Predictions {
  explicit Predictions(const at::Tensor& targets)
      : normaliser(at::full_like(targets, -INFINITY, at::kDouble)),
        top_logit(normaliser.clone()),
        top_token(at::zeros_like(targets)),
        chosen(at::zeros_like(normaliser)) {}

  /// Takes the logits of some rows for the tokens from `first` on. Returns their share of the probability so far.
  at::Tensor add(const at::Tensor& logits, int64_t first, const at::Tensor& targets, int64_t row) {
    const auto part = [&](const at::Tensor& x) { return x.narrow(0, row, logits.size(0)); };
    const at::Tensor columns = part(targets) - first, inside = columns.clamp(0, logits.size(1) - 1);
    part(chosen).addcmul_(logits.gather(1, inside.unsqueeze(1)).squeeze(1), columns == inside);
    const auto [most, place] = logits.max(1);
    part(top_token).copy_(at::where(most > part(top_logit), place + first, part(top_token)));
    part(top_logit).copy_(part(top_logit).maximum(most));
    const at::Tensor own = (logits - most.unsqueeze(1)).exp_().sum(1).to(at::kDouble).log_().add_(most);
    return (own - part(normaliser).copy_(at::logaddexp(part(normaliser), own))).exp_();
  }

  at::Tensor normaliser, top_logit, top_token, chosen;
};

/// For each position, the four terms of a Divergence, and 1 if it is scored. With logits a of the reference and b of
/// the model, KL = E_p[a - b] - log sum e^a + log sum e^b.
at::Tensor terms_of(const LanguageModel& model, const LanguageModel& reference, const ScoredGroup& group) {
  const int64_t rows = std::min(batch_tokens(model), batch_tokens(reference)) / 2 + 1;
  Predictions q(group.targets), p(group.targets);
  const at::Tensor mean_gap = at::zeros_like(p.chosen);
  for (int64_t token = 0; token < model.config().vocabulary; token += LanguageModel::kHeadSlice) {
    const nn::Linear own = model.load_head_slice(token), other = reference.load_head_slice(token);
    for (int64_t row = 0; row < mean_gap.numel(); row += rows) {
      const auto part = [&](const at::Tensor& x) { return x.slice(0, row, row + rows); };
      const at::Tensor b = ops::soft_capped(own(part(group.states[0])), model.config().logit_cap),
                       a = ops::soft_capped(other(part(group.states[1])), reference.config().logit_cap);
      q.add(b, token, group.targets, row);
      part(mean_gap).lerp_(a.softmax(1).mul_(a - b).sum(1).to(at::kDouble), p.add(a, token, group.targets, row));
    }
    group.advance(static_cast<double>(own.weight().numel() + other.weight().numel()));
  }
  const at::Tensor each =
      at::stack({mean_gap - p.normaliser + q.normaliser, (p.top_token == q.top_token).to(at::kDouble),
                 q.normaliser - q.chosen, p.normaliser - p.chosen, at::ones_like(mean_gap)});
  return each.masked_fill_(group.targets < 0, 0).cpu();
}

}  // namespace

void require_same_tokens(io::ModelSource& source, io::ModelSource& reference) {
  const int64_t own = read_config(source).vocabulary, other = read_config(reference).vocabulary;
  require(own == other, "{} has {} tokens and {} has {}, so their predictions cannot be compared", source.name(), own,
          reference.name(), other);
  const auto tokens_of = [](io::ModelSource& each) -> io::Json {
    return io::member(io::member(io::read_json(Tokenizer::locate(each)), "model"), "vocab");
  };
  require(tokens_of(source) == tokens_of(reference),
          "{} and {} have different tokenizers, so their predictions cannot be compared", source.name(),
          reference.name());
}

std::vector<Divergence> divergences(const LanguageModel& model, const LanguageModel& reference,
                                    const std::vector<std::vector<Continuation>>& texts, const EventSink& sink,
                                    const std::string& activity) {
  std::vector<Continuation> sequences;
  std::vector<int64_t> text_of;
  for (size_t i = 0; i < texts.size(); ++i) {
    sequences.insert(sequences.end(), texts[i].begin(), texts[i].end());
    text_of.resize(sequences.size(), static_cast<int64_t>(i));
  }
  const at::Tensor sums = at::zeros({std::ssize(texts), 5}, at::kDouble);
  for_each_group({&model, &reference}, sequences, sink, activity, [&](const ScoredGroup& group) {
    const at::Tensor terms = terms_of(model, reference, group);
    for (int64_t first = 0; const size_t i : group.members) {
      sums[text_of[i]].add_(terms.narrow(1, first, sequences[i].positions()).sum(1));
      first += sequences[i].positions();
    }
  });
  if (!sums.isfinite().all().item<bool>())
    throw RunError("a model's loss is not finite: its activations overflow float32");
  std::vector<Divergence> all;
  for (const at::Tensor& own : sums.unbind()) {
    const auto* sum = own.const_data_ptr<double>();
    all.push_back(
        {std::max(sum[0] / sum[4], 0.0), sum[1] / sum[4], sum[2] / sum[4], sum[3] / sum[4], std::llround(sum[4])});
  }
  return all;
}

}  // namespace palmette::language
