// Data parallelism, shards and rings.
#include "ops/attention_check.h"
#include "train/ranks.h"

using namespace test;

namespace {

std::vector<int> rank_counts(Device device, const std::vector<int>& on_cpu) {
  return device == Device::cpu ? on_cpu : std::vector{2};
}

void check_data_parallel(Device device) {
  Job job(device);
  const std::vector<double> expected = job.losses(1, "--dropout 0.1 --out one");
  REQUIRE(expected.size() == 51);
  for (const int ranks : rank_counts(device, {2, 4})) {
    job.check_follows(expected, ranks, "--dropout 0.1");
    job.check_follows(expected, ranks, "--dropout 0.1 --shard --recompute block");
  }

  // The ranks' rows have different numbers of scored tokens.
  std::string chats;
  for (int i = 1; i <= 40; ++i)
    chats += Json{{"prompt", wordy_text(1 + i % 3)}, {"completion", wordy_text(i % 5)}}.dump() + "\n";
  job.folder.write("chats.jsonl", chats);
  save_model(job.folder / "base",
             {Gpt({.layers = 2, .heads = 2, .width = 32, .vocab = 257}), Tokenizer::bytes(true)});
  job.flags.replace(job.flags.find("a.txt"), 5, "chats.jsonl --init base --lora 2");
  job.check_follows(job.losses(1, "--out tuned"), 2, "--shard");
}

void check_ring(Device device) {
  const Job job(device);
  const std::vector<double> expected = job.losses(1, "--context 37 --out one");
  for (const int ranks : rank_counts(device, {2, 3, 4})) {
    job.check_on_each_rank(ranks, detail::join("on each rank*", device));
    job.check_follows(expected, ranks, detail::join("--context 37 --ring ", ranks));
  }
}

void check_ring_accuracy(const Group& group, Device device) {
  random::seed(1);
  const Tensor slopes = Tensor::full({4}, 0.01, DType::f32, device);
  for (const int length : {11, 203}) {
    const Ring ring(group, group.size(), length);
    for (const DType dtype : {DType::f32, DType::bf16, DType::f16}) {
      const auto in = AttentionInputs::draw({2, length, 4, 40}, length, 2, dtype, device);
      for (const AttentionOptions& options :
           {AttentionOptions{},
            {.causal = Causal::bottom_right, .dropout = length > 128 ? 0.2 : 0},
            {.window = {30, 9}, .alibi_slopes = slopes, .softcap = 5}}) {
        const auto share = [&](const Tensor& x) { return Var::parameter(ring.share_of(x)); };
        const Var q = share(in.q), k = share(in.k), v = share(in.v);
        random::seed(kAttentionSeed);
        Tape tape;
        const Var o = ring_attention(q, k, v, ring, options);
        tape.backward(o, ring.share_of(in.d_o));
        std::vector<Tensor> whole;
        for (const Tensor& own : {o.value(), q.grad(), k.grad(), v.grad()}) {
          whole.push_back(Tensor::zeros(own.shape().with(1, length), DType::f32, device));
          for (int64_t row = 0; const Ring::Run run : ring.runs_of(ring.member())) {
            whole.back()
                .slice(1, run.begin, run.end)
                .copy_from(own.slice(1, row, row + run.end - run.begin).to(dtype));
            row += run.end - run.begin;
          }
          group.all_reduce(whole.back()).wait();
        }
        check_results(in, options, whole);
      }
    }
  }
}

// By the ledger, on this rank against one process.
void check_bytes(const Group& group, Device device) {
  const auto bytes = [&](const Group& ranks) {
    const Gpt model({.layers = 2, .width = 64, .context = 384}, device);
    const Dataset data(std::vector<int32_t>(1000));
    Trainer trainer(shared(model), data, data,
                    {.batch = 2, .optimizer = {.group = ranks, .shard = true}, .ring = ranks.size()});
    memory::BytesByRole at_the_turn;
    const Observer observer([&](const OpEvent& event) {
      if (event.backward && at_the_turn[Role::saved] == 0) at_the_turn = memory::usage(device).live_by_role;
    });
    trainer.step();
    return at_the_turn;
  };
  const memory::BytesByRole alone = bytes({}), shared = bytes(group);
  for (const Role role : {Role::optimizer, Role::saved}) {
    const double ratio = static_cast<double>(shared[role]) / static_cast<double>(alone[role]);
    MESSAGE(name_of(role), " on 1 of ", group.size(), " ranks: ", ratio);
    CHECK(std::abs(ratio * group.size() - 1) < 0.02);
  }
}

// A loop of one's own, in which rank r's gradients are all r + 1.
void check_own_loop(const Group& group, Device device) {
  for (const bool shard : {false, true}) {
    Parameters all(device);
    const Var frozen = all.add("frozen", Tensor::zeros({200})), w = all.add("w", Tensor::zeros({1000}));
    all.freeze("frozen");
    Optimizer optimizer(all, {.learning_rate = 1,
                              .clip = 0,
                              .group = group,
                              .shard = shard,
                              .parameter_groups = {{"*", SgdRule{0.5}}}});
    Tape tape;
    tape.backward(sum(w) * (group.rank() + 1) + sum(frozen));
    optimizer.step();
    const auto total = static_cast<float>(group.size() * (group.size() + 1)) / 2;
    CHECK(w.value().to_vector() == std::vector<float>(1000, -total));
    const std::map<std::string, Tensor> state = optimizer.state();
    if (group.rank() == 0) CHECK(state.at("velocity/w").to_vector() == std::vector<float>(1000, total));
  }
}

void on_each_rank(Device device) {
  const Group group = Group::world();
  REQUIRE(group.size() > 1);
  check_ring_accuracy(group, device);
  check_bytes(group, device);
  check_own_loop(group, device);
}

}  // namespace

TEST_CASE("ranks: data parallel gives one process's losses, with and without shards" *
          doctest::skip(!has_mpi())) {
  check_data_parallel(Device::cpu);
}
TEST_CASE("ranks: data parallel gives one process's losses [gpu]" *
          doctest::skip(!has_mpi() || !cuda_available())) {
  check_data_parallel(Device::cuda);
}
TEST_CASE("ranks: ring attention is accurate, and trains as one process does" * doctest::skip(!has_mpi())) {
  check_ring(Device::cpu);
}
TEST_CASE("ranks: ring attention is accurate, and trains as one process does [gpu]" *
          doctest::skip(!has_mpi() || !cuda_available())) {
  check_ring(Device::cuda);
}

// The two above launch these.
TEST_CASE("on each rank, cpu" * doctest::skip()) { on_each_rank(Device::cpu); }
TEST_CASE("on each rank, cuda" * doctest::skip()) { on_each_rank(Device::cuda); }

TEST_CASE("ranks: a checkpoint of some resumes on others, also with Muon and two rings" *
          doctest::skip(!has_mpi())) {
  for (const char* optimizer : {"adamw", "muon"}) {
    Job job;
    job.flags += detail::join("--form llama --kv-heads 1 --lr 3e-4 --optimizer ", optimizer);
    std::vector<double> found = job.losses(3, " --out many --shard --stop-at 15");
    for (const auto& [ranks, more] : {std::pair(4, "--ring 2 --stop-at 30"), {1, ""}}) {
      for (const double loss : job.losses(ranks, detail::join(" --out many --resume ", more)))
        found.push_back(loss);
    }
    CHECK(largest_difference(found, job.losses(1, " --out one")) < 1e-4);
    CHECK(json_lines(bytes_of(job.folder / "many/metrics.jsonl")).size() == 50);
  }
}

TEST_CASE("ranks: a build with no MPI says so" * doctest::skip(FLASHTAPE_WITH_MPI != 0)) {
  CHECK(run_in(TempFolder(), "train --data a --out b", "OMPI_COMM_WORLD_SIZE=2").failed(1, "has no MPI"));
}
