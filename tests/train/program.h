// Runs the program, which is built beside the tests.
#pragma once

#include <sys/wait.h>

#include <nlohmann/json.hpp>

#include "support.h"

namespace test {

using Json = nlohmann::json;

inline std::vector<Json> json_lines(const std::string& text) {
  std::vector<Json> result;
  std::istringstream lines(text);
  for (std::string line; std::getline(lines, line);) result.push_back(Json::parse(line));
  return result;
}

struct Outcome {
  int code;
  std::string out, errors;

  std::vector<Json> rows() const {
    REQUIRE_MESSAGE(code == 0, errors);
    return json_lines(out);
  }
  bool noted(const std::string& saying) const { return failed(0, saying); }
  bool failed(int with_code, const std::string& saying) const {
    return code == with_code && errors.find(saying) != std::string::npos;
  }
};

inline std::string program_path() {
  return std::filesystem::read_symlink("/proc/self/exe").replace_filename("flashtape");
}

inline Outcome run_in(const TempFolder& folder, const std::string& arguments,
                      const std::string& launcher = "") {
  const std::string command = "cd '" + folder / "" + "' && " + launcher + " '" + program_path() + "' " +
                              arguments + " >.out 2>.errors";
  const int status = std::system(command.c_str());
  return {WEXITSTATUS(status), bytes_of(folder / ".out"), bytes_of(folder / ".errors")};
}

// The contents of each file in and under a folder, hidden ones too.
using Snapshot = std::map<std::string, std::string>;
inline Snapshot snapshot_of(const std::string& folder) {
  Snapshot files;
  std::error_code no_folder;
  for (const auto& entry : std::filesystem::recursive_directory_iterator(folder, no_folder)) {
    if (entry.is_regular_file()) files[entry.path().lexically_relative(folder)] = bytes_of(entry.path());
  }
  return files;
}

// A launcher that sends the program a signal, some seconds after its first line of output.
inline std::string signalling(const std::string& signal, double delay = 0) {
  return "rm -f .out; sh -c '(until [ -s .out ]; do kill -0 $$ || exit; sleep 0.01; done; sleep " +
         std::to_string(delay) + "; kill -" + signal + R"( $$) & exec "$0" "$@"')";
}

// A launcher that suspends the program for some seconds, after its first line of output.
inline std::string suspending(double seconds) {
  return signalling("STOP $$; sleep " + std::to_string(seconds) + "; kill -CONT");
}

}  // namespace test
