#pragma once

// The files of assets/, built in.
namespace gradcoord::observe {

extern const char* const kStyleSheet;
extern const char* const kScript;
extern const char* const kIcon;

}  // namespace gradcoord::observe
