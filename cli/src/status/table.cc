#include "status/table.h"

#include <algorithm>

namespace gradcoord::cli {
namespace {

constexpr size_t kGap = 2;

// In characters, since a UTF-8 continuation byte takes no column.
size_t Width(const std::string& text) {
  return std::count_if(text.begin(), text.end(), [](char c) { return (c & 0xc0) != 0x80; });
}

}  // namespace

std::string FormatTable(const std::vector<Row>& rows, size_t indent) {
  std::vector<size_t> widths;
  for (const Row& row : rows) {
    widths.resize(std::max(widths.size(), row.size()));
    for (size_t i = 0; i < row.size(); ++i) widths[i] = std::max(widths[i], Width(row[i]));
  }
  std::string out;
  for (const Row& row : rows) {
    size_t padding = indent;
    for (size_t i = 0; i < row.size(); ++i) {
      out.append(padding, ' ').append(row[i]);
      padding = widths[i] - Width(row[i]) + kGap;
    }
    out += '\n';
  }
  return out;
}

}  // namespace gradcoord::cli
