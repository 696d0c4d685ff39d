#include "palmette/jobs/predict.h"

#include <ATen/ATen.h>

#include "core/device.h"
#include "core/plain_tensors.h"
#include "core/text.h"
#include "io/vtk.h"
#include "tasks/flat_task.h"

namespace palmette {
namespace {

at::Tensor checked(const at::Tensor& given, const char* name) {
  require(given.dim() > 0 && given.numel() > 0 && !given.is_complex(),
          "the {} must be an array of real numbers that is not empty", name);
  at::Tensor values = given.detach().to(at::kCPU, at::kDouble).to_dense();
  require(values.isfinite().all().item<bool>(), "the {} hold NaN or infinity", name);
  return values;
}

tasks::Query query_of(const PredictOptions& options, const std::string& kind) {
  require((options.points.empty() || !options.point_values.defined()) &&
              (options.inputs.empty() || !options.input_values.defined()),
          "points or inputs are given both as a file and as values");
  tasks::Query query{
      .grid = options.grid, .at = options.at, .formulas = options.evaluate, .device = usable_device(options.device)};
  if (!options.points.empty()) query.points = io::ArrayFile({}, options.points).table();
  if (options.point_values.defined()) {
    const at::Tensor values = checked(options.point_values, "points");
    query.points = {.origin = "the array of points", .numbers = values.reshape({values.size(0), -1})};
  }
  if (!options.inputs.empty()) {
    const io::ArrayFile file({}, options.inputs);
    const bool by_name = kind == "classify" && file.is_text() && !query.points;
    if (by_name) query.points = file.table();
    if (!by_name) query.inputs = file.array({"inputs", "images", "x"});
  }
  if (options.input_values.defined()) query.inputs = checked(options.input_values, "inputs");
  return query;
}

std::string contents(const tasks::Prediction& answer, const std::string& format) {
  if (format == ".npy") return io::npy_bytes(answer.values);
  std::vector<std::string> names = answer.names;
  if (!answer.labels.empty()) names.emplace_back("label");
  if (format == ".csv") return io::csv_text(names, answer.values, answer.labels);
  require(answer.coordinates > 0, "a classifier's answers have no places, so they cannot be VTK");
  return io::vtk_bytes(names, answer.values, answer.coordinates, answer.grid);
}

}  // namespace

PredictResult predict(const PredictOptions& options) {
  const Stopwatch clock;
  const PlainTensors plain;
  const fs::path& output = options.output;
  const std::string format = lower_case(output.extension().string());
  require(output.empty() || format == ".csv" || format == ".npy" || format == ".vtk",
          "{} must end in .csv, .npy or .vtk", output.string());
  require(!fs::is_directory(output), "{} is a folder", output.string());
  require(options.force || !fs::exists(output), "{} already exists. Choose another, or replace it with --force.",
          output.string());
  for (const fs::path& input : {options.points, options.inputs})
    require(!fs::exists(input) || !fs::exists(output) || !fs::equivalent(input, output), "the output {} is an input",
            output.string());
  const tasks::StoredModel stored(options.run);
  const std::string kind = stored.task().text("kind");
  const tasks::Prediction answer = tasks::flat_kind(kind).predict(stored, query_of(options, kind));
  if (!output.empty()) {
    const std::string bytes = contents(answer, format);
    if (output.has_parent_path()) fs::create_directories(output.parent_path());
    write_file_atomically(output, bytes);
  }
  return {answer.names, answer.values, answer.labels, clock.seconds()};
}

}  // namespace palmette
