// What the environment says about the hub, read as huggingface_hub reads it.
#pragma once

#include "flashtape/core/files/files.h"

namespace ft::detail {

struct HubSettings {
  HubSettings();

  std::string endpoint;        // with no slash at its end
  std::string shown_endpoint;  // for messages, without any user and password
  Path cache;
  std::string token;
  std::string why_no_token;  // if a setting withholds it
  std::string why_offline;   // or ""
  int timeout_seconds;
};

// The scheme, user, host and port of a URL.
std::string origin_of(const std::string& url);

}  // namespace ft::detail
