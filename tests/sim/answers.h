#pragma once

#include <string>

#include "gradcoord/client/session.h"
#include "plan.h"
#include "server/answer.h"

namespace gradcoord::sim {

std::string Describe(const Error& error);

// The part of an answer that every member must share.
std::string Shared(const test::Answer& answer);

// Whether `rank`'s answer to program[index], which is no error, is the arithmetic of the inputs.
bool IsRight(const Plan& plan, int formation, int index, int rank, const test::Answer& answer);

}  // namespace gradcoord::sim
