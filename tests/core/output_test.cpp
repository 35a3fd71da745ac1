#include "flashtape/core/files/output.h"

#include <future>

#include "support.h"

using namespace test;

TEST_CASE(
    "writers that start on one path at the same moment do not take each other's files for abandoned ones") {
  const TempFolder folder;
  const auto write_often = [&] {
    for (int round = 0; round < 3000; ++round) {
      detail::AtomicFile file(folder / "out");
      file.write("whole", 5);
      if (round % 10 == 0) file.commit();
    }
  };
  std::vector<std::future<void>> writers(6);
  for (auto& writer : writers) writer = std::async(std::launch::async, write_often);
  for (auto& writer : writers) CHECK_NOTHROW(writer.get());
  CHECK(bytes_of(folder / "out") == "whole");
  CHECK(std::distance(std::filesystem::directory_iterator(folder / ""), {}) == 1);
}
