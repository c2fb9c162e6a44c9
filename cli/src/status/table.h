#pragma once

#include <string>
#include <vector>

namespace gradcoord::cli {

using Row = std::vector<std::string>;

// Lines up rows of printable text in columns, a line each.
std::string FormatTable(const std::vector<Row>& rows, size_t indent);

}  // namespace gradcoord::cli
