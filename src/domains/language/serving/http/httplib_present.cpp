// The library's own backlog of 5 would turn away clients that come together. It takes a body that curl sends without a
// type for a form, and would limit that to 8 kB.
#define CPPHTTPLIB_LISTEN_BACKLOG 512
#define CPPHTTPLIB_FORM_URL_ENCODED_PAYLOAD_MAX_LENGTH SIZE_MAX
#include <httplib.h>

#include "core/require.h"
#include "domains/language/serving/http/http_server.h"

namespace palmette::language {
namespace {

HttpRequest request_from(const httplib::Request& request) {
  return {request.method, request.path, request.body, [&](const char* name) { return request.get_header_value(name); },
          request.is_connection_closed};
}

void reply_with(const HttpReply& reply, httplib::Response& response) {
  response.status = reply.status;
  if (!reply.events) return response.set_content(reply.json, "application/json");
  response.set_header("Cache-Control", "no-cache");
  response.set_chunked_content_provider("text/event-stream", [events = reply.events](size_t, httplib::DataSink& sink) {
    bool is_taken = true;
    events([&](std::string_view piece) {
      return is_taken &= piece.empty() ? sink.is_writable() : sink.write(piece.data(), piece.size());
    });
    if (is_taken) sink.done();
    return is_taken;
  });
}

}  // namespace

struct HttpServer::Running {
  httplib::Server server;
  std::thread listener;
};

HttpServer::HttpServer(const HttpOptions& options, const Handlers& handlers) : running_(std::make_unique<Running>()) {
  using Handled = httplib::Server::HandlerResponse;
  httplib::Server& server = running_->server;
  server.new_task_queue = [count = options.connections] { return new httplib::ThreadPool(count, 0, 4 * count); };
  server.set_payload_max_length(options.largest_body)
      .set_read_timeout(options.patience)
      .set_write_timeout(options.patience);
  // A connection holds a thread, so it ends now and then to give those that wait a turn.
  server.set_tcp_nodelay(true).set_keep_alive_max_count(16);
  // The library's default would let a second server share the port.
  server.set_socket_options([](socket_t socket) { httplib::set_socket_opt(socket, SOL_SOCKET, SO_REUSEADDR, 1); });
  server.set_pre_routing_handler(
      [admit = handlers.admit](const httplib::Request& request, httplib::Response& response) {
        const HttpReply reply = admit(request_from(request));
        if (reply.status == httplib::OK_200) return Handled::Unhandled;
        reply_with(reply, response);
        return Handled::Handled;
      });
  const httplib::Server::Handler answer = [own = handlers.answer](const httplib::Request& request,
                                                                  httplib::Response& response) {
    reply_with(own(request_from(request)), response);
  };
  server.Get(".*", answer).Post(".*", answer);
  server.set_error_handler(
      [error = handlers.error, largest = options.largest_body](const httplib::Request&, httplib::Response& response) {
        const bool is_large = response.status == httplib::PayloadTooLarge_413;
        if (response.body.empty())
          response.set_content(error(response.status, is_large ? fmt::format("the body is over {} bytes", largest)
                                                               : httplib::status_message(response.status)),
                               "application/json");
      });
  port_ = options.port == 0 ? server.bind_to_any_port(options.host)
                            : (server.bind_to_port(options.host, options.port) ? options.port : -1);
  require(port_ > 0, "cannot listen on {} at port {}. Another program may have it; choose a --port, or 0 for any.",
          options.host, options.port);
  running_->listener = std::thread([&server] { server.listen_after_bind(); });
  server.wait_until_ready();
}

HttpServer::~HttpServer() {
  running_->server.stop();
  running_->listener.join();
}

}  // namespace palmette::language
