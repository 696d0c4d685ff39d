// An HTTP server, as far as an API of JSON needs one.
#pragma once

#include <functional>
#include <memory>
#include <string>

namespace palmette::language {

struct HttpRequest {
  std::string method, path;
  std::string_view body;
  std::function<std::string(const char* name)> header;
  std::function<bool()> is_closed;
};

struct HttpReply {
  /// Sends a piece of a stream, and says whether the client has taken it. An empty piece only asks if it is there.
  using Send = std::function<bool(std::string_view)>;

  int status = 200;
  std::string json;
  std::function<void(const Send&)> events;  ///< If it is set, it writes server-sent events in place of the JSON.
};

struct HttpOptions {
  std::string host;
  int port;  ///< 0 takes a free one.
  size_t largest_body, connections;
  int patience;  ///< The seconds for which a client may neither send nor take anything.
};

/// Serves on threads of its own, until it is destroyed.
class HttpServer {
 public:
  struct Handlers {
    /// Sees a request before its body is read, and refuses it with any status but 200.
    std::function<HttpReply(const HttpRequest&)> admit;
    std::function<HttpReply(const HttpRequest&)> answer;
    /// The JSON for an error that the server itself has found.
    std::function<std::string(int status, const std::string& text)> error;
  };

  HttpServer(const HttpOptions& options, const Handlers& handlers);
  ~HttpServer();

  [[nodiscard]] int port() const { return port_; }

 private:
  struct Running;

  std::unique_ptr<Running> running_;
  int port_ = 0;
};

}  // namespace palmette::language
