#pragma once

#include <gloo/context.h>
#include <gloo/transport/device.h>

#include <memory>
#include <string>

#include "engine/breaker.h"
#include "engine/engine.h"

namespace gradcoord::trainer {

// Connects this rank to each of the others that give the same `name`, under the breaker's guard.
// Throws, as Gloo does.
std::shared_ptr<gloo::Context> ConnectMesh(const std::string& name, int rank, int size,
                                           std::shared_ptr<gloo::transport::Device> device,
                                           const KeyStore& keys, Breaker& breaker);

}  // namespace gradcoord::trainer
