#include "flashtape/train/cli/command.h"

namespace ft::cli {
namespace {

struct DecodingBench : Command {
  DecodingBench(CLI::App& parent, const Task& own)
      : Command(parent, own, "decode",
                "Time one token's attention over a KV cache, against a plain memory copy",
                detail::kBenchDecode) {
    set_help("--heads", "Number of query heads; default: 32");
    set_help("--kv-heads", "Number of KV heads; default: 8, or --heads if that is fewer");
    app.add_option("--batch", batches, "Batch sizes; default: 1 64")->check(at_least(1));
    app.add_option("--page-size", page_sizes, "Tokens per cache page (0 is unpaged); default: 0 16 64");
    app.add_option("--dim", dims, "Head sizes; default: 64 128")->check(CLI::Range(1, 256));
    app.add_option("--cache", cache, "Size of the KV cache, which sets its length; default: 1GiB")
        ->check(parsed_by(memory::parse_bytes, ""));
    describe_use({"--batch", "--dim", "--cache"}, {"bench decode --batch 1 --dim 128 --cache 256MiB"});
  }
  int run() override;

  std::vector<int> batches{1, 64}, page_sizes{0, 16, 64}, dims{64, 128};
  std::string cache = "1GiB";
};

int DecodingBench::run() {
  constexpr const char* kRow = "{:>4} {:>6} {:>9} {:>10} {:>9} {:>8} {:>8}";
  const size_t bytes = memory::parse_bytes(cache);
  const double copy_rate = measure_copy_rate(bytes, device);
  const int heads = settings.heads.value_or(32), kv_heads = settings.kv_heads.value_or(std::min(8, heads));
  print_note(
      fmt::format("{} query heads on {} KV heads, in {} on {}. A copy reads and writes {:.0f} GB/s in all.",
                  heads, kv_heads, name_of(dtype), describe(device), copy_rate / 1e9));
  if (!json) print_line(fmt::format(kRow, "dim", "batch", "tokens", "page size", "ms", "GB/s", "of copy"));
  for (const int dim : dims) {
    for (const int batch : batches) {
      for (const int page_size : page_sizes) {
        const size_t token_bytes = size_t{2} * batch * kv_heads * dim * size_of(dtype);
        const auto tokens = static_cast<int>(std::min<size_t>(INT32_MAX, bytes / token_bytes + 1));
        const double ms =
            measure_decode({1, batch, kv_heads, dim, tokens, page_size, 0, dtype, device}, heads, backend());
        const double rate = 1e3 * static_cast<double>(token_bytes * tokens) / ms;
        json ? print_json({{"dim", dim},
                           {"batch", batch},
                           {"tokens", tokens},
                           {"page_size", page_size},
                           {"ms", ms},
                           {"bytes_per_s", rate},
                           {"copy_bytes_per_s", copy_rate}})
             : print_line(fmt::format(kRow, dim, batch, tokens, page_size, fmt::format("{:.4g}", ms),
                                      fmt::format("{:.0f}", rate / 1e9),
                                      fmt::format("{:.0f}%", 100 * rate / copy_rate)));
      }
    }
  }
  return 0;
}

}  // namespace

std::unique_ptr<Command> add_bench_decode(CLI::App& parent, const Task& task) {
  return std::make_unique<DecodingBench>(parent, task);
}

}  // namespace ft::cli
