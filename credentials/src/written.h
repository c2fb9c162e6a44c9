#pragma once

#include <openssl/bio.h>

#include <string>

#include "gradcoord/credentials/pem.h"

// OpenSSL's streams, in memory. Any thread may use its own.
namespace gradcoord::credentials {

using Bio = Owned<BIO, BIO_free_all>;

// What `write` puts in the stream that it is given.
template <typename Write>
std::string Written(const Write& write) {
  const Bio bio(BIO_new(BIO_s_mem()));
  write(bio.get());
  char* data = nullptr;
  const auto size = static_cast<size_t>(BIO_get_mem_data(bio.get(), &data));
  return size == 0 ? std::string{} : std::string(data, size);
}

}  // namespace gradcoord::credentials
