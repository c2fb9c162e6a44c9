#pragma once

namespace gradcoord {

// The release, as MAJOR.MINOR.PATCH.
const char* Version();

}  // namespace gradcoord
