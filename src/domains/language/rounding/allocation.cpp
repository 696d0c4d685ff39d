#include "domains/language/rounding/allocation.h"

#include "core/text.h"

namespace palmette::language {

Allocation::Allocation(const CompressPlan& plan, const ModelFormat& format, const LanguageModel& model)
    : format_(format), most_bytes_(plan.most_bytes(model.parameters())), other_bytes_(format.other_bytes()) {
  int64_t least = other_bytes_;
  for (const ModelMatrix& matrix : matrices_of(model)) {
    const std::vector<compress::Grid>& grids = grids_[matrix.name] = plan.grids_for(format, model, matrix);
    if (grids.empty()) continue;
    matrices_.push_back(matrix);
    const auto bytes = [&](const compress::Grid& grid) { return format.bytes_of(matrix, grid); };
    least += bytes(std::ranges::min(grids, {}, bytes));
  }
  require(!matrices_.empty(), "no matrix of this model has a multiple of 32 inputs, which the format needs");
  const double bits = 8 * static_cast<double>(least) / static_cast<double>(model.parameters());
  require(
      least <= most_bytes_.value_or(least),
      "the budget is {}, and the least that this model takes in this format is --size {:.3f}MB, or --bits {:.2f}.{}",
      size_text(most_bytes_.value_or(0)), std::ceil(static_cast<double>(least) / 1e3) / 1e3,
      std::ceil(100 * bits) / 100,
      plan.home == compress::Grid::Home::kPacked ? "" : " A packed folder can be smaller.");
}

std::span<const compress::Grid> Allocation::grids_of(const ModelMatrix& matrix) const { return grids_.at(matrix.name); }

Allocation::Choices Allocation::choose(const Losses& losses, double most_loss) const {
  const auto item_of = [&](const ModelMatrix& m) {
    return std::pair(m.block, format_.joins_matrices() ? std::to_string(m.reads) : m.kind);
  };
  std::map<std::pair<int64_t, std::string>, size_t> numbers;
  std::vector<compress::Knapsack::Item> items;
  for (const ModelMatrix& matrix : matrices_) {
    const std::span grids = grids_of(matrix);
    const auto [place, is_new] = numbers.try_emplace(item_of(matrix), items.size());
    if (is_new) items.emplace_back(grids.size());
    for (size_t i = 0; i < grids.size(); ++i) {
      items[place->second][i].bytes += format_.bytes_of(matrix, grids[i]);
      items[place->second][i].loss += losses.at(matrix.name).at(i);
    }
  }
  const compress::Knapsack knapsack(std::move(items));
  const std::vector<size_t> chosen =
      most_bytes_ ? knapsack.within_bytes(*most_bytes_ - other_bytes_) : knapsack.within_loss(most_loss);
  Choices choices;
  for (const ModelMatrix& matrix : matrices_) choices[matrix.name] = chosen[numbers.at(item_of(matrix))];
  return choices;
}

int64_t Allocation::file_bytes(const Choices& choices) const {
  int64_t bytes = other_bytes_;
  for (const ModelMatrix& matrix : matrices_)
    bytes += format_.bytes_of(matrix, grids_of(matrix)[choices.at(matrix.name)]);
  return bytes;
}

double Allocation::loss_of(const Losses& losses, const Choices& choices) {
  double sum = 0;
  for (const auto& [name, choice] : choices) sum += losses.at(name).at(choice);
  return sum;
}

}  // namespace palmette::language
