#include "flashtape/core/input/http.h"

#include "flashtape/core/error.h"

#if FLASHTAPE_WITH_CURL

#include <curl/curl.h>
#include <openssl/evp.h>

#include <algorithm>
#include <array>
#include <exception>
#include <iomanip>

namespace ft::detail {
namespace {

class HttpTransfer {
 public:
  explicit HttpTransfer(const HttpRequest& request) {
    require(curl_ != nullptr, "libcurl did not start");
    set(CURLOPT_URL, request.url.c_str());
    set(CURLOPT_USERAGENT, "flashtape");
    set(CURLOPT_PROTOCOLS_STR, "http,https");
    set(CURLOPT_CONNECTTIMEOUT, long{std::min(request.timeout_seconds, 15)});
    set(CURLOPT_LOW_SPEED_LIMIT, 1L);
    set(CURLOPT_LOW_SPEED_TIME, long{request.timeout_seconds});
    set(CURLOPT_ERRORBUFFER, message_.data());
    const std::string file = environment("SSL_CERT_FILE"), folder = environment("SSL_CERT_DIR");
    if (!file.empty() || !folder.empty()) {
      set(CURLOPT_CAINFO, file.empty() ? nullptr : file.c_str());
      set(CURLOPT_CAPATH, file.empty() ? folder.c_str() : nullptr);
    }
    if (request.token.empty()) return;
    set(CURLOPT_HTTPAUTH, CURLAUTH_BEARER);  // libcurl keeps credentials from the other hosts of a redirect
    set(CURLOPT_XOAUTH2_BEARER, request.token.c_str());
  }

  template <class T>
  void set(CURLoption option, T value) const {
    const CURLcode code = curl_easy_setopt(curl_.get(), option, value);
    require(code == CURLE_OK, "libcurl refuses an option: ", curl_easy_strerror(code));
  }

  long status() const {
    long status = 0;
    curl_easy_getinfo(curl_.get(), CURLINFO_RESPONSE_CODE, &status);
    return status;
  }

  HttpResponse perform() {
    const CURLcode code = curl_easy_perform(curl_.get());
    HttpResponse response{code == CURLE_OK   ? ""
                          : message_[0] != 0 ? message_.data()
                                             : curl_easy_strerror(code),
                          status()};
    const char* redirect = nullptr;
    curl_easy_getinfo(curl_.get(), CURLINFO_REDIRECT_URL, &redirect);
    if (redirect != nullptr) response.redirect = redirect;
    long redirects = 0;
    curl_easy_getinfo(curl_.get(), CURLINFO_REDIRECT_COUNT, &redirects);
    for (int hop = 0; hop <= redirects; ++hop) {
      for (curl_header* header = nullptr;
           (header = curl_easy_nextheader(curl_.get(), CURLH_HEADER, hop, header)) != nullptr;) {
        std::string name = header->name;
        std::ranges::transform(name, name.begin(), [](unsigned char c) { return std::tolower(c); });
        response.headers[name] = header->value;
      }
    }
    return response;
  }

 private:
  std::array<char, CURL_ERROR_SIZE> message_{};
  std::unique_ptr<CURL, void (*)(CURL*)> curl_{curl_easy_init(), curl_easy_cleanup};
};

// Hands a body on, and keeps exceptions from passing through libcurl.
struct BodyReceiver {
  const HttpTransfer& transfer;
  const std::function<void(int64_t, std::string_view)>& on_bytes;
  int64_t offset, received = 0;
  std::exception_ptr error{};

  static size_t receive(char* bytes, size_t /*one*/, size_t count, void* pointer) {
    auto& self = *static_cast<BodyReceiver*>(pointer);
    const long status = self.transfer.status();
    try {
      if (status == 200 || status == 206)
        self.on_bytes((status == 206 ? self.offset : 0) + self.received, {bytes, count});
    } catch (...) {
      self.error = std::current_exception();
      return 0;
    }
    self.received += static_cast<int64_t>(count);
    return count;
  }
};

}  // namespace

HttpResponse http_head(const HttpRequest& request) {
  HttpTransfer transfer(request);
  transfer.set(CURLOPT_NOBODY, 1L);
  return transfer.perform();
}

HttpResponse http_get(const HttpRequest& request, int64_t offset,
                      const std::function<void(int64_t, std::string_view)>& on_bytes) {
  HttpTransfer transfer(request);
  BodyReceiver receiver{transfer, on_bytes, offset};
  transfer.set(CURLOPT_FOLLOWLOCATION, 1L);
  transfer.set(CURLOPT_MAXREDIRS, 10L);
  if (offset > 0) transfer.set(CURLOPT_RANGE, join(offset, "-").c_str());
  transfer.set(CURLOPT_WRITEFUNCTION, BodyReceiver::receive);
  transfer.set(CURLOPT_WRITEDATA, &receiver);
  HttpResponse response = transfer.perform();
  if (receiver.error) std::rethrow_exception(receiver.error);
  return response;
}

std::string hash_of_file(const char* algorithm, const std::string& prefix, const Path& path) {
  const std::unique_ptr<EVP_MD_CTX, void (*)(EVP_MD_CTX*)> state(EVP_MD_CTX_new(), EVP_MD_CTX_free);
  require(state && EVP_DigestInit_ex(state.get(), EVP_get_digestbyname(algorithm), nullptr) == 1,
          "OpenSSL has no ", algorithm);
  EVP_DigestUpdate(state.get(), prefix.data(), prefix.size());
  const File file = open_for_reading(path);
  std::string chunk(1 << 20, '\0');
  while (const size_t got = std::fread(chunk.data(), 1, chunk.size(), file.get()))
    EVP_DigestUpdate(state.get(), chunk.data(), got);
  std::array<unsigned char, EVP_MAX_MD_SIZE> digest{};
  unsigned size = 0;
  EVP_DigestFinal_ex(state.get(), digest.data(), &size);
  std::string hex;
  for (unsigned i = 0; i < size; ++i) hex += join(std::hex, std::setfill('0'), std::setw(2), int{digest[i]});
  return hex;
}

}  // namespace ft::detail

#else

namespace ft::detail {

constexpr const char* kNoCurl =
    "this Flashtape was built without libcurl and OpenSSL (libcurl4-openssl-dev and libssl-dev), so it "
    "cannot download";

HttpResponse http_head(const HttpRequest& /*request*/) { return {kNoCurl}; }

HttpResponse http_get(const HttpRequest& /*request*/, int64_t /*offset*/,
                      const std::function<void(int64_t, std::string_view)>& /*on_bytes*/) {
  return {kNoCurl};
}

std::string hash_of_file(const char* /*algorithm*/, const std::string& /*prefix*/, const Path& /*path*/) {
  fail(kNoCurl);
}

}  // namespace ft::detail

#endif
