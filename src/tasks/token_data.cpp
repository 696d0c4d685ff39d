#include "tasks/token_data.h"

#include <ATen/ATen.h>

#include "core/random.h"
#include "io/sha256.h"
#include "ops/cross_entropy.h"
#include "ops/parallel.h"
#include "tasks/tokenizing.h"

namespace palmette::tasks {
namespace {

constexpr int64_t kScanLength = 1 << 18;

int64_t largest_in(const io::TokenFiles& files, int64_t first, int64_t symbols) {
  std::vector<int64_t> run(std::min(kScanLength, files.size() - first));
  files.read(first, run, symbols);
  return std::ranges::max(run);
}

}  // namespace

TokenData::TokenData(const Options& task, const TaskSetup& setup, io::ModelSource* model) {
  std::vector<FileList> lists = {files_named(task, "text", setup)};
  if (!task.text("validation").empty()) {
    task.forbid("validation_fraction", "task.validation names the validation data");
    lists.push_back(files_named(task, "validation", setup));
  }
  vocabulary_ = choose_vocabulary(task, setup, lists, model);
  for (const FileList& list : lists) files_.emplace_back(as_token_files(list, task, vocabulary_, setup));

  const int64_t most = task.integer("validation_tokens");
  training_end_ = files_[0].size();
  validation_end_ = std::min(most, held_out().size());
  if (files_.size() == 1) {
    validation_end_ = training_end_;
    const auto kept = static_cast<int64_t>(static_cast<double>(training_end_) * (1 - task.real("validation_fraction")));
    validation_begin_ = training_end_ = std::max(kept, validation_end_ - most);
  }
  require(training_tokens() >= 2 && validation_tokens() >= 2,
          "too little text: task.text leaves {} tokens for training and {} for validation, and each needs at least 2",
          training_tokens(), validation_tokens());
}

int64_t TokenData::count_symbols(const EventSink& sink) const {
  int64_t largest = 0;
  for (const io::TokenFiles& files : files_) {
    Progress progress(sink, "finding the largest token", static_cast<double>(files.size()));
    for (int64_t first = 0; first < files.size(); first += kScanLength) {
      largest = std::max(largest, largest_in(files, first, INT32_MAX));
      progress.advance(kScanLength);
    }
  }
  return largest + 1;
}

void TokenData::limit_to(int64_t symbols) {
  symbols_ = symbols;
  for (const io::TokenFiles& files : files_) {
    for (int64_t first = 0; first < files.size(); first += std::max(kScanLength, files.size() / 64))
      largest_in(files, first, symbols);
  }
}

Settings TokenData::hashes() const {
  return {{"task.text", files_[0].fingerprint()},
          {"task.validation", files_.size() > 1 ? held_out().fingerprint() : ""},
          {"task.tokenizer", vocabulary_ ? io::sha256(vocabulary_->file.dump()) : ""}};
}

Windows TokenData::read(const io::TokenFiles& files, const std::vector<int64_t>& starts, int64_t length,
                        int64_t end) const {
  Windows windows{.ids = at::zeros({std::ssize(starts), length}, at::kLong),
                  .targets = at::full({std::ssize(starts), length}, ops::kNoTarget, at::kLong)};
  for (int64_t row = 0; row < std::ssize(starts); ++row) {
    std::vector<int64_t> tokens(std::min(length + 1, end - starts[row]));
    files.read(starts[row], tokens, symbols_);
    std::copy(tokens.begin(), tokens.end() - 1, windows.ids.data_ptr<int64_t>() + row * length);
    std::copy(tokens.begin() + 1, tokens.end(), windows.targets.data_ptr<int64_t>() + row * length);
    windows.terms += std::ssize(tokens) - 1;
  }
  return windows;
}

Windows TokenData::training(const Samples& samples, int64_t length, uint64_t seed) const {
  const int64_t inputs = training_end_ - 1, count = ops::divide_up(inputs, length);
  std::vector<int64_t> starts;
  for (int64_t sample = samples.first; sample < samples.first + samples.count; ++sample) {
    Random epoch(Random(seed).next() + sample / count);
    const int64_t offset = epoch.below(std::min(length, inputs));
    starts.push_back((offset + shuffled(sample % count, count, epoch.next()) * length) % inputs);
  }
  return read(files_[0], starts, length, training_end_);
}

Windows TokenData::validation(const Samples& samples, int64_t length) const {
  std::vector<int64_t> starts;
  for (int64_t sample = samples.first; sample < samples.first + samples.count; ++sample) {
    if (validation_begin_ + sample * length + 1 < validation_end_)
      starts.push_back(validation_begin_ + sample * length);
  }
  return read(held_out(), starts, length, validation_end_);
}

}  // namespace palmette::tasks
