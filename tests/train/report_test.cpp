// The page itself is tested in a browser, by tests/parity/test_report.py.
#include "support.h"

using namespace test;

TEST_CASE("a comparison's files keep its data's names as text, and draw a row that ran out of memory") {
  Comparison comparison{.setup = {{.layers = 1, .width = 16}}, .contexts = {8}};
  comparison.data_names = {"-\"a\",\n</script>\xE2\x82", "\xEF\xBF\xBF"};
  CHECK_THROWS_AS(to_svg(comparison), Error);
  comparison.run();
  comparison.rows.push_back({16, Backend::unfused, Recompute::none, {}, size_t{1} << 60});
  CHECK(to_csv(comparison).ends_with(",\"'-\"\"a\"\",\uFFFD</script>\uFFFD, \uFFFD\"\n"));
  CHECK(to_svg(comparison).find("unfused at 16 would take 1.0 EiB") != std::string::npos);
  const std::string page = to_html(comparison);
  CHECK(page.find("\uFFFD\\u003c/script>") != std::string::npos);
  CHECK(page.find("\uFFFD</script>") == std::string::npos);
}
