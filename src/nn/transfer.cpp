#include "nn/transfer.h"

#include <ATen/ATen.h>
#include <ATen/Dispatch.h>

#include "core/require.h"
#include "ops/device.h"

namespace palmette::nn {
namespace {

SparseMap transposed(const SparseMap& m) { return {m.columns, m.rows, m.values, m.width, m.height}; }

at::Tensor row_sums(const SparseMap& m) { return at::zeros({m.height}, at::kDouble).index_add_(0, m.rows, m.values); }

SparseMap averaging(SparseMap m) {
  m.values = m.values / row_sums(m).index_select(0, m.rows);
  return m;
}

SparseMap halving(int64_t fine) {
  return {at::arange(fine), at::arange(fine).floor_divide(2), at::ones({fine}, at::kDouble), fine, (fine + 1) / 2};
}

SparseMap entries_of(const at::Tensor& matrix, const char* name) {
  require(matrix.dim() == 2 && matrix.numel() > 0, "a {} must be a matrix", name);
  const at::Tensor sparse = matrix.detach().cpu().to_sparse().to(at::kDouble).coalesce();
  require(sparse.values().isfinite().all().item<bool>() && sparse.values().ge(0).all().item<bool>(),
          "a {} has an entry that is negative or not finite", name);
  const at::Tensor kept = sparse.values() > 0;
  return {sparse.indices()[0].masked_select(kept), sparse.indices()[1].masked_select(kept),
          sparse.values().masked_select(kept), matrix.size(0), matrix.size(1)};
}

SparseMap kronecker(const SparseMap& a, const SparseMap& b) {
  return {(a.rows.unsqueeze(1) * b.height + b.rows).flatten(), (a.columns.unsqueeze(1) * b.width + b.columns).flatten(),
          a.values.outer(b.values).flatten(), a.height * b.height, a.width * b.width};
}

SparseMap joined(const std::vector<Transfer>& blocks, SparseMap Transfer::* member) {
  std::vector<at::Tensor> rows, columns, values;
  int64_t height = 0, width = 0;
  for (const Transfer& block : blocks) {
    const SparseMap& m = block.*member;
    rows.push_back(m.rows + std::exchange(height, height + m.height));
    columns.push_back(m.columns + std::exchange(width, width + m.width));
    values.push_back(m.values);
  }
  return {at::cat(rows), at::cat(columns), at::cat(values), height, width};
}

/// out[row] = combine(out[row], value, x[column]) for each entry, from `first`. Entries come in no order that ATen's
/// sparse products could use, and its scattering is several times slower than this loop.
template <class Combine>
at::Tensor scatter(const SparseMap& m, const at::Tensor& x, double first, const Combine& combine) {
  const at::Tensor from = x.contiguous(), to = at::full({m.height}, first, from.options());
  AT_DISPATCH_FLOATING_TYPES(x.scalar_type(), "scatter", [&] {
    const auto *rows = m.rows.const_data_ptr<int64_t>(), *columns = m.columns.const_data_ptr<int64_t>();
    const auto* values = m.values.const_data_ptr<double>();
    const auto* in = from.const_data_ptr<scalar_t>();
    auto* out = to.data_ptr<scalar_t>();
    for (int64_t i = 0, count = m.values.numel(); i < count; ++i)
      out[rows[i]] = combine(out[rows[i]], static_cast<scalar_t>(values[i]), in[columns[i]]);
  });
  return to;
}

/// Whether x takes ATen's scattering instead, with the map's tensors resident on its device.
bool is_on_device(const at::Tensor& x) { return !ops::traits_of(x.device()).main_memory; }

at::Tensor at_columns(const SparseMap& m, const at::Tensor& x) {
  return x.index_select(0, ops::resident(m.columns, x.device()));
}

}  // namespace

at::Tensor apply(const SparseMap& map, const at::Tensor& x) {
  if (is_on_device(x)) {
    const at::Tensor terms = at_columns(map, x).mul_(ops::resident(map.values, x.device()));
    return x.new_zeros({map.height}).index_add_(0, ops::resident(map.rows, x.device()), terms);
  }
  return scatter(map, x, 0, [](auto sum, auto value, auto entry) { return sum + value * entry; });
}

at::Tensor apply_transposed(const SparseMap& map, const at::Tensor& x) { return apply(transposed(map), x); }

Bounds coarse_bounds(const SparseMap& prolongation, const Bounds& fine, const at::Tensor& x, const at::Tensor& coarse) {
  if (!fine.any()) return {};
  const at::Tensor sums = apply(prolongation, at::ones_like(coarse));
  const auto least = [&](const at::Tensor& gaps) {
    if (is_on_device(x)) {
      return at::full_like(coarse, INFINITY)
          .scatter_reduce_(0, ops::resident(prolongation.columns, x.device()),
                           at_columns(transposed(prolongation), gaps / sums), "amin");
    }
    return scatter(transposed(prolongation), gaps / sums, INFINITY,
                   [](auto a, auto, auto b) { return std::min(a, b); });
  };
  return {coarse - least(x - fine.lower), coarse + least(fine.upper - x)};
}

double norm_bound(const SparseMap& map) {
  return std::sqrt(row_sums(map).max().item<double>() * row_sums(transposed(map)).max().item<double>());
}

Transfer given_transfer(const at::Tensor& prolongation, const at::Tensor& restriction) {
  const SparseMap p = entries_of(prolongation, "prolongation");
  require(row_sums(transposed(p)).gt(0).all().item<bool>(), "a prolongation has a column of zeros");
  const SparseMap r = restriction.defined() ? entries_of(restriction, "restriction") : averaging(transposed(p));
  require(r.height == p.width && r.width == p.height, "a restriction is {} x {}, and its prolongation {} x {}",
          r.height, r.width, p.height, p.width);
  return {p, r};
}

Transfer identity(int64_t size) { return injection(size, 0, size); }

Transfer interpolation(int64_t fine, int64_t coarse) {
  const at::Tensor places = at::arange(fine, at::kDouble) * (coarse - 1) / std::max<int64_t>(1, fine - 1);
  const at::Tensor left = places.floor().to(at::kLong), between = (places > left).nonzero().flatten();
  const SparseMap p{at::cat({at::arange(fine), between}), at::cat({left, left.index_select(0, between) + 1}),
                    at::cat({1 - (places - left), (places - left).index_select(0, between)}), fine, coarse};
  return {p, averaging(transposed(p))};
}

Transfer copying(int64_t fine) { return {halving(fine), averaging(transposed(halving(fine)))}; }

Transfer sharing(int64_t fine) { return {transposed(copying(fine).restriction), transposed(halving(fine))}; }

Transfer injection(int64_t fine, int64_t first, int64_t count) {
  const SparseMap p{at::arange(first, first + count), at::arange(count), at::ones({count}, at::kDouble), fine, count};
  return {p, transposed(p)};
}

Transfer kronecker(const Transfer& a, const Transfer& b) {
  return {kronecker(a.prolongation, b.prolongation), kronecker(a.restriction, b.restriction)};
}

Transfer block_diagonal(const std::vector<Transfer>& blocks) {
  Transfer all{joined(blocks, &Transfer::prolongation), joined(blocks, &Transfer::restriction)};
  for (const Transfer& block : blocks) all.detail = std::max(all.detail, block.detail);
  return all;
}

Transfer transfer_by_axes(const std::vector<std::vector<AxisRule>>& parameters) {
  const std::map<std::string, Transfer (*)(int64_t)> rules = {
      {"same", identity}, {"copy", copying}, {"share", sharing}, {"interpolate", [](int64_t fine) {
                                                                    return interpolation(fine, (fine + 1) / 2);
                                                                  }}};
  std::vector<Transfer> blocks;
  for (const std::vector<AxisRule>& axes : parameters) {
    Transfer& block = blocks.emplace_back(identity(1));
    for (const auto& [rule, fine] : axes) block = kronecker(block, rules.at(rule)(fine));
  }
  return block_diagonal(blocks);
}

std::optional<Subspace> later_layers(const Layout& layout, int64_t level) {
  const int64_t layers = layout.back().layer + 1;
  const auto size_at = [&](int64_t depth) {
    int64_t size = 0;
    for (const Piece& piece : layout) size += piece.layer >= layers - (layers >> depth) ? piece.size() : 0;
    return size;
  };
  const int64_t fine = size_at(level - 1), coarse = size_at(level);
  if (coarse == 0) return std::nullopt;
  return Subspace{std::make_shared<Transfer>(injection(fine, fine - coarse, coarse))};
}

}  // namespace palmette::nn
