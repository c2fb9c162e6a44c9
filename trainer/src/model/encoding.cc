#include "model/encoding.h"

#include <iconv.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <span>
#include <string_view>

#include "gradcoord/core/check.h"

namespace gradcoord::trainer {
namespace {

constexpr std::string_view kReplacement = "\ufffd";

struct WideEncoding {
  std::string_view mark;  // One code unit long.
  const char* name;
};

// UTF-32 is first because its little-endian mark starts with UTF-16's.
constexpr std::array<WideEncoding, 4> kWideEncodings = {{
    {{"\xff\xfe\0\0", 4}, "UTF-32LE"},
    {{"\0\0\xfe\xff", 4}, "UTF-32BE"},
    {"\xff\xfe", "UTF-16LE"},
    {"\xfe\xff", "UTF-16BE"},
}};

std::string Decode(std::span<char> bytes, const WideEncoding& encoding) {
  iconv_t converter = iconv_open("UTF-8", encoding.name);
  GRADCOORD_CHECK(reinterpret_cast<intptr_t>(converter) != -1);
  const size_t unit = encoding.mark.size();
  // No two bytes give more than three, and the mark's share leaves room for an odd last byte.
  std::string text(bytes.size() / 2 * 3, '\0');
  char* in = bytes.data() + unit;
  char* out = text.data();
  size_t unread = bytes.size() - unit;
  size_t room = text.size();
  while (iconv(converter, &in, &unread, &out, &room) == static_cast<size_t>(-1)) {
    const size_t broken = std::min(unit, unread);
    in += broken;
    unread -= broken;
    out += kReplacement.copy(out, room);
    room -= kReplacement.size();
  }
  iconv_close(converter);
  text.resize(text.size() - room);
  return text;
}

}  // namespace

std::string NarrowText(std::string bytes) {
  for (const WideEncoding& encoding : kWideEncodings) {
    if (bytes.starts_with(encoding.mark)) return Decode(bytes, encoding);
  }
  return bytes;
}

}  // namespace gradcoord::trainer
