#include "domains/pde/equations/collocation.h"

#include <ATen/ATen.h>

#include "core/require.h"
#include "nn/transfer.h"
#include "ops/device.h"
#include "ops/parallel.h"

namespace palmette::pde {
namespace {

constexpr int64_t kFewestPoints = 16, kFewestFunctions = 4;

/// Whether they are built the same way, from parts that they share within a few levels.
bool alike(const Expression& a, const Expression& b, int levels) {
  if (a == b || a->function == nullptr) return a == b || (constant_value(a) && constant_value(a) == constant_value(b));
  return levels > 0 && a->function == b->function &&
         std::ranges::equal(a->arguments, b->arguments,
                            [&](const auto& x, const auto& y) { return alike(x, y, levels - 1); });
}

/// The weights of the one sum through which all second derivatives enter, such as the Laplacian; zeros if there is
/// none.
ops::Trace common_trace(const std::vector<Term::Partial>& partials) {
  std::map<std::pair<size_t, int64_t>, std::array<Expression, ops::kMostCoordinates>> uses;  // By residual and field.
  for (const Term::Partial& p : partials) {
    const auto* axis = std::ranges::find(p.by.derivative, 2);
    if (ops::order_of(p.by.derivative) < 2) continue;
    if (ops::order_of(p.by.derivative) > 2 || axis == p.by.derivative.end()) return {};
    uses[{p.residual, p.by.index}][axis - p.by.derivative.begin()] = p.value;
  }
  std::set<ops::Trace> all;
  for (const auto& [key, factors] : uses) {
    const Expression first = *std::ranges::find_if(factors, [](const Expression& e) { return e != nullptr; });
    ops::Trace weights{};
    for (size_t i = 0; i < factors.size(); ++i) {
      if (!factors[i]) continue;
      weights[i] = alike(factors[i], first, 4)
                       ? 1
                       : constant_value(factors[i]).value_or(NAN) / constant_value(first).value_or(NAN);
      if (!std::isnormal(weights[i])) return {};
    }
    all.insert(weights);
  }
  return all.size() == 1 ? *all.begin() : ops::Trace();
}

/// The term in the network's own outputs.
TermPtr through_forms(const TermPtr& term, const FieldNetwork& network) {
  if (!term) return term;
  std::map<Symbol, Expression> values;
  for (const Term::Partial& p : term->slopes) {
    if (p.by.kind != Symbol::Kind::kField || !network.forms[p.by.index]) continue;
    const Symbol own{Symbol::Kind::kField, p.by.index};
    const Expression centred = call("-", {symbol(own), number(network.centres[own.index].item<double>())});
    Expression& e = values[p.by] = substituted(network.forms[own.index], {{own, centred}});
    for (int64_t axis = 0; axis < ops::kMostCoordinates; ++axis) {
      for (int i = 0; i < p.by.derivative[axis]; ++i) e = differentiated(e, axis);
    }
  }
  Expressions residuals = term->residuals;
  for (Expression& residual : residuals) residual = substituted(residual, values);
  return std::make_shared<Term>(term->names, residuals, term->weight);
}

int64_t shrunk(int64_t size, int64_t factor, int64_t least) { return std::min(size, std::max(least, size / factor)); }

}  // namespace

Term::Term(std::vector<std::string> labels, Expressions formulas, double term_weight)
    : names(std::move(labels)), residuals(std::move(formulas)), weight(term_weight) {
  bool tested = false;  // A second derivative, which then needs a channel of its own.
  for (size_t i = 0; i < residuals.size(); ++i) {
    for (const Symbol& symbol : symbols_in_jumps(residuals[i])) tested |= ops::order_of(symbol.derivative) == 2;
    for (const Symbol& symbol : symbols_in(residuals[i])) {
      if (pde::symbol(symbol)->fitted) partials.push_back({i, symbol, partial(residuals[i], symbol)});
    }
  }
  slopes = partials;
  const ops::Trace trace = common_trace(partials);
  const bool summed = !tested && trace != ops::Trace();
  std::set<ops::Derivative> wanted;
  for (const Partial& p : partials) {
    if (!summed || ops::order_of(p.by.derivative) < 2) wanted.insert(p.by.derivative);
  }
  jet = summed ? ops::Jet::with_trace(wanted, trace) : ops::Jet(wanted);
  std::erase_if(partials, [&](const Partial& p) { return jet.channel_of(p.by.derivative) == jet.size(); });
}

Functions Functions::chosen(const at::Tensor& indices) const {
  const auto rows = [&](const at::Tensor& all) { return all.defined() ? all.index_select(0, indices) : all; };
  return {rows(sensed), rows(coefficients), rows(outputs), low, high};
}

at::Tensor Functions::lookup(const Symbol& symbol, const PointSet& set) const {
  if (symbol.index < kInputSymbol) return set.lookup(symbol);
  if (symbol.index >= kFirstRandomSymbol) return coefficients.narrow(1, symbol.index - kFirstRandomSymbol, 1);
  if (symbol.index >= kFirstOutputSymbol)
    return outputs.select(2, symbol.index - kFirstOutputSymbol).index_select(1, set.ids);
  const int64_t last = sensed.size(1) - 1;
  const at::Tensor place = (set.points[0] - low) * (static_cast<double>(last) / (high - low));
  const at::Tensor left = place.floor().clamp(0, std::max<int64_t>(0, last - 1)).to(at::kLong);
  return sensed.index_select(1, left).lerp(sensed.index_select(1, (left + 1).clamp_max(last)), place - left);
}

Layout FieldNetwork::layout() const {
  Layout all = trunk->layout();
  const int64_t layers = all.back().layer + 1;
  for (Piece piece : branch ? branch->layout() : Layout()) {
    piece.layer += layers;
    all.push_back(piece);
  }
  for (const std::string& name : unknowns) all.push_back({"unknowns." + name, {1}, Role::kVector, all.back().layer});
  return all;
}

/// What to work out besides the residuals.
struct Collocation::Sweep {
  bool reverse = false;  ///< J^T u, where u is the residuals if it is undefined.
  at::Tensor u;
  at::Tensor transposed;                           ///< Filled with J^T if it is defined.
  std::optional<std::pair<size_t, int64_t>> only;  ///< A site and a formula. All other residuals then count as zero.
  at::Tensor residuals, gradient;
};

class Collocation::ChunkPass {
 public:
  /// `mixtures` is the branch's output, [fields, functions, 1 + basis].
  ChunkPass(const Collocation& whole, const Chunk& chunk, const at::Tensor& x, at::Tensor mixtures, bool reversible)
      : whole_(whole),
        network_(whole.network_),
        chunk_(chunk),
        term_(*whole.sites_[chunk.site].term),
        x_(x),
        mixtures_(std::move(mixtures)),
        evaluator_(chunk.prepared),
        trunk_(network_.trunk->run(x.narrow(0, 0, network_.trunk->size()), term_.jet, chunk.inputs, reversible)) {
    if (!network_.branch) {
      jets_ = trunk_->outputs.unsqueeze(1);
      return;
    }
    basis_ = at::constant_pad_nd(trunk_->outputs, {0, 0, 0, 0, 1, 0});
    basis_[0][0].fill_(1);
    jets_ = mixtures_.flatten(0, 1).mm(basis_.flatten(1)).view({network_.fields, -1, basis_.size(1), basis_.size(2)});
  }

  /// This chunk's part of the last axis, as [..., formulas, functions, points].
  [[nodiscard]] at::Tensor own(const at::Tensor& rows) const {
    const int64_t count = std::ssize(term_.residuals);
    return rows.narrow(-1, chunk_.first_row, count * jets_.size(1) * jets_.size(3))
        .unflatten(-1, {count, jets_.size(1), -1});
  }

  void write_residuals(const at::Tensor& into, std::optional<int64_t> only) {
    for (int64_t i = 0; i < into.size(0); ++i) {
      if (only.value_or(i) == i) into[i].copy_(evaluate(term_.residuals[i]));
    }
    into.mul_(chunk_.scale);
  }

  /// Adds to `gradient`, and returns the adjoint of the mixtures.
  at::Tensor pull(const at::Tensor& u, const at::Tensor& gradient) {
    const at::Tensor seeds = at::zeros_like(jets_), scaled = u * chunk_.scale;
    for (const Term::Partial& p : term_.partials) {
      const at::Tensor weights = scaled[static_cast<int64_t>(p.residual)];
      if (p.by.kind == Symbol::Kind::kField) channel(seeds, p.by).addcmul_(weights, slope(p));
      if (p.by.kind == Symbol::Kind::kUnknown) gradient[unknown(p.by)].add_((weights * slope(p)).sum());
    }
    gradient.narrow(0, 0, network_.trunk->size()).add_(trunk_->gradient(trunk_seeds(seeds, 0, seeds.size(1))));
    return network_.branch ? seeds.flatten(0, 1).flatten(1).mm(basis_.flatten(1).t()) : at::Tensor();
  }

  /// `into` is [weights, formulas, functions, points].
  void write_jacobian(const at::Tensor& into) {
    const int64_t trunk_size = network_.trunk->size(), points = into.size(3);
    into.slice(0, x_.numel() - std::ssize(network_.unknowns)).zero_();
    for (int64_t i = 0; i < into.size(1); ++i) {
      const at::Tensor seeds = at::zeros_like(jets_), rows = into.select(1, i);
      for (const Term::Partial& p : term_.partials) {
        if (std::cmp_not_equal(p.residual, i)) continue;
        (p.by.kind == Symbol::Kind::kField ? channel(seeds, p.by) : rows[unknown(p.by)]).copy_(slope(p) * chunk_.scale);
      }
      for (int64_t f = 0; f < into.size(2); ++f) {
        trunk_->jacobian(trunk_seeds(seeds, f, 1), rows.select(1, f).narrow(0, 0, trunk_size));
        if (!network_.branch) continue;
        const int64_t size = network_.branch->size();
        network_.branch
            ->run(x_.narrow(0, trunk_size, size), ops::Jet::of_values(),
                  whole_.sensed_.narrow(2, f, 1).expand({-1, 1, points}), true)
            ->jacobian((seeds.narrow(1, f, 1) * basis_).sum(2).view({-1, 1, points}),
                       rows.select(1, f).narrow(0, trunk_size, size));
      }
    }
  }

 private:
  [[nodiscard]] int64_t unknown(const Symbol& s) const { return x_.numel() - std::ssize(network_.unknowns) + s.index; }

  [[nodiscard]] at::Tensor channel(const at::Tensor& jets, const Symbol& s) const {
    return jets[s.index].select(1, term_.jet.channel_of(s.derivative));
  }

  [[nodiscard]] at::Tensor sized(const at::Tensor& x, const Symbol& s) const {
    const double size =
        network_.sizes.const_data_ptr<double>()[s.index + (s.kind == Symbol::Kind::kUnknown ? network_.fields : 0)];
    return size != 1 ? x * size : x;
  }

  /// By the network's output or weight.
  at::Tensor slope(const Term::Partial& p) { return sized(evaluate(p.value), p.by); }

  at::Tensor evaluate(const Expression& e) {
    const at::Tensor value = evaluator_(e, [&](const Symbol& s) {
      if (s.kind == Symbol::Kind::kUnknown) return sized(x_[unknown(s)], s);
      // A second derivative without a channel is counted in the one that holds their sum.
      if (term_.jet.channel_of(s.derivative) == term_.jet.size()) return x_.new_zeros({});
      const double centre = ops::order_of(s.derivative) == 0 ? network_.centres.const_data_ptr<double>()[s.index] : 0;
      return centre != 0 ? sized(channel(jets_, s), s) + centre : sized(channel(jets_, s), s);
    });
    // Only a constant can be elsewhere. Filling needs no upload, which a graph could not hold.
    return value.device() == x_.device() ? value : at::full({}, value.item(), value.options().device(x_.device()));
  }

  [[nodiscard]] at::Tensor trunk_seeds(const at::Tensor& seeds, int64_t first, int64_t count) const {
    if (!network_.branch) return seeds.select(1, 0);
    const at::Tensor mixtures = mixtures_.narrow(1, first, count).slice(2, 1).flatten(0, 1);
    return mixtures.t().mm(seeds.narrow(1, first, count).flatten(0, 1).flatten(1)).view(trunk_->outputs.sizes());
  }

  const Collocation& whole_;
  const FieldNetwork& network_;
  const Chunk& chunk_;
  const Term& term_;
  at::Tensor x_, mixtures_;
  Evaluator evaluator_;
  std::unique_ptr<ops::Pass> trunk_;
  at::Tensor basis_;  // [1 + basis, channels, points]
  at::Tensor jets_;   // [fields, functions, channels, points]
};

Collocation::Collocation(FieldNetwork network, std::vector<Site> sites, Functions functions)
    : network_(std::move(network)),
      sites_(std::move(sites)),
      functions_(std::move(functions)),
      layout_(network_.layout()) {
  const at::TensorOptions like = network_.like;
  for (Site& site : network_.forms.empty() ? std::span<Site>() : sites_)
    site = {through_forms(site.term, network_), site.set, through_forms(site.cheaper, network_)};
  network_.forms.clear();
  if (network_.branch) sensed_ = network_.sensor_embedding->jets(functions_.sensed.t(), ops::Jet::of_values(), like);
  for (int i = 0; i < network_.poolings; ++i)
    sensed_ = at::avg_pool1d(sensed_.transpose(0, 2), 2, 2, 0, /*ceil_mode=*/true).transpose(0, 2).contiguous();
  for (size_t s = 0; s < sites_.size(); ++s) {
    const auto& [term, set, cheaper] = sites_[s];
    Expressions formulas = term->residuals;
    for (const Term::Partial& partial : term->partials) formulas.push_back(partial.value);
    const int64_t blocks = std::clamp<int64_t>(ops::divide_up(set.size(), 4 * ops::kJetBlock), 2, 8);
    const int64_t step = ops::traits_of(like.device()).host_threads ? blocks * ops::kJetBlock : 1 << 16;
    const double scale = std::sqrt(2 * term->weight / static_cast<double>(set.size() * functions_.size()));
    for (int64_t first = 0; first < set.size(); first += step) {
      const PointSet part = set.slice(first, first + step);
      Chunk& chunk =
          chunks_.emplace_back(Chunk{s, network_.embedding->jets(part.points, term->jet, like), {}, scale, rows_});
      chunk.prepared.prepare(formulas,
                             [&](const Symbol& symbol) { return ops::upload(functions_.lookup(symbol, part), like); });
      rows_ += std::ssize(term->residuals) * functions_.size() * part.size();
    }
  }
}

void Collocation::sweep(const at::Tensor& x, Sweep& wanted) const {
  std::unique_ptr<ops::Pass> branch;
  at::Tensor mixtures;
  const auto branch_part = [&](const at::Tensor& all) {
    return all.narrow(0, network_.trunk->size(), network_.branch->size());
  };
  if (network_.branch) {
    branch = network_.branch->run(branch_part(x), ops::Jet::of_values(), sensed_, wanted.reverse);
    mixtures = branch->outputs.view({network_.fields, -1, functions_.size()}).transpose(1, 2).contiguous();
  }
  wanted.residuals = wanted.only ? x.new_zeros({rows_}) : x.new_empty({rows_});
  // The sums go by these groups, so they do not depend on the number of threads.
  const int64_t count = std::ssize(chunks_),
                groups = ops::traits_of(x.device()).host_threads ? std::min<int64_t>(count, 64) : 1;
  const at::Tensor gradients = x.new_zeros({wanted.reverse ? groups : 0, x.numel()});
  const at::Tensor adjoints = x.new_zeros({wanted.reverse && branch ? groups : 0, branch ? mixtures.numel() : 0});
  ops::parallel_tasks(groups, [&](int64_t group) {
    for (int64_t i = group; i < count; i += groups) {
      if (wanted.only && wanted.only->first != chunks_[i].site) continue;
      ChunkPass pass(*this, chunks_[i], x, mixtures, wanted.reverse || wanted.transposed.defined());
      const at::Tensor own = pass.own(wanted.residuals);
      pass.write_residuals(own, wanted.only ? std::optional(wanted.only->second) : std::nullopt);
      if (wanted.transposed.defined()) pass.write_jacobian(pass.own(wanted.transposed));
      if (!wanted.reverse) continue;
      const at::Tensor adjoint = pass.pull(wanted.u.defined() ? pass.own(wanted.u) : own, gradients[group]);
      if (branch) adjoints[group].add_(adjoint.flatten());
    }
  });
  if (!wanted.reverse) return;
  wanted.gradient = gradients.sum(0);
  if (!branch) return;
  const at::Tensor seeds = adjoints.sum(0).view(mixtures.sizes()).transpose(1, 2).reshape(branch->outputs.sizes());
  branch_part(wanted.gradient).copy_(branch->gradient(seeds));
}

at::Tensor Collocation::residuals(const at::Tensor& x) const {
  Sweep wanted;
  sweep(x, wanted);
  return wanted.residuals;
}

double Collocation::value(const at::Tensor& x) const {
  const at::Tensor r = residuals(x);
  return dot_product(r, r) / 2;
}

Slope Collocation::slope(const at::Tensor& x) const {
  Sweep wanted{.reverse = true};
  sweep(x, wanted);
  return {dot_product(wanted.residuals, wanted.residuals) / 2, wanted.gradient};
}

at::Tensor Collocation::gradient(const at::Tensor& x) const { return pull(x, {}); }

std::vector<LossTerm> Collocation::loss_terms() const {
  std::vector<LossTerm> all;
  for (const Site& site : sites_) {
    for (const std::string& name : site.term->names) all.push_back({name, site.term->weight});
  }
  return all;
}

TermSlopes Collocation::term_slopes(const at::Tensor& x, const std::optional<std::string>& only) const {
  TermSlopes all{loss_terms()};
  all.values = at::zeros({std::ssize(all.terms)}, at::kDouble);
  all.gradients = x.new_zeros({std::ssize(all.terms), x.numel()});
  int64_t row = 0;
  for (size_t site = 0; site < sites_.size(); ++site) {
    for (int64_t i = 0; i < std::ssize(sites_[site].term->names); ++i, ++row) {
      if (only && all.terms[row].name != *only) continue;
      Sweep wanted{.reverse = true, .only = {{site, i}}};
      sweep(x, wanted);
      all.values[row].fill_(dot_product(wanted.residuals, wanted.residuals) / 2);
      all.gradients[row].copy_(wanted.gradient);
    }
  }
  return all;
}

at::Tensor Collocation::pull(const at::Tensor& x, const at::Tensor& u) const {
  Sweep wanted{.reverse = true, .u = u};
  sweep(x, wanted);
  return wanted.gradient;
}

Linearization Collocation::linearize(const at::Tensor& x) const {
  Sweep wanted{.transposed = x.new_empty({x.numel(), rows_})};
  sweep(x, wanted);
  return {dot_product(wanted.residuals, wanted.residuals) / 2, wanted.residuals, wanted.transposed};
}

std::vector<at::Tensor> Collocation::formulas(const at::Tensor& x) const {
  const at::Tensor all = residuals(x).to(at::kCPU, at::kDouble);
  std::vector<std::vector<at::Tensor>> parts(sites_.size());
  for (const Chunk& chunk : chunks_) {
    const std::array shape = {std::ssize(sites_[chunk.site].term->residuals), functions_.size(), chunk.inputs.size(2)};
    parts[chunk.site].push_back(all.narrow(0, chunk.first_row, c10::multiply_integers(shape)).view(shape) /
                                chunk.scale);
  }
  std::vector<at::Tensor> joined;
  joined.reserve(parts.size());
  for (const std::vector<at::Tensor>& site : parts) joined.push_back(at::cat(site, 2));
  return joined;
}

Metrics Collocation::terms(const at::Tensor& x) const {
  const std::vector<at::Tensor> values = formulas(x);
  Metrics all;
  for (size_t s = 0; s < sites_.size(); ++s) {
    const Term& term = *sites_[s].term;
    for (int64_t i = 0; i < values[s].size(0); ++i)
      all["loss"] += term.weight * (all["loss." + term.names[i]] = values[s][i].square().mean().item<double>());
  }
  return all;
}

double Collocation::cost() const {
  const auto functions = static_cast<double>(functions_.size());
  const double mixing = network_.branch ? functions * static_cast<double>(network_.branch->architecture().outputs) : 0;
  double sum = network_.branch ? functions * network_.branch->cost() : 0;
  for (const Site& site : sites_)
    sum += static_cast<double>(site.set.size() * site.term->jet.size()) * (network_.trunk->cost() + mixing);
  return sum;
}

int64_t Collocation::samples() const {
  int64_t most = 0;
  for (const Site& site : sites_) most = std::max(most, site.set.size());
  return most;
}

ProblemPtr Collocation::share(const Share& share, double gain) const {
  std::vector<Site> sites;
  for (const Site& site : sites_) {
    const auto [first, count] = share.of(site.set.size());
    const double factor = gain * static_cast<double>(count) / static_cast<double>(site.set.size());
    const auto scaled = [&](const TermPtr& term) {
      const auto copy = term ? std::make_shared<Term>(*term) : nullptr;
      if (copy) copy->weight *= factor;
      return copy;
    };
    if (count > 0) sites.push_back({scaled(site.term), site.set.slice(first, first + count), scaled(site.cheaper)});
  }
  return std::make_shared<Collocation>(network_, sites, functions_);
}

std::optional<Subspace> Collocation::coarser(const Coarsening& how) const {
  const Coarsening kinds =
      network_.branch
          ? how.among({"points", "samples", "resolution", "loss", "depth", "width", "layers"}, {"points", "samples"})
          : how.among({"points", "loss", "depth", "width", "layers"}, {"points"});
  require(!kinds.has("loss") || how.level > 1 || sites_[0].cheaper, "the hierarchy 'loss' needs task.coarse_equation");
  bool changed = false;
  std::vector<Site> sites = sites_;
  for (Site& site : sites) {
    const int64_t size = kinds.has("points") ? shrunk(site.set.size(), how.factor, kFewestPoints) : site.set.size();
    changed |= size < site.set.size() || (kinds.has("loss") && site.cheaper);
    site.set = site.set.slice(0, size);
    if (kinds.has("loss") && site.cheaper) site.term = std::exchange(site.cheaper, nullptr);
  }
  const int64_t count =
      kinds.has("samples") ? shrunk(functions_.size(), how.factor, kFewestFunctions) : functions_.size();
  FieldNetwork network = network_;
  std::vector<Transfer> blocks;
  const auto coarsen = [&](nn::PointNetwork::Pointer& part, const std::vector<int64_t>& pooled) {
    const auto [smaller, transfer] = part->coarser(kinds, pooled);
    blocks.push_back(transfer ? *transfer : nn::identity(part->size()));
    if (transfer) part = smaller;
  };
  const bool pools = kinds.has("resolution") && sensed_.size(0) > 4;
  if (pools || kinds.has("depth") || kinds.has("width")) {
    coarsen(network.trunk, {});
    if (network.branch)
      coarsen(network.branch, pools ? std::vector{int64_t{1}, sensed_.size(0)} : std::vector<int64_t>());
    blocks.push_back(nn::identity(std::ssize(network.unknowns)));
  }
  network.poolings += pools ? 1 : 0;
  const bool smaller = network.trunk != network_.trunk || network.branch != network_.branch;
  if (!changed && !smaller && count == functions_.size()) return std::nullopt;
  return Subspace{smaller ? std::make_shared<Transfer>(nn::block_diagonal(blocks)) : nullptr,
                  std::make_shared<Collocation>(network, sites, functions_.chosen(at::arange(count)))};
}

}  // namespace palmette::pde
