#include "flashtape/core/arena.h"
#include "support.h"

using namespace test;

DEVICE_TEST("the ledger books bytes by role and scope") {
  const memory::Usage before = memory::usage(device);
  memory::reset_peak(device);
  {
    const Scope outer("block3");
    const Scope inner("attention");
    const Tensor x = Tensor::empty({1000}, DType::f32, device, Role::optimizer);
    const Tensor view = x.slice(0, 0, 10);
    CHECK(memory::usage(device).live_by_role[Role::optimizer] == before.live_by_role[Role::optimizer] + 4000);
    const memory::Holding largest = memory::holdings(device).at(0);
    CHECK((largest.scope == "block3/attention" && largest.role == Role::optimizer && largest.bytes == 4000));
    CHECK(std::isnan(x.to_vector()[999]));
  }
  CHECK(memory::usage(device).live == before.live);
  CHECK(memory::usage(device).peak == before.live + 4000);
}

DEVICE_TEST("passing the limit throws an error that lists the holders, and leaves the allocator usable") {
  const size_t limit = memory::limit(device);
  memory::set_limit(device, 8 << 20);
  {
    const Scope scope("hoard");
    const Tensor held = Tensor::empty({6 << 20}, DType::boolean, device);
    CHECK_THROWS_AS(Tensor::like(held), OutOfMemory);
    CHECK_ERROR(Tensor::like(held), "temporaries: 6.0 MiB, of which 6.0 MiB in hoard");
  }
  CHECK(Tensor::full({1 << 20}, 2, DType::f32, device).select(0, 5).item() == 2);
  memory::set_limit(device, limit);
  CHECK_THROWS_AS(Tensor::empty({1LL << 50}, DType::f32, device), OutOfMemory);
}

DEVICE_TEST("freed memory is reused, and goes back to the system on request") {
  memory::set_debug({});
  memory::release_cache(device);
  const size_t before = memory::usage(device).reserved;
  for (int round = 0; round < 3; ++round) Tensor::zeros({(16 << 20) - round}, DType::f32, device);
  CHECK(memory::usage(device).reserved >= 64 << 20);
  CHECK(memory::usage(device).reserved <= before + (66 << 20));
  memory::release_cache(device);
  CHECK(memory::usage(device).reserved == before);
  memory::set_debug(debug_options());
}

TEST_CASE("an arena's blocks never overlap, and merge again when freed") {
  detail::Arena arena(detail::make_cpu_pages());
  Dice dice(2);
  std::map<size_t, size_t> blocks;
  for (int step = 0; step < 5000 || !blocks.empty(); ++step) {
    if (step < 5000 && (blocks.empty() || dice.between(0, 99) < 52)) {
      const size_t bytes = dice.between(1, 1 << dice.between(1, 18));
      const size_t block = arena.allocate(bytes, SIZE_MAX).value();
      const auto next = blocks.lower_bound(block);
      REQUIRE((next == blocks.end() || block + bytes <= next->first));
      REQUIRE((next == blocks.begin() || std::prev(next)->first + std::prev(next)->second <= block));
      blocks[block] = bytes;
    } else {
      const auto victim = std::next(blocks.begin(), dice.between(0, std::ssize(blocks) - 1));
      arena.free(victim->first, victim->second);
      blocks.erase(victim);
    }
  }
  arena.trim();
  CHECK(arena.reserved() == 0);
}

TEST_CASE("sizes are read and written as people write them") {
  CHECK(memory::parse_bytes("8GiB") == size_t{8} << 30);
  CHECK(memory::parse_bytes("1.5 mb") == 1'500'000);
  CHECK(memory::parse_bytes("512M") == size_t{512} << 20);
  CHECK(memory::parse_bytes("1024") == 1024);
  for (const char* bad : {"", "GiB", "-1GiB", "0", "8 apples", "nan", "1e30"})
    CHECK_ERROR(memory::parse_bytes(bad), "not a size");
  CHECK(memory::format_bytes(1536) == "1.5 KiB");
  CHECK(memory::format_bytes(size_t{3} << 30) == "3.0 GiB");
}
