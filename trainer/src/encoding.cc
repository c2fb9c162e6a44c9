#include "encoding.h"

#include <array>
#include <cstdint>
#include <string_view>

namespace gradcoord::trainer {
namespace {

constexpr uint32_t kReplacement = 0xfffd;

struct WideEncoding {
  std::string_view mark;  // One code unit long.
  bool big_endian;
};

// UTF-32 is first because its little-endian mark starts with UTF-16's.
constexpr std::array<WideEncoding, 4> kWideEncodings = {{
    {{"\xff\xfe\0\0", 4}, false},
    {{"\0\0\xfe\xff", 4}, true},
    {"\xff\xfe", false},
    {"\xfe\xff", true},
}};

uint32_t FirstUnit(std::string_view bytes, const WideEncoding& encoding) {
  const size_t width = encoding.mark.size();
  uint32_t unit = 0;
  for (size_t i = 0; i < width; ++i) {
    unit = unit << 8 | static_cast<unsigned char>(bytes[encoding.big_endian ? i : width - 1 - i]);
  }
  return unit;
}

void AppendUtf8(uint32_t code, std::string& out) {
  if ((code >= 0xd800 && code <= 0xdfff) || code > 0x10ffff) code = kReplacement;
  if (code < 0x80) {
    out += static_cast<char>(code);
    return;
  }
  const int tail = code < 0x800 ? 1 : code < 0x10000 ? 2 : 3;
  out += static_cast<char>(0xff80 >> tail | code >> 6 * tail);
  for (int i = tail - 1; i >= 0; --i) out += static_cast<char>(0x80 | (code >> 6 * i & 0x3f));
}

std::string Decode(std::string_view bytes, const WideEncoding& encoding) {
  const size_t width = encoding.mark.size();
  bytes.remove_prefix(width);  // The mark.
  std::string out;
  while (bytes.size() >= width) {
    uint32_t code = FirstUnit(bytes, encoding);
    bytes.remove_prefix(width);
    if (width == 2 && (code & 0xfc00) == 0xd800 && bytes.size() >= width) {
      if (const uint32_t low = FirstUnit(bytes, encoding); (low & 0xfc00) == 0xdc00) {
        code = 0x10000 + ((code & 0x3ff) << 10 | (low & 0x3ff));
        bytes.remove_prefix(width);
      }
    }
    AppendUtf8(code, out);
  }
  if (!bytes.empty()) AppendUtf8(kReplacement, out);
  return out;
}

}  // namespace

std::string NarrowText(std::string bytes) {
  for (const WideEncoding& encoding : kWideEncodings) {
    if (bytes.starts_with(encoding.mark)) return Decode(bytes, encoding);
  }
  return bytes;
}

}  // namespace gradcoord::trainer
