// Which rank updates each matrix, for a rule that needs it whole. After Canzona (Wang et al. 2026).
#pragma once

#include "palmette/core/parameter.h"

namespace palmette::distributed {

inline constexpr int kByRows = -1;

/// Lists of the parameters' numbers.
using Buckets = std::vector<std::vector<size_t>>;

/// Returns each parameter's owner, or kByRows if every rank takes some rows. Those with a cost stay whole. Each bucket
/// of them, from the costliest, is cut into one run for each rank, in proportion to what the rank still lacks of an
/// even share of all the costs. So the ranks share each bucket's traffic as well as the whole step's work.
std::vector<int> owners_of(const std::vector<Parameter>& parameters, const std::vector<double>& costs,
                           const Buckets& buckets, int ranks);

/// Matrices that the ranks update side by side, between one exchange and the next.
struct MicroGroup {
  std::vector<size_t> members;
  std::vector<int> hosts;  ///< Of each member.
};

/// Deals out the matrices that have a cost, the costliest first, each to the rank with the least in its group. A group
/// ends before one of its ranks would have more than `capacity` of the `sizes`, unless that is one matrix.
std::vector<MicroGroup> micro_groups(const std::vector<double>& costs, const std::vector<double>& sizes,
                                     double capacity, int ranks);

}  // namespace palmette::distributed
