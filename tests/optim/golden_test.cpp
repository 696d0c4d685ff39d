// Trajectories of the authors' code. tests/golden/optim/README.md says where each comes from.
#include <deque>

#include "core/text.h"
#include "io/json.h"
#include "optim/engine/optimizer.h"
#include "palmette/multilevel/minimizer.h"
#include "support/support.h"

namespace palmette::testing {
namespace {

using io::Json;

struct Source {
  std::string file;
  std::string method;
};

/// The file's hyperparameters under Palmette's names.
Settings settings_for(const Source& source, const Json& example) {
  const Json& hyper = example["hyper"];
  std::map<std::string, std::string> renamed;
  if (source.method == "shampoo") renamed = {{"max_dim", "block"}, {"start_step", "start"}};
  Settings settings;
  for (const auto& item : hyper.items()) {
    const Json& value = item.value();
    if (value.is_array() || value == "auto") continue;
    const std::string key = renamed.contains(item.key()) ? renamed[item.key()] : item.key();
    settings[key] = value.is_null() ? "none" : value.is_string() ? value.get<std::string>() : value.dump();
  }
  if (source.method.ends_with("-hd")) settings["rule"] = "additive";
  if (source.method == "muon") settings["adam_weight_decay"] = settings["weight_decay"];
  if (example["name"] == "bfloat16_iteration") settings["iteration_dtype"] = "bfloat16";
  if (source.method != "scion") {
    settings["decay_vectors"] = "true";
    return settings;
  }
  const Settings norms = {{"Spectral", "spectral"}, {"Sign", "sign"}, {"ColNorm", "columns"}, {"RowNorm", "rows"}};
  settings.insert({{"hidden_norm", norms.at(hyper["norms"][0])},
                   {"head_norm", norms.at(hyper["norms"][1])},
                   {"hidden_radius", hyper["radius"][0].dump()},
                   {"head_radius", hyper["radius"][1].dump()},
                   {"vector_radius", hyper["radius"][2].dump()}});
  return settings;
}

void expect_trajectory(const Source& source, const Json& file, const Json& example, at::ScalarType type,
                       double tolerance) {
  const auto tensors = [&](const Json& lists, at::ScalarType as) {
    optim::Tensors all;
    for (size_t i = 0; i < lists.size(); ++i)
      all.push_back(
          at::tensor(lists[i].get<std::vector<double>>()).to(as).view(file["shapes"][i].get<std::vector<int64_t>>()));
    return all;
  };
  const optim::Tensors weights = tensors(file["init"], type);
  // Each manifold has an optimizer of its own.
  const Json& manifolds = io::member(example["hyper"], "manifolds");
  const size_t together = manifolds.is_null() ? weights.size() : 1;
  std::deque<optim::GroupOptimizer> optimizers;
  for (size_t first = 0; first < weights.size(); first += together) {
    std::vector<Parameter> parameters;
    for (size_t i = first; i < first + together; ++i)
      parameters.push_back(
          {std::to_string(i), weights[i], source.method == "scion" && i == 1 ? Role::kHead : Role::kHidden});
    Settings settings = settings_for(source, example);
    if (!manifolds.is_null()) {
      settings["manifold"] = manifolds[first];
      if (manifolds[first] != "poincare") settings.erase("exact");
    }
    optimizers.emplace_back(source.method, settings, parameters);
  }
  ASSERT_EQ(file["grads"].size(), 12);
  for (size_t step = 0; step < file["grads"].size(); ++step) {
    const optim::Tensors gradients = tensors(file["grads"][step], type);
    for (size_t i = 0; i < optimizers.size(); ++i)
      optimizers[i].step(together == 1 ? optim::Tensors{gradients[i]} : gradients);
    const optim::Tensors expected = tensors(example["params"][step], at::kDouble);
    for (size_t i = 0; i < weights.size(); ++i)
      ASSERT_LE((weights[i] - expected[i]).abs().max().item<double>(), tolerance)
          << "step " << step + 1 << ", tensor " << i;
  }
}

/// The shared folder's file if there is one, or else the project's copy. Tests run in the project's root.
Json golden(const std::string& name) {
  const std::string shared = environment("PALMETTE_SHARED");
  const fs::path file = fs::path("golden/optim") / (name + ".json");
  return io::read_json(!shared.empty() && fs::exists(shared / file) ? shared / file : "tests" / file);
}

class GoldenGCond : public ::testing::TestWithParam<const char*> {};

TEST_P(GoldenGCond, FollowsEveryTrajectoryOfTheAuthorsCode) {
  const Json file = golden(GetParam());
  const auto vector = [](const Json& list) { return at::tensor(list.get<std::vector<double>>()); };
  ASSERT_GE(file["cases"].size(), 2);
  for (const Json& example : file["cases"]) {
    const at::Tensor x = vector(file["init"][0]).requires_grad_();
    const Json& hyper = example["hyper"];
    Settings settings = {{"base", "sgd"}, {"base.lr", hyper["lr"].dump()}, {"stability", hyper["weights"][0].dump()}};
    for (const char* key : {"smooth", "beta", "window", "norm_beta", "accumulation", "stochastic"}) {
      if (hyper.contains(key)) settings[key] = hyper[key].dump();
    }
    if (hyper["smooth"].get<bool>()) settings["power"] = hyper["power"].dump();
    for (size_t i = 0; const char* key : {"critical", "main", "weak"}) settings[key] = hyper["thresholds"][i++].dump();
    Minimizer minimizer({x}, {.method = "gcond", .settings = settings});
    for (size_t step = 0; step < 12; ++step) {
      minimizer.step({[&] {
        Evaluation losses;
        for (const Json& gradient : file["grads"][step][0])
          losses.terms.emplace_back(std::to_string(losses.terms.size()), x.dot(vector(gradient)));
        return losses;
      }});
      ASSERT_TRUE(close(x, vector(example["params"][step][0]), 1e-9)) << example["name"] << ", step " << step;
    }
  }
}

INSTANTIATE_TEST_SUITE_P(, GoldenGCond, ::testing::Values("gcond", "gcond_accumulated"));

class Golden : public ::testing::TestWithParam<Source> {};

TEST_P(Golden, FollowsEveryTrajectoryOfTheAuthorsCode) {
  const Json file = golden(GetParam().file);
  ASSERT_FALSE(file["cases"].empty());
  for (const Json& example : file["cases"]) {
    SCOPED_TRACE(example["name"].dump());
    const bool exact = example["dtype"] == "float64";
    expect_trajectory(GetParam(), file, example, exact ? at::kDouble : at::kFloat, example["atol"]);
    // Only float32 reaches the kernels. Shampoo's first factors are singular, which magnifies its rounding.
    if (exact) expect_trajectory(GetParam(), file, example, at::kFloat, GetParam().method == "shampoo" ? 5e-3 : 1e-4);
  }
}

INSTANTIATE_TEST_SUITE_P(, Golden,
                         ::testing::Values(Source{"muon", "muon"}, Source{"normuon", "normuon"},
                                           Source{"scion", "scion"}, Source{"shampoo", "shampoo"},
                                           Source{"soap", "soap"}, Source{"soap_two_sided", "soap"},
                                           Source{"adam_sn", "adam-sn"}, Source{"adam_snsm", "adam-snsm"},
                                           Source{"dog", "dog"}, Source{"ldog", "ldog"}, Source{"sgd_hd", "sgd-hd"},
                                           Source{"adam_hd", "adam-hd"}, Source{"mfac", "mfac"},
                                           Source{"riemannian_adam", "riemannian-adam"}),
                         [](const auto& named) { return named.param.file; });

}  // namespace
}  // namespace palmette::testing
