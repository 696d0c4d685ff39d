#include "core/require.h"
#include "domains/language/serving/http/http_server.h"

namespace palmette::language {

struct HttpServer::Running {};

HttpServer::HttpServer(const HttpOptions& /*options*/, const Handlers& /*handlers*/) {
  refuse("this Palmette was built without cpp-httplib 0.43 or later, so it cannot serve");
}

HttpServer::~HttpServer() = default;

}  // namespace palmette::language
