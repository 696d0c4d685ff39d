// Every place where the engine has several ways to multiply asks here. Built-in rules answer, or a Chooser.
#pragma once

#include <c10/core/ScalarType.h>

#include <list>
#include <memory>
#include <optional>
#include <span>
#include <string>

namespace palmette::ops {

/// The places at which the engine chooses a kernel.
enum class Site : uint8_t {
  kProduct,   ///< Any product with a packed right factor. Its choices all give the same bits.
  kTraining,  ///< A dense layer's forward and backward pass.
  kMasked,    ///< Both passes of a layer that keeps a mask.
  kScoring,   ///< A layer that is laid out once for many tall inputs.
  kDecoding,  ///< A PanelMatrix.
};
inline constexpr std::array kSites = {Site::kProduct, Site::kTraining, Site::kMasked, Site::kScoring, Site::kDecoding};

/// kMasked and kScoring are decided before their inputs are known, for this many rows.
inline constexpr int64_t kUsualRows = 512;

/// A product to be done: [rows, depth] times [depth, columns].
struct Work {
  Site site;
  int64_t rows, depth, columns;
  c10::ScalarType type = c10::kFloat;  ///< Of the products, or of a PanelMatrix's values.
  float density = 1;
  bool irregular = false;  ///< A transposed left factor; a PanelMatrix with masks; for kScoring, an empty column.
  int64_t taps = 0;        ///< Of a convolution, whose depth counts them all. No cost model has measured those.
  int threads = 0;         ///< choose() fills in those at hand.

  bool operator==(const Work&) const = default;
};

enum class Kernel : uint8_t {
  kDense,
  kTorch,  ///< LibTorch's own back end, such as MKL or oneDNN.
  kStrassen,
  kSparse,  ///< Lists the entries, and skips the zeros.
  kFused,   ///< Converts packed weights in registers, once for every few rows: bound by memory.
};

/// One way to do a product: a kernel, its threads and its tiles.
struct Choice {
  enum class ThreadShare : uint8_t { kAll, kHalf, kOne };

  Kernel kernel = Kernel::kDense;
  ThreadShare thread_share = ThreadShare::kAll;
  int16_t tile_rows = 528, tile_columns = 128;  ///< The most that a thread takes at a time, at kProduct.

  /// Returns the number of threads to use, for a ThreadLimit.
  [[nodiscard]] int64_t threads() const;
  [[nodiscard]] std::string name() const;
  bool operator==(const Choice&) const = default;
};

const char* site_name(Site site);
std::span<const Choice> choices_at(Site site);
/// Whether it can do the work, and differs from the choices before it.
bool applies(const Choice& choice, const Work& work);
Choice built_in_choice(const Work& work);

/// Picks a Choice for each product. It is a function of the work alone, never of a clock, so that a run rounds the same
/// way every time.
class Chooser {
 public:
  virtual ~Chooser() = default;
  [[nodiscard]] virtual Choice choose(const Work& work) const = 0;
  [[nodiscard]] virtual std::optional<double> seconds(const Work& /*work*/) const { return std::nullopt; }
};

/// Installs a chooser while it lives. The latest scope that is alive holds for all threads. A null chooser stands for
/// the built-in rules.
class ChooserScope {
 public:
  /// Installs the chooser. If it goes `beneath`, it holds only while no other does.
  explicit ChooserScope(std::shared_ptr<const Chooser> chooser, bool beneath = false);
  ChooserScope(const ChooserScope&) = delete;
  ChooserScope& operator=(const ChooserScope&) = delete;
  ~ChooserScope();

 private:
  std::list<std::shared_ptr<const Chooser>>::iterator place_;
};

/// Makes this thread follow the built-in rules while the object lives. That is for results that outlive a run's record,
/// or that must not depend on how many threads were at hand.
class ByTheRules {
 public:
  ByTheRules();
  ByTheRules(const ByTheRules&) = delete;
  ByTheRules& operator=(const ByTheRules&) = delete;
  ~ByTheRules();
};

/// Returns the choice for this work. Each thread remembers the answers.
Choice choose(Work work);
/// What the chooser expects its choice to take, if it knows.
std::optional<double> expected_seconds(const Work& work);

}  // namespace palmette::ops
