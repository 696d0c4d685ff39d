#include "optim/solvers/growing_batch.h"

#include "core/require.h"

namespace palmette::optim {

std::vector<OptionInfo> with_growing_batch(std::vector<OptionInfo> own) {
  own.insert(own.end(), {count_option("batch", 64, "The first, for a closure.", 2, 1e7),
                         count_option("max_batch", 4096, "The largest.", 2, 1e7),
                         count_option("shares", 4, "Parts of the batch, whose gradients give the variance.", 2, 1e7)});
  return own;
}

GrowingBatch::GrowingBatch(const std::string& method, const SolverSetup& setup, double& size)
    : size_(size),
      first_(static_cast<double>(setup.problem->samples() > 0 ? setup.problem->samples()
                                                              : setup.options.integer("batch"))),
      most_(static_cast<double>(setup.options.integer("max_batch"))),
      shares_(setup.options.integer("shares")) {
  const Options& o = setup.options;
  setup.problem->samples() > 0 ? o.forbid("batch", "train.batch is the first one")
                               : o.forbid("shares", "the closure's losses are the shares");
  if (setup.peers.count > 1) o.forbid("shares", "each rank's gradient is a share");
  require(first_ >= 2, "{} needs a batch of at least two samples", method);
  require(first_ < most_, "{} starts at a batch of {}, so max_batch must be above that", method, first_);
  size_ = first_;
}

void GrowingBatch::bound(double variance, double threshold, const at::Tensor& gradient) {
  const double wanted = size_ * variance / std::pow(threshold * length(gradient), 2);
  if (wanted > size_) size_ = std::max(size_, std::min(std::ceil(wanted), most_));
}

}  // namespace palmette::optim
