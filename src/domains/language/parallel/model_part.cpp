#include "domains/language/parallel/model_part.h"

#include <ATen/ATen.h>
#include <c10/util/ScopeExit.h>

#include "domains/language/model/fresh.h"
#include "io/tensors/safetensors_writer.h"

namespace palmette::language {
namespace {

using distributed::ProcessGroup;
using distributed::StateTensor;

bool is_tied(const Blueprint& blueprint, const TensorSpec& spec) {
  return blueprint.tied && spec.name == tokens_name(blueprint.config);
}

Network build(const Blueprint& whole, const std::function<bool(int)>& holds, ProcessGroup& slices,
              Network::Passes passes) {
  const auto needs = [&](const TensorSpec& spec) {
    return holds(spec.layer) || (is_tied(whole, spec) && holds(layer_count(whole.config) - 1));
  };
  const auto slice = [&](const TensorSpec& spec) { return slice_of(whole.config, spec, slices.rank(), slices.size()); };
  double weights = 0;
  for (const TensorSpec& spec : tensor_specs(whole.config, whole.tied))
    weights += needs(spec) ? whole.load_of(spec.part, c10::multiply_integers(slice(spec).shape_of(spec.shape))) : 0;
  require_training_memory(weights, whole.sharded, passes.device);
  passes.hooks = tensor_parallel_hooks(slices, whole.config);
  Blueprint part = whole;
  part.make = [&](const TensorSpec& spec) { return needs(spec) ? slice(spec).cut(whole.make(spec)) : at::Tensor(); };
  return {part, passes};
}

/// For each tensor and each slice, the first rank that has it.
at::Tensor senders_of(ProcessGroup& everyone, const ModelPart& part, const std::vector<TensorSpec>& specs) {
  const at::Tensor has = at::zeros({std::ssize(specs), part.slices().size()}, at::kByte);
  std::set<std::string> names = part.frozen;
  for (const Parameter& p : part.parameters) names.insert(p.name);
  for (int64_t i = 0; i < std::ssize(specs); ++i) has[i][part.slices().rank()] = names.contains(specs[i].name) ? 1 : 0;
  return everyone.all_gather(has).argmax(0);
}

/// A whole tensor, on the leader, from the sender of each slice.
at::Tensor collected(ProcessGroup& everyone, const ModelPart& part, const TensorSpec& spec, const at::Tensor& senders) {
  const auto own = [&] { return part.network().merged(spec.name); };
  at::Tensor whole = everyone.leads() ? at::empty(spec.shape, at::kFloat) : at::Tensor();
  for (int place = 0; place < part.slices().size(); ++place) {
    const Slice slice = slice_of(part.network().config(), spec, place, part.slices().size());
    const int sender = senders[place].item<int>();
    if (place > 0 && slice.whole()) break;
    if (!everyone.leads() && sender == everyone.rank()) everyone.send(0, own(), ProcessGroup::kHub);
    if (!everyone.leads()) continue;
    const at::Tensor piece = sender == 0 ? own() : at::empty(slice.shape_of(spec.shape), at::kFloat);
    if (sender != 0) everyone.receive(sender, piece, ProcessGroup::kHub);
    slice.paste(piece, whole);
  }
  return whole;
}

}  // namespace

ModelPart::ModelPart(const Blueprint& blueprint, const std::function<bool(int)>& holds, ProcessGroup& slices,
                     Network::Passes passes)
    : slices_(slices), network_(build(blueprint, holds, slices, std::move(passes))) {
  auto next = network_.parameters().begin();
  for (const TensorSpec& spec : tensor_specs(blueprint.config, blueprint.tied)) {
    if (holds(spec.layer) && blueprint.rate_of(spec.part) == 0) frozen.insert(spec.name);
    if (next == network_.parameters().end() || next->name != spec.name) continue;
    const Parameter& parameter = *next++;
    if (is_tied(blueprint, spec)) tied = parameter.value;
    if (!holds(spec.layer)) continue;
    parameters.push_back(parameter);
    members.push_back({spec, slice_of(blueprint.config, spec, slices.rank(), slices.size())});
  }
}

void hold_pieces(distributed::RankState& all, const std::string& name, const StateTensor& held, const Slice& slice) {
  if (slice.whole() || held.tensor.dim() == 0) {
    all[name] = held;
    return;
  }
  const int64_t first = held.first_row.value_or(0), end = first + held.tensor.size(0);
  for (int64_t offset = 0; const auto& [start, count] : slice.runs) {
    StateTensor piece = held;
    piece.first_row = first;
    if (slice.axis == 1) {
      piece.first_column = start;
    } else {
      const int64_t low = std::max(first, offset), high = std::min(end, offset + count);
      piece.first_row = start + low - std::exchange(offset, offset + count);
      if (low >= high) continue;
      piece.tensor = held.tensor.slice(0, low - first, high - first);
    }
    all[fmt::format("{}@{}", name, start)] = piece;
  }
}

void export_weights(ProcessGroup& everyone, const ModelPart& part, bool tied, const fs::path& file) {
  const DecoderConfig& config = part.network().config();
  std::vector<TensorSpec> specs = tensor_specs(config, tied);
  std::erase_if(specs, [](const TensorSpec& spec) { return spec.part == Part::kAdapter; });
  const at::Tensor senders = senders_of(everyone, part, specs);
  const fs::path temporary = file.string() + ".tmp";
  const auto tidy = c10::make_scope_exit([&] {
    std::error_code absent;
    if (everyone.leads()) fs::remove(temporary, absent);
  });
  std::optional<io::SafetensorsWriter> writer;
  FileTensors files(config, part.network().stored_type());
  everyone.together([&] {
    if (everyone.leads()) writer.emplace(temporary, 256 * std::ssize(specs));
  });
  for (int64_t i = 0; i < std::ssize(specs); ++i) {
    const TensorSpec& spec = specs[i];
    const at::Tensor whole = collected(everyone, part, spec, senders[i]);
    everyone.together([&] {
      if (!writer) return;
      if (const auto stored = files.add(spec, whole)) writer->add(stored->first, stored->second);
    });
  }
  everyone.together([&] {
    if (!writer) return;
    writer->finish({{"format", "pt"}});
    move_into_place(temporary, file);
  });
}

}  // namespace palmette::language
