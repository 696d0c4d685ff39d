#include "core/problem.h"

#include <ATen/ATen.h>
#include <fmt/ranges.h>

#include "core/require.h"
#include "core/text.h"

namespace palmette {
namespace {

std::string layer_name(const std::string& name) {
  for (size_t dot = 0; (dot = name.find('.', dot + 1)) != std::string::npos;) {
    const size_t start = name.rfind('.', dot - 1) + 1;
    if (name.find_first_not_of("0123456789", start) == dot) return name.substr(0, dot);
  }
  return name.substr(0, name.rfind('.'));
}

[[noreturn]] void lacks_residuals() { throw std::logic_error("the problem has no residuals"); }

}  // namespace

int64_t size_of(const Layout& layout) {
  int64_t size = 0;
  for (const Piece& piece : layout) size += piece.size();
  return size;
}

std::vector<Parameter> parameters_in(const at::Tensor& x, const Layout& layout) {
  std::vector<Parameter> parameters;
  parameters.reserve(layout.size());
  int64_t offset = 0;
  for (const Piece& piece : layout) {
    parameters.push_back({piece.name, x.narrow(0, offset, piece.size()).view(piece.shape), piece.role});
    offset += piece.size();
  }
  return parameters;
}

Layout layout_of(const std::vector<Parameter>& parameters) {
  Layout layout;
  for (const Parameter& p : parameters) {
    const int64_t layer =
        layout.empty() ? 0 : layout.back().layer + (layer_name(layout.back().name) != layer_name(p.name) ? 1 : 0);
    layout.push_back({p.name, p.value.sizes().vec(), p.role, layer});
  }
  return layout;
}

void Bounds::enforce(const at::Tensor& x) const {
  if (any()) x.clamp_(lower, upper);
}

at::Tensor Bounds::descent(const at::Tensor& x, const at::Tensor& gradient) const {
  return any() ? gradient.neg().clamp_(lower - x, upper - x) : gradient.neg();
}

Coarsening Coarsening::among(const std::vector<std::string>& known, const std::set<std::string>& usual) const {
  for (const std::string& kind : kinds) {
    require(std::ranges::count(known, kind) > 0, "this task has no hierarchy '{}'. It has {}.", kind,
            fmt::join(known, ", "));
  }
  return {kinds.empty() ? usual : kinds, factor, level};
}

double difference_length(const at::Tensor& x, int order) {
  const double epsilon = x.scalar_type() == at::kDouble ? 0x1p-52 : 0x1p-23;
  return std::pow(epsilon, 1.0 / (order + 1)) * (1 + length(x));
}

double Problem::curvature(const at::Tensor& x, const at::Tensor& gradient, const at::Tensor& s) const {
  const double size = length(s);
  if (size == 0) return 0;
  // No further than s, which keeps to the bounds.
  const double share = std::min(1.0, difference_length(x, 1) / size);
  return dot_product(s, this->gradient(x.add(s, share)) - gradient) / share;
}

double variance_of_mean(double squares, const at::Tensor& mean, int64_t groups) {
  return groups > 1 ? std::max(0.0, squares - dot_product(mean, mean)) / static_cast<double>(groups - 1) : 0;
}

double square_along(const at::Tensor& vector, const at::Tensor& direction) {
  const double size = length(direction);
  return size > 0 ? std::pow(dot_product(vector, direction) / size, 2) : 0;
}

TermSlopes Problem::term_slopes(const at::Tensor& /*x*/, const std::optional<std::string>& /*only*/) const {
  throw std::logic_error("the problem has no terms");
}

NoisySlope Problem::noisy_slope(const at::Tensor& x, const NoiseRequest& how) const {
  const int64_t shares = std::min(how.shares, samples());
  Slope sum{0, at::zeros_like(x)};
  double squares = 0, along = 0;
  std::vector<at::Tensor> parts;
  for (int64_t i = 0; i < shares; ++i) {
    const Share own{i, i + 1, shares};
    const Slope found = share(own, 1)->slope(x);
    sum = {sum.value + found.value, sum.gradient.add_(found.gradient)};
    const double scale = static_cast<double>(samples()) / static_cast<double>(own.of(samples()).second);
    squares += scale * dot_product(found.gradient, found.gradient);
    if (how.along) parts.push_back(found.gradient * std::sqrt(scale));
  }
  for (const at::Tensor& part : parts) along += square_along(part, sum.gradient);
  return {sum, variance_of_mean(squares, sum.gradient, shares), variance_of_mean(along, sum.gradient, shares)};
}

ProblemPtr Problem::proxy(const Coarsening& how) const {
  const std::optional<Subspace> level = coarser(how);
  return level && !level->transfer ? level->problem : nullptr;
}

Linearization Problem::linearize(const at::Tensor& /*x*/) const { lacks_residuals(); }
at::Tensor Problem::residuals(const at::Tensor& /*x*/) const { lacks_residuals(); }
at::Tensor Problem::pull(const at::Tensor& /*x*/, const at::Tensor& /*u*/) const { lacks_residuals(); }

ProblemPtr Problem::share(const Share& /*share*/, double /*gain*/) const {
  throw std::logic_error("the problem has no samples");
}

std::optional<Subspace> Problem::coarser(const Coarsening& how) const {
  std::ignore = how.among({"layers"}, {});
  return std::nullopt;
}

std::vector<Subdomain> Problem::subdomains(int64_t count, int64_t overlap) const {
  const Layout& pieces = layout();
  const bool by_layer = pieces.back().layer > 0;
  const int64_t units = by_layer ? pieces.back().layer + 1 : size_of(pieces);
  if (count == 0) count = by_layer ? units : std::min<int64_t>(units, 4);
  require(count <= units, "{} subdomains are more than the {} {}", count, units, by_layer ? "layers" : "variables");
  const auto start_of = [&](int64_t unit) {
    if (!by_layer) return std::clamp<int64_t>(unit, 0, units);
    int64_t start = 0;
    for (const Piece& piece : pieces) start += piece.layer < unit ? piece.size() : 0;
    return start;
  };
  std::vector<Subdomain> all;
  for (int64_t i = 0; i < count; ++i) {
    const int64_t first = units * i / count, end = units * (i + 1) / count;
    const at::Tensor indices = at::arange(start_of(first - overlap), start_of(end + overlap));
    Layout own = {{"x", {indices.numel()}}};
    if (by_layer) {
      own = pieces;
      std::erase_if(own, [&](const Piece& p) { return p.layer < first - overlap || p.layer >= end + overlap; });
    }
    all.push_back({indices, (indices >= start_of(first)) & (indices < start_of(end)), own});
  }
  return all;
}

}  // namespace palmette
