#include "train/task/flat_task.h"

#include <ATen/ATen.h>

#include "core/device.h"
#include "core/progress.h"
#include "core/random.h"
#include "io/option_json.h"
#include "io/sha256.h"
#include "io/tensors/checkpoint.h"
#include "report/html.h"
#include "train/report/heat_map.h"
#include "train/task/repeated_rows.h"

namespace palmette::training {
namespace {

constexpr int kNewestModelVersion = 2;

std::string solution_html(const fs::path& run, const Settings& /*config*/, const std::string& of_run) {
  if (!fs::exists(run / kModelFile)) return "";
  std::string figures;
  for (const Picture& picture : StoredModel(run).pictures()) figures += figure(picture);
  return report::panels("Solution" + of_run, "", figures);
}

}  // namespace

DomainTaskKind flat_kind(std::string name, std::string summary) {
  return {{.name = std::move(name),
           .summary = std::move(summary),
           .traits = {.autograd = false, .sparse = false, .error = true},
           .unit = [](const Settings&) { return "tokens"; },  // It counts none, and results have that field.
           .report = solution_html}};
}

void require_prediction_memory(double numbers, const std::string& remedy) {
  constexpr double kBytesEach = 64;  // A few copies as float64, and up to twice the digits as text.
  require_memory(kBytesEach * numbers, at::kCPU, fmt::format("a prediction of {:.3g} numbers", numbers), remedy);
}

io::ArrayFile FlatTask::open(const Options& task, const std::string& name, const io::TableKind& kind) {
  const std::string key = "task." + name;
  require(!task.text(name).empty(), "[task] needs '{}'", name);
  io::Reading how = io::Reading::of_task(task, setup_.sink);
  if (kind.content == io::Content::kLabels) how.options.header.clear();  // The number of samples tells that.
  io::ArrayFile file = io::reading(key, [&] { return io::ArrayFile(setup_.base_of(key), task.text(name), how, kind); });
  hashes_[key] = io::sha256(io::sha256(file.bytes()) + file.member);
  return file;
}

void FlatTask::start(std::vector<Options> sections, const Layout& layout, const at::Tensor& first_weights) {
  sections_ = std::move(sections);
  weights_ = first_weights.to(like());
  parameters_ = parameters_in(weights_, layout);
}

at::Tensor FlatTask::drawn(const Samples& samples, int64_t size) const {
  std::vector<int64_t> items;
  for (int64_t n = samples.first; n < samples.first + samples.count; ++n)
    items.push_back(shuffled(n % size, size, Random(setup_.seed).next() + n / size));
  return at::tensor(items);
}

std::pair<at::Tensor, at::Tensor> FlatTask::split(int64_t size, double held_out) const {
  require(size >= 2, "there is one sample, and so none to hold out");
  const auto count = std::clamp<int64_t>(std::llround(held_out * static_cast<double>(size)), 1, size - 1);
  const at::Tensor order = at::tensor(Random(setup_.seed).permutation(size));
  return {order.slice(0, count), order.slice(0, 0, count)};
}

std::pair<at::Tensor, at::Tensor> FlatTask::split(const at::Tensor& rows, const Options& task) const {
  const int64_t size = rows.size(0);
  const at::Tensor firsts = first_copies(rows), distinct = (firsts == at::arange(size)).nonzero().flatten();
  if (distinct.numel() == size || task.flag("allow_overlap") || repeats_by_chance(rows))
    return split(size, task.real("validation_fraction"));
  const at::Tensor held = distinct.index_select(0, split(distinct.numel(), task.real("validation_fraction")).second);
  const at::Tensor order = at::tensor(Random(setup_.seed).permutation(size));
  const at::Tensor is_held = at::isin(firsts.index_select(0, order), held);
  emit(setup_.sink, Event::Kind::kNote,
       fmt::format("{} of the {} samples repeat others, and each is held out or trained on with its copies",
                   size - distinct.numel(), size));
  return {order.masked_select(~is_held), order.masked_select(is_held)};
}

NamedState FlatTask::stored_tensors() const {
  NamedState tensors = buffers_;
  for (const Parameter& p : parameters_) tensors[p.name] = p.value;
  return tensors;
}

void FlatTask::write_model(const fs::path& folder, bool for_report) const {
  NamedState tensors = stored_tensors();
  io::Json drawn = io::Json::array();
  for (const Picture& picture : for_report ? pictures() : std::vector<Picture>()) {
    tensors[fmt::format("pictures.{}", drawn.size())] = picture.values.to(at::kFloat).contiguous();
    drawn.push_back({{"title", picture.title}, {"axes", picture.axes}, {"ranges", picture.ranges}});
  }
  io::write_checkpoint(folder / kModelFile, tensors,
                       {{"model_version", model_version_},
                        {"settings", io::values_of(sections_)},
                        {"facts", facts_},
                        {"pictures", drawn}});
}

StoredModel::StoredModel(const fs::path& run) : origin_(run / kModelFile) {
  require(!fs::exists(run / "config.json"), "{} is a language model. Run it with `palmette generate`.", run.string());
  require(fs::exists(origin_), "{} has no {}: it is no run, or its training has not finished", run.string(),
          kModelFile);
  if (fs::exists(run / "run.json")) {
    const Settings settings = io::as_settings(io::member(io::read_json(run / "run.json"), "settings"));
    require(!settings.contains("task.kind") || stored_kind(settings).predict,
            "{} is a run of a task that this program cannot evaluate. Its tensors are in {}.", run.string(), origin_);
  }
  const io::Checkpoint file(origin_);
  record_ = file.record();
  const io::Json& found = io::member(record_, "model_version");
  require(found.is_number_integer() && found >= 1 && found <= kNewestModelVersion,
          "{} has model version {}, and this Palmette reads up to {}", origin_, io::excerpt(found),
          kNewestModelVersion);
  settings_ = io::as_settings(io::member(record_, "settings"));
  tensors_ = file.tensors();
}

const DomainTaskKind& StoredModel::kind() const {
  const DomainTaskKind& kind = stored_kind(settings_);
  require(static_cast<bool>(kind.predict), "there is no task '{}' with a network to evaluate", task().text("kind"));
  return kind;
}

Options StoredModel::task() const {
  std::vector<OptionInfo> declared = {text_option("kind", "")};
  for (const auto& [key, value] : settings_) {
    if (key.starts_with("task.")) declared.push_back(text_option(key.substr(5), ""));
  }
  return {"task", declared, settings_};
}

std::vector<std::string> StoredModel::column_names() const {
  std::vector<std::string> names = {"x", "y", "z", "t", "label"};
  for (const auto& [key, value] : settings_) {
    if (key.starts_with("task.domain.")) names.push_back(key.substr(12));
    if (key.starts_with("task.parameters.")) names.push_back(key.substr(16));
  }
  for (const io::Json& name : io::member(facts(), "columns")) names.push_back(name.is_string() ? name : "");
  return names;
}

Options StoredModel::model(const std::vector<OptionInfo>& declared) const { return {"model", declared, {}, settings_}; }

const at::Tensor& StoredModel::tensor(const std::string& name) const {
  require(tensors_.contains(name), "{} has no tensor '{}'", origin_, name);
  return tensors_.at(name);
}

std::string StoredModel::hash() const {
  std::string all;
  for (const auto& [name, x] : tensors_) all += io::sha256({static_cast<const char*>(x.const_data_ptr()), x.nbytes()});
  return io::sha256(all);
}

void StoredModel::restore(const NamedState& tensors) const {
  for (const auto& [name, wanted] : tensors) {
    require(tensor(name).sizes() == wanted.sizes(), "{}: '{}' does not fit the model's settings", origin_, name);
    wanted.copy_(tensor(name));
  }
}

at::Tensor StoredModel::weights(const Layout& layout) const {
  at::Tensor all = at::empty({size_of(layout)}, at::kDouble);
  for (const Parameter& p : parameters_in(all, layout)) restore({{p.name, p.value}});
  return all;
}

std::vector<Picture> StoredModel::pictures() const {
  return io::reading(origin_, [&] {
    std::vector<Picture> all;
    for (const io::Json& entry : io::member(record_, "pictures")) {
      const Picture& p = all.emplace_back(Picture{entry.at("title"), entry.at("axes"), entry.at("ranges"),
                                                  tensor(fmt::format("pictures.{}", all.size())).to(at::kDouble)});
      require(p.values.dim() == std::ssize(p.axes) && p.ranges.size() == 2 * p.axes.size() && !p.axes.empty() &&
                  p.axes.size() <= 2,
              "a picture does not fit its axes");
    }
    return all;
  });
}

}  // namespace palmette::training
