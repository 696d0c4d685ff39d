// Accounts for every field of a record: a reader uses it, or it is left out and named, or the record is refused.
#pragma once

#include <optional>
#include <set>
#include <string>
#include <vector>

#include "io/json.h"
#include "io/tables/records.h"
#include "palmette/core/events.h"

namespace palmette::io {

/// Whether a value holds nothing: it is null or blank, or a list or object of such values.
bool is_blank(const Json& value);

/// Whether the name says which record this is, where it comes from, or how it is filed. A score is no bookkeeping,
/// since a low one marks an answer that must not be learnt.
bool is_bookkeeping(const std::string& name);

/// Refuses data for training whose field "split" marks some of them as held out.
class SplitCheck {
 public:
  void see(std::string_view split);

 private:
  bool trains_ = false;
  std::string held_out_;
};

/// The fields that were left out of some records. Names match in any letter case, and at any depth.
class FieldAudit {
 public:
  /// `ignored` are the fields that the user leaves out, with the config's key or the flag that is called `setting`.
  /// "*" stands for all that a conversation can do without.
  FieldAudit(const std::vector<std::string>& ignored, std::string setting);

  /// The sentence that tells how to leave these fields out.
  [[nodiscard]] std::string remedy(const std::set<std::string>& names) const;
  /// Refuses a field that the user leaves out although no record had it.
  void require_ignored_seen() const;
  /// Names the fields that were left out of `origin` in a note, if there are any.
  void report(const std::string& origin, const EventSink& sink) const;

 private:
  friend class RecordFields;

  [[nodiscard]] bool ignores(const std::string& name) const;

  std::set<std::string> ignored_;
  std::string setting_;
  std::set<std::string> seen_ignored_, bookkeeping_, blank_, repeated_, passed_on_;
};

/// The fields of one record and of the objects within it, which must outlive this.
class RecordFields {
 public:
  using Names = std::initializer_list<const char*>;

  RecordFields(const Json& record, FieldAudit& audit, AsWritten written = {});

  [[nodiscard]] const Json& record() const { return record_; }
  [[nodiscard]] const FieldAudit& audit() const { return audit_; }

  /// The first of these members that holds something, or else the first that is not null; null if there is none. It
  /// does not see the members that the user leaves out.
  [[nodiscard]] const Json* find(const Json& object, Names names) const;
  /// Finds a member as `find` does, and counts it as used.
  const Json* take(const Json& object, Names names);
  /// Takes a member without which the object cannot be read, such as a message's role. The user may leave out a field
  /// of the same name elsewhere.
  const Json* take_essential(const Json& object, Names names);

  /// A value within the record, with its keys in the order in which they were written.
  OrderedJson as_written(const Json& value);

  /// Declares that these fields of the record do not change its meaning for this reader.
  void allow(Names names);
  /// Declares that a field of the record with this value only repeats what was used.
  void repeats(Json value);
  /// Declares that the user's function gets the record, and so uses its other fields, except for these.
  void pass_on(Names except);

  /// Refuses the record by the names of the fields that remain, unless they are blank or bookkeeping.
  void finish();

 private:
  [[nodiscard]] const Json* search(const Json& object, Names names, bool essential) const;
  const Json* use(const Json& object, const Json* member);
  /// Where the audit lists an unused field; null if the field may not be left out.
  [[nodiscard]] std::set<std::string>* list_for(const std::string& name, const Json& value, bool outermost) const;

  const Json& record_;
  FieldAudit& audit_;
  AsWritten written_;
  OrderedJson ordered_;
  std::map<const Json*, const OrderedJson*> twins_;
  std::set<const Json*> objects_, used_;
  std::set<std::string> allowed_;
  std::vector<Json> repeated_;
  std::optional<std::set<std::string>> not_passed_on_;
};

}  // namespace palmette::io
