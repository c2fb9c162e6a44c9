#pragma once

#include "gradcoord/client/session.h"
#include "plan.h"

namespace gradcoord::sim {

// Makes `rank`'s call of program[index], spoilt by `mistake`. `layout` is the group's latest.
void MakeCall(const Plan& plan, int formation, int index, int rank, Trouble mistake,
              const v1::Declared& layout, client::Session& session, Time now);

}  // namespace gradcoord::sim
