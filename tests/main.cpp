#define DOCTEST_CONFIG_IMPLEMENT
#include "support.h"

// Fresh memory is always NaN. Under a sanitizer, set FLASHTAPE_TEST_ISOLATE so that it sees each tensor's
// bounds.
int main(int argc, char** argv) {
  ft::memory::set_debug(test::debug_options());
  return doctest::Context(argc, argv).run();
}
