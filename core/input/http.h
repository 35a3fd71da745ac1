// The two requests that a download needs, through libcurl. They honour SSL_CERT_FILE and SSL_CERT_DIR.
#pragma once

#include <functional>
#include <map>
#include <string>

#include "flashtape/core/files/files.h"

namespace ft::detail {

struct HttpRequest {
  std::string url;
  std::string token;    // goes to the URL's own host, port and scheme only
  int timeout_seconds;  // with no answer, or with no byte
};

struct HttpResponse {
  std::string failure;  // why the exchange broke off, or ""
  long status = 0;
  std::map<std::string, std::string> headers{};  // by lower-case name: the last value along the redirects
  std::string redirect{};                        // the whole URL of a redirect that was not followed

  std::string header(const std::string& name) const { return headers.contains(name) ? headers.at(name) : ""; }
};

// This follows no redirect, and http_get follows all.
HttpResponse http_head(const HttpRequest& request);

// Asks for the body from `offset` on. Unless the status is an error, `on_bytes` gets each piece with its
// place in the whole, which starts at 0 if the server ignores the offset. What it throws comes out of this
// call.
HttpResponse http_get(const HttpRequest& request, int64_t offset,
                      const std::function<void(int64_t at, std::string_view bytes)>& on_bytes);

// The hash of `prefix` and then the file, in hex. The algorithm is "sha1" or "sha256".
std::string hash_of_file(const char* algorithm, const std::string& prefix, const Path& path);

}  // namespace ft::detail
