#pragma once

#include <functional>
#include <map>
#include <string>

// HTTP's syntax, with no sockets. Each connection's thread answers its own request.
namespace gradcoord::observe {

// A GET or a HEAD.
struct Request {
  std::string path;
  std::map<std::string, std::string> query;
  std::string authorization;  // The header; a Basic password is given as "Bearer PASSWORD".
  std::string host;           // The header, or empty.
};

struct Response {
  int status = 200;
  std::string body;
  std::string type = "text/plain; charset=utf-8";
};

// The bytes that answer a request's `head`. `handler` is called only for a well-formed one.
std::string AnswerHttp(const std::string& head,
                       const std::function<Response(const Request&)>& handler);

}  // namespace gradcoord::observe
