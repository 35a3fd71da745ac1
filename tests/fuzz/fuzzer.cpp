// libFuzzer's entry points. fuzz.sh builds and runs this.
#include <cstdint>
#include <cstdlib>
#include <fstream>

#include "fuzz/readers.h"

namespace {

std::string setting(const char* name) { return std::getenv(name) != nullptr ? std::getenv(name) : "."; }

}  // namespace

extern "C" int LLVMFuzzerInitialize(int* /*argc*/, char*** /*argv*/) {
  for (int index = 0; const std::string& example : test::examples_for(setting("READER"), setting("SCRATCH")))
    std::ofstream(setting("CORPUS") + "/example" + std::to_string(index++), std::ios::binary) << example;
  return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  test::read_with(setting("READER"), {data, data + size}, setting("SCRATCH"));
  return 0;
}
