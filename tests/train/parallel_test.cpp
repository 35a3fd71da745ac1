// These launch the program, or the tests themselves, on several ranks of this machine.
#include "ops/attention_check.h"
#include "train/program.h"

using namespace test;

namespace {

bool has_mpi() { return FLASHTAPE_WITH_MPI != 0 && std::system("command -v mpirun >/dev/null") == 0; }

// On loopback only. Ranks can share one GPU if NCCL takes them for different machines.
std::string on_ranks(int ranks) {
  return detail::join(
      "timeout 120 mpirun --allow-run-as-root --oversubscribe --bind-to none --mca btl self,vader --mca pml "
      "ob1 ",
      "--mca oob_tcp_if_include lo --mca mpi_yield_when_idle 1 -np ", ranks,
      R"( sh -c 'echo $$ >.pid$OMPI_COMM_WORLD_RANK; OMP_NUM_THREADS=1 NCCL_SOCKET_IFNAME=lo NCCL_IB_DISABLE=1 )",
      R"(NCCL_HOSTID=rank$OMPI_COMM_WORLD_RANK exec "$0" "$@"')");
}

struct Job {
  explicit Job(Device device = Device::cpu)
      : flags(detail::join("train --data a.txt --layers 2 --heads 2 --width 32 --batch 6 --accumulate 2 "
                           "--steps 50 --warmup 5 --eval-every 0 --log-every 1 ",
                           "--dtype f32 --json --device ", device, " ")) {
    folder.write("a.txt", wordy_text(2000));
  }

  // Of every step, and then the held-out one.
  std::vector<double> losses(int ranks, const std::string& more) const {
    const std::vector<Json> rows = run_in(folder, flags + more, ranks > 1 ? on_ranks(ranks) : "").rows();
    std::vector<double> result;
    result.reserve(rows.size() + 1);
    for (const Json& row : rows) result.push_back(row["train_loss"]);
    if (rows.back()["finished"]) result.push_back(rows.back()["val_loss"]);
    return result;
  }

  void check_follows(const std::vector<double>& expected, int ranks, const std::string& more) const {
    const double difference = largest_difference(losses(ranks, more + " --out many --overwrite"), expected);
    MESSAGE(ranks, " ranks, ", more, ": losses differ by ", difference);
    CHECK(difference < 1e-4);
  }

  TempFolder folder;
  std::string flags;
};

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
  const std::string tests = std::filesystem::read_symlink("/proc/self/exe");
  const std::vector<double> expected = job.losses(1, "--context 37 --out one");
  for (const int ranks : rank_counts(device, {2, 3, 4})) {
    const std::string command = detail::join("cd ", job.folder / "", " && ", on_ranks(ranks), " ", tests,
                                             " --no-skip -tc='on each rank*", device, "' >.out 2>&1");
    CHECK_MESSAGE(std::system(command.c_str()) == 0, bytes_of(job.folder / ".out"));
    CHECK(bytes_of(job.folder / ".out").find("1 passed") != std::string::npos);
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
    Trainer trainer(model, data, data,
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

TEST_CASE("ranks: an error or the death of one ends the job, and it resumes" * doctest::skip(!has_mpi())) {
  const Job job;
  const Outcome refused = run_in(job.folder, "train --data missing.txt --out run", on_ranks(2));
  CHECK(refused.failed(1, "missing.txt"));
  CHECK(refused.errors.find("missing.txt") == refused.errors.rfind("missing.txt"));

  const std::string train =
      "train --data a.txt --layers 1 --width 32 --context 16 --steps 1000000 --checkpoint-every 1 --shard "
      "--device cpu --json --out run ";
  int step = run_in(job.folder, train + "--stop-at 1", on_ranks(2)).rows().back()["step"];
  const char* asked = std::getenv("FLASHTAPE_TEST_KILLS");
  Dice dice(6);
  double slowest = 0;
  for (int kills = asked != nullptr ? std::atoi(asked) : 2; kills > 0; --kills) {
    const std::string killer =
        detail::join("(for i in $(seq 6000); do [ -s .out ] && break; sleep 0.01; done; sleep ",
                     dice.between(0, 200) * 1e-3, "; kill -KILL $(cat .pid", dice.between(0, 1), ")) & ");
    const auto start = std::chrono::steady_clock::now();
    const Outcome killed =
        run_in(job.folder, train + "--resume", "rm -f .out && { " + killer + "} && " + on_ranks(2));
    slowest =
        std::max(slowest, std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
    REQUIRE_MESSAGE(killed.code == 137, killed.errors);  // and not the time limit's
    const std::vector<Json> rows = json_lines(killed.out.substr(0, killed.out.rfind("}\n") + 1));
    CHECK(rows.front()["step"] > step);
    step = rows.back()["step"];
  }
  MESSAGE("the longest job took ", slowest, " s from its launch to its end");
}

TEST_CASE("ranks: a build with no MPI says so" * doctest::skip(FLASHTAPE_WITH_MPI != 0)) {
  CHECK(run_in(TempFolder(), "train --data a --out b", "OMPI_COMM_WORLD_SIZE=2").failed(1, "has no MPI"));
}
