#include "fuzz/readers.h"

#include "support.h"

using namespace test;

TEST_CASE("the readers take their examples, and meet damaged ones with nothing but an error") {
  Dice dice(9);
  for (const std::string_view reader : kReaders) {
    const TempFolder folder;
    const std::vector<std::string> examples = examples_for(reader, folder / "");
    int refused = 0;
    INFO(reader);
    for (const std::string& good : examples) {
      CHECK(read_with(reader, good, folder / ""));
      for (int trial = 0; trial < 100; ++trial) {
        std::string bad = good;
        bad.replace(dice.between(0, std::ssize(good) - 1), dice.between(0, 2),
                    dice.pick({"", "9", "-1", "\"", "[", "\xFF", "99999999999"}));
        refused += read_with(reader, bad, folder / "") ? 0 : 1;
      }
    }
    CHECK((refused > 50 || examples.empty()));  // A build may lack libcsv.
  }
}
