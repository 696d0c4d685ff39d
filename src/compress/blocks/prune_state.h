// What a pruning run has found so far. It is the checkpoint, and in the end part of palmette.json.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "io/json.h"

namespace palmette::compress {

/// What pruning did to one layer.
struct LayerRecord {
  std::string name;
  std::string kind;  ///< The name within its block.
  int64_t block = 0;
  int64_t weights = 0;
  int64_t zeros = 0;
  double error = 0;        ///< |X (W - V)^T|^2 / |X W^T|^2 on held-out inputs X, before any recovery.
  double wanda_error = 0;  ///< The error of Wanda's mask on the same statistics.
  double seconds = 0;      ///< In the solver.
  std::vector<std::string> notes;
  int64_t rows = 0;  ///< The rows of calibration data. It is not stored.
};
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE_ONLY_SERIALIZE(LayerRecord, name, kind, block, weights, zeros, error, wanda_error,
                                                  seconds, notes)

/// The errors are null, and so NaN, for an expert that no held-out token has reached.
inline void from_json(const nlohmann::json& json, LayerRecord& layer) {
  const auto error = [&](const char* key) { return json.at(key).is_null() ? NAN : json.at(key).get<double>(); };
  layer = {json.at("name"), json.at("kind"),      json.at("block"),   json.at("weights"), json.at("zeros"),
           error("error"),  error("wanda_error"), json.at("seconds"), json.at("notes")};
}

inline double share_of_zeros(const std::vector<LayerRecord>& layers) {
  double zeros = 0;
  double weights = 0;
  for (const LayerRecord& layer : layers) {
    zeros += static_cast<double>(layer.zeros);
    weights += static_cast<double>(layer.weights);
  }
  return zeros / weights;
}

/// One block's held-out loss before and after recovery.
struct RecoveryRecord {
  int64_t block = 0;
  double loss_before = 0;
  double loss_after = 0;
  bool kept = false;
};
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(RecoveryRecord, block, loss_before, loss_after, kept)

struct PruneState {
  int64_t blocks_done = 0;
  std::string tokens_sha256;
  std::vector<double> block_sparsities;
  std::vector<LayerRecord> layers;
  std::vector<RecoveryRecord> recovery;
  std::map<std::string, double> stage_seconds;
};
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(PruneState, blocks_done, tokens_sha256, block_sparsities, layers, recovery,
                                   stage_seconds)

}  // namespace palmette::compress
