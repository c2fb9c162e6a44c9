#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "gradcoord/core/time.h"

// What the system says of this process. What it does not say is empty. Any thread may call these.
namespace gradcoord::client {

// The program's whole path, however it was typed, and then its arguments.
std::vector<std::string> CommandLine();

std::string UserName();

// In a pod: its namespace, and the name of the Job, Deployment or StatefulSet that made it.
std::string KubernetesNamespace();
std::string KubernetesWorkload();

// Never more than the truth, if it is known at all.
Time ProcessAge();

// The variable in which a launcher has given this process its rank. options.cc chooses it.
std::string_view RankVariable();

}  // namespace gradcoord::client
