#include "host/tuning_table.h"

#include <algorithm>
#include <cctype>
#include <cmath>
#include <sstream>

#include "host/fields.h"
#include "octile/error.h"

namespace octile::detail {
namespace {

constexpr std::string_view kFormatLine = "octile tuning table, format 1\n";
constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF";
constexpr std::string_view kNoCubin = "-";
constexpr int kChecksumDigits = 16;

std::string checksum_line(std::string_view body) { return "checksum " + checksum(body) + '\n'; }

/// Removes `prefix` from the front of `text`, or else throws.
void expect(std::string_view& text, std::string_view prefix, const char* otherwise) {
  if (!text.starts_with(prefix)) throw Error(otherwise);
  text.remove_prefix(prefix.size());
}

/// Removes the line "`label` NAME" from the front of `text`. The name is safe to print.
std::string take_name(std::string_view& text, std::string_view label) {
  expect(text, label, "is damaged");
  const auto is_letter = [](unsigned char c) { return c == '_' || (c < 128 && std::isalnum(c)); };
  std::string name(text.begin(), std::ranges::find_if_not(text, is_letter));
  expect(text, name + '\n', "is damaged");
  return name;
}

/// The same digits whatever the program's locale.
void write_fields(std::string& line, const auto& fields) {
  std::apply([&](auto... field) { ((line += std::to_string(static_cast<int>(field)) + ' '), ...); },
             fields);
}

void read_fields(std::istream& line, const auto& fields) {
  const auto read = [&]<class Field>(Field& field) {
    int value = 0;
    line >> value;
    field = static_cast<Field>(value);
  };
  std::apply([&](auto&... field) { (read(field), ...); }, fields);
}

std::string line_of(const TunedPlan& entry) {
  std::string line;
  write_fields(line, request_fields(entry.request));
  line += ": ";
  write_fields(line, plan_fields(entry.plan));
  return line.append(": ").append(entry.cubin.empty() ? kNoCubin : entry.cubin) + '\n';
}

/// Reads leniently, and leaves it to the caller to see that the entry is written the same way.
TunedPlan entry_of(std::string_view text) {
  std::istringstream line{std::string(text)};
  line.imbue(std::locale::classic());
  TunedPlan entry;
  char colon = 0;
  read_fields(line, request_fields(entry.request));
  line >> colon;
  read_fields(line, plan_fields(entry.plan));
  line >> colon >> entry.cubin;
  const bool is_checksum = entry.cubin.size() == kChecksumDigits &&
                           entry.cubin.find_first_not_of("0123456789abcdef") == std::string::npos;
  if (!is_checksum) entry.cubin.clear();
  return entry;
}

/// The size that follows the number of tokens, and so varies from call to call.
auto& tokens_of(auto& request) { return request.is_wgrad() ? request.k_blocks : request.rows; }

bool are_alike(PlanRequest one, const PlanRequest& other) {
  // Grouped weight gradients cannot be tuned with batch invariance, so one entry serves both kinds
  // of call, where its plan is legal.
  if (one.grouping == Grouping::kKOffsets) one.batch_invariant = other.batch_invariant;
  return request_fields(one) == request_fields(other);
}

bool covers(const TunedPlan& entry, const PlanRequest& request) {
  PlanRequest resized = entry.request;
  tokens_of(resized) = tokens_of(request);
  if (!are_alike(resized, request)) return false;

  const double ratio = 1.0 * tokens_of(request) / tokens_of(entry.request);
  if (!(0.5 < ratio && ratio <= 1.25) || !is_legal(entry.plan, request)) return false;
  if (request.grouping != Grouping::kUniform) return true;
  // With more or fewer tiles the last round fills differently, and the measurement says little.
  const Tiling tiling = entry.plan.tiling();
  return tiling.job_rows(request.extent()) == tiling.job_rows(entry.request.extent());
}

}  // namespace

std::string checksum(std::string_view bytes) {
  uint64_t hash = 0xCBF29CE484222325;  // FNV-1a
  for (const char byte : bytes) hash = (hash ^ static_cast<uint8_t>(byte)) * 0x100000001B3;
  std::string digits(kChecksumDigits, '0');
  for (char& digit : digits) {
    digit = "0123456789abcdef"[hash >> 60];
    hash <<= 4;
  }
  return digits;
}

OwnedTable OwnedTable::parse(std::string text) {
  if (text.starts_with(kByteOrderMark)) text.erase(0, kByteOrderMark.size());
  std::erase(text, '\r');
  std::string_view body = std::string_view(text).substr(0, text.rfind("checksum "));
  const bool is_whole = text.substr(body.size()) == checksum_line(body);
  expect(body, kFormatLine, "is not a tuning table of format 1");
  if (!is_whole) throw Error("is damaged");
  TableOwner owner{take_name(body, "build "), take_name(body, "device ")};

  std::vector<TunedPlan> entries;
  while (!body.empty()) {
    entries.push_back(entry_of(body.substr(0, body.find('\n'))));
    expect(body, line_of(entries.back()), "is damaged");
  }
  return {std::move(owner), TuningTable(std::move(entries))};
}

std::string OwnedTable::text() const {
  std::string body(kFormatLine);
  body += "build " + owner.build + "\ndevice " + owner.device + '\n';
  for (const TunedPlan& entry : table.entries()) body += line_of(entry);
  return body + checksum_line(body);
}

void TuningTable::add(const TunedPlan& entry) {
  std::erase_if(entries_,
                [&](const TunedPlan& old) { return are_alike(old.request, entry.request); });
  entries_.push_back(entry);
}

const TunedPlan* TuningTable::find(const PlanRequest& request) const {
  const auto distance = [&](const TunedPlan& entry) {
    return std::abs(std::log(1.0 * tokens_of(request) / tokens_of(entry.request)));
  };
  const TunedPlan* nearest = nullptr;
  for (const TunedPlan& entry : entries_) {
    if (covers(entry, request) && (nearest == nullptr || distance(entry) < distance(*nearest))) {
      nearest = &entry;
    }
  }
  return nearest;
}

}  // namespace octile::detail
