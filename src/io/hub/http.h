// A small HTTP client, for the hub.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <string_view>

namespace palmette::io {

struct HttpRequest {
  std::string url;
  std::string token;     ///< Sent as a bearer token unless the address has a user, and never to another host.
  int64_t timeout = 10;  ///< Seconds without a connection or without data.
  int64_t offset = 0;    ///< The first byte wanted.
  /// Receives the body of a successful reply in pieces, with the status. If it is set, the request is a GET that
  /// follows redirects; otherwise it is a HEAD that does not.
  std::function<void(int64_t status, std::string_view data)> receive;
  std::function<void()> heartbeat;  ///< Called at least once a second. Either callback may throw.
};

struct HttpResponse {
  int64_t status = 0;
  std::string failure;                         ///< Why the exchange did not finish; empty if it did.
  std::map<std::string, std::string> headers;  ///< Names in lower case.
  std::string redirect;                        ///< The absolute address that a redirect points to.

  [[nodiscard]] std::string header(const std::string& name) const {
    return headers.contains(name) ? headers.at(name) : "";
  }
};

/// Sends a request. It honours the proxy variables, and the CA bundle variables of Python's HTTP clients.
HttpResponse send(const HttpRequest& request);

/// Returns an address's "scheme://host:port", in lower case; empty if it is malformed.
std::string origin_of(const std::string& url);

/// The text with the user, password, query and fragment of every address in it hidden.
std::string without_secrets(std::string_view text);

/// Percent-encodes one segment of a path.
std::string escape(const std::string& segment);

}  // namespace palmette::io
