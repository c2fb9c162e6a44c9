#include "gradcoord/core/version.h"

namespace gradcoord {

const char* Version() { return GRADCOORD_VERSION; }

}  // namespace gradcoord
