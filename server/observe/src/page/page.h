#pragma once

#include <map>
#include <string>

#include "http/http.h"
#include "metrics/view.h"

namespace gradcoord::observe {

// The status page: the list of jobs, that of those which have `ended`, or the one that `job` names.
// `q` searches the list or that job's members, and `from` is the first of them to show. A job that
// the caller may not see looks like one that does not exist.
Response RenderPage(const View& view, const std::map<std::string, std::string>& parameters);

}  // namespace gradcoord::observe
