// `palmette predict`.
#include <fmt/ranges.h>

#include "core/registry.h"
#include "core/text.h"
#include "palmette/jobs/predict.h"
#include "verbs/verb_table.h"

namespace palmette::training {
namespace {

std::string prediction_summary(const PredictOptions& options, const PredictResult& result) {
  return verbs::aligned({{"rows", std::to_string(result.values.size(0))},
                         {"columns", fmt::format("{:.200}", fmt::to_string(fmt::join(result.columns, ", ")))},
                         {"file", options.output.string()}});
}

void hold_coordinates(PredictOptions& options, const verbs::Value& value) {
  for (const auto& [name, text] : std::get<Settings>(value))
    options.at[std::string(trimmed(name))] =
        std::get<double>(parse_option("--at " + name, text, real_option("", 0, "", -HUGE_VAL)));
}

verbs::ResultFields<PredictResult> prediction_fields() {
  return verbs::ResultFields<PredictResult>()
      .add("columns", &PredictResult::columns)
      .add("seconds", &PredictResult::seconds)
      .add("rows", [](const PredictResult& r) { return r.values.size(0); });
}

bool register_predict() {
  using O = PredictOptions;
  using enum verbs::Need;
  return verbs::VerbTable<O>({.name = "predict",
                              .function = "predict",
                              .summary = "Evaluate the model of a finished run at points, on a grid or on new inputs",
                              .details = "It returns a float64 tensor for each column, and for a classifier the list "
                                         "\"label\". Nothing is written without an `output`.",
                              .returns = verbs::Returns::kColumns})
      .field(&O::run, {"run", "RUN", "", "The run's folder", kRequired})
      .array(&O::points, &O::point_values,
             {"points", "--points", "FILE", "A table or array with a point in each row", kLeading})
      .field(&O::output, {.name = "output",
                          .flag = "-o,--output",
                          .placeholder = "FILE",
                          .help = "The .csv, .npy or .vtk file to write",
                          .need = kInCommand})
      .field(&O::grid, {.name = "grid",
                        .flag = "--grid",
                        .placeholder = "N[,M]",
                        .help = "Or this many points along each coordinate",
                        .splits = true})
      .field({"at", "--at", "NAME=VALUE", "Hold a coordinate, such as t=0.5; may be repeated", kOptional,
              verbs::Type::kSettings},
             hold_coordinates)
      .array(&O::inputs, &O::input_values,
             {"inputs", "--inputs", "FILE", "An operator's input functions, or a classifier's images"})
      .field(&O::evaluate,
             {"evaluate", "--evaluate", "FORMULA", "A further column, such as u_x or an equation; may be repeated"})
      .force("Replace an earlier prediction")
      .reading_numbers()
      .device()
      .runs(prediction_fields().infos(), [](const O& options, const verbs::Call& call) {
        const PredictResult result = predict(options, call.sink);
        return verbs::Outcome{prediction_fields().json(result),
                              prediction_summary(options, result),
                              {result.columns, result.values, result.labels}};
      });
}

const bool kPredictVerb = register_predict();

}  // namespace
}  // namespace palmette::training
