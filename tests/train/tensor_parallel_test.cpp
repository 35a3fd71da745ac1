// Groups, the collective ops, and models whose layers are split over ranks.
#include "train/ranks.h"

using namespace test;

namespace {

// Two and three ranks divide the heads, the KV heads and the hidden units of both.
const std::string kGpt2Form = "--heads 6 --bias",
                  kQwen3Form = "--heads 12 --kv-heads 6 --form llama --qk-norm --no-tied";

struct TensorJob : Job {
  TensorJob(Device device, const std::string& model) : Job(device) {
    flags = detail::join(
        "train --data a.txt --context 32 --batch 4 --steps 50 --warmup 5 --eval-every 0 --log-every 1 ",
        "--dtype f32 --json --device ", device, " ");
    own_flags = "--layers 2 --width 48 --hidden 96 " + model + " ";
  }

  // From here on, runs train an adapter on the model in the folder `base`.
  void fine_tune(const std::string& base) { own_flags = "--lora 2 --init " + base + " "; }

  std::vector<Json> rows(int ranks, const std::string& more) const {
    std::vector<Json> all = run_in(folder, flags + own_flags + more, ranks > 1 ? on_ranks(ranks) : "").rows();
    std::erase_if(all, [](const Json& row) { return row["step"] == 0; });  // A fine-tune reports its start.
    return all;
  }

  // AdamW hides a wrong scale of the gradients from the losses, so their norms are compared too.
  void check_same(const std::vector<Json>& found, const std::vector<Json>& expected,
                  const std::string& what) const {
    REQUIRE(found.size() == 50);
    double losses =
               std::abs(found.back()["val_loss"].get<double>() - expected.back()["val_loss"].get<double>()),
           norms = 0;
    for (size_t step = 0; step < found.size(); ++step) {
      const auto of = [&](const std::vector<Json>& run, const char* key) {
        return run.at(step)[key].get<double>();
      };
      losses = std::max(losses, std::abs(of(found, "train_loss") - of(expected, "train_loss")));
      norms = std::max(norms, std::abs(of(found, "gradient_norm") / of(expected, "gradient_norm") - 1));
    }
    MESSAGE(own_flags, what, ": losses differ by ", losses, ", gradient norms by ", norms);
    CHECK(losses < 1e-4);
    CHECK(norms < 1e-3);
  }

  void check_layouts(const std::string& alone, const std::vector<std::pair<int, std::string>>& layouts,
                     const std::string& more = "") const {
    const std::vector<Json> expected = rows(1, more + " --out " + alone);
    for (const auto& [ranks, layout] : layouts)
      check_same(rows(ranks, detail::join(more, " ", layout, " --out many --overwrite")), expected,
                 detail::join(more, " on ", ranks, " ranks with ", layout));
  }

  std::string own_flags;
};

void check_tensor_losses(Device device) {
  std::vector<std::pair<int, std::string>> layouts{{2, "--tensor 2"}};
  if (device == Device::cpu || std::getenv("FLASHTAPE_TEST_FULL") != nullptr)
    layouts.insert(
        layouts.end(),
        {{3, "--tensor 3"}, {4, "--tensor 2"}, {4, "--tensor 2 --shard"}, {4, "--tensor 2 --ring 2"}});
  for (const std::string& form : {kGpt2Form, kQwen3Form}) {
    TensorJob job(device, form);
    job.check_layouts("base", layouts);
    job.fine_tune("base");
    job.check_layouts("tuned", layouts);
  }
}

void check_other_options(Device device) {
  const int ranks = device == Device::cpu ? 4 : 2;
  const TensorJob job(device, kQwen3Form);
  job.check_layouts("a", {{ranks, "--tensor 2 --shard --recompute block"}},
                    "--dropout 0.1 --optimizer muon --lr 3e-4");
  job.check_layouts("b", {{2, "--tensor 2 --recompute qkv"}},
                    "--dropout 0.1 --attention unfused --pack --accumulate 2");
}

// Rank r's input to a collective op.
Tensor input_of(int rank, const Shape& shape, Device device) {
  const random::ScopedState own({.seed = static_cast<uint64_t>(rank)});
  return random::normal(shape).to(device);
}

// `alone` computes all ranks' results from all their inputs, with ordinary ops, in one process.
void check_collective(const Group& group, Device device, const std::function<Var(const Var&)>& op,
                      const std::function<std::vector<Var>(const std::vector<Var>&)>& alone) {
  const Shape shape{2, 2 * group.size(), 3 * group.size()};
  const auto weighted = [&](const Var& y, int rank) {
    return sum(y * input_of(100 + rank, y.shape(), y.device()).to(y.dtype()));
  };
  std::vector<Var> inputs(group.size());
  for (int rank = 0; rank < group.size(); ++rank)
    inputs[rank] = Var::parameter(input_of(rank, shape, Device::cpu));
  Tape whole_job;
  const std::vector<Var> results = alone(inputs);
  Var total = weighted(results[0], 0);
  for (int rank = 1; rank < group.size(); ++rank) total = total + weighted(results[rank], rank);
  whole_job.backward(total);

  for (const auto& [dtype, tolerance] : {std::pair(DType::f32, 1e-5), {DType::bf16, 0.1}}) {
    const Var x = Var::parameter(input_of(group.rank(), shape, device).to(dtype));
    Tape tape;
    const Var y = op(x);
    tape.backward(weighted(y, group.rank()));
    REQUIRE((y.shape() == results[0].shape() && y.dtype() == dtype));
    CHECK(largest_difference(y.value().to_vector<double>(),
                             results[group.rank()].value().to_vector<double>()) < tolerance);
    CHECK(largest_difference(x.grad().to_vector<double>(), inputs[group.rank()].grad().to_vector<double>()) <
          tolerance);
  }
}

void check_collectives(const Group& group, Device device) {
  const auto total = [](const std::vector<Var>& all) { return sum(stack(all, 0), 0); };
  check_collective(
      group, device, [&](const Var& x) { return all_reduce(x, group); },
      [&](const std::vector<Var>& all) { return std::vector(all.size(), total(all)); });
  for (const int dim : {1, -1}) {
    check_collective(
        group, device, [&](const Var& x) { return all_gather(x, dim, group); },
        [&](const std::vector<Var>& all) { return std::vector(all.size(), concat(all, dim)); });
    check_collective(
        group, device, [&](const Var& x) { return reduce_scatter(x, dim, group); },
        [&](const std::vector<Var>& all) { return split(total(all), all[0].dim(dim) / group.size(), dim); });
  }
  if (group.size() > 1) CHECK_THROWS_AS(reduce_scatter(Tensor::zeros({1}), 0, group), Error);
}

// New tensors must not get the memory that a dropped transfer is still to write.
void check_dropped_transfer(const Group& group, Device device) {
  constexpr int64_t kSize = 1 << 20;
  const auto drop_one = [&] { (void)group.all_reduce(Tensor::full({kSize}, 1, DType::f32, device)); };
  drop_one();  // This connects the ranks.
  group.sum(0);
  if (group.rank() == 1) usleep(200'000);
  drop_one();
  const Tensor after = Tensor::full({kSize}, 7, DType::f32, device),
               last = Tensor::zeros({}, DType::f32, device);
  group.all_reduce(last).wait();
  group.all_reduce(Tensor::zeros({kSize}, DType::f32, device)).wait();
  CHECK(after.to_vector() == std::vector<float>(kSize, 7));
}

const GptConfig kWide{
    .layers = 2, .heads = 12, .width = 192, .context = 8, .vocab = 8, .form = Form::llama, .hidden = 768};

// By the ledger, during a step on this rank.
memory::Usage usage_of_a_step(const Group& job, int tensor, Device device) {
  Gpt model(kWide, device);
  model.split_over(job.split([&](int rank) { return rank / tensor; }));
  const Dataset data(std::vector<int32_t>(100));
  Trainer trainer(shared(model), data, data,
                  {.batch = 2, .optimizer = {.group = job, .shard = true}, .graph = false});
  trainer.step();
  return memory::usage(device);
}

void check_split_bytes(const Group& group, Device device) {
  const size_t before = memory::usage(device).live;
  const memory::Usage alone = usage_of_a_step({}, 1, device),
                      split = usage_of_a_step(group, group.size(), device);
  for (const Role role : {Role::parameter, Role::gradient, Role::optimizer}) {
    const double ratio =
        static_cast<double>(split.live_by_role[role]) / static_cast<double>(alone.live_by_role[role]);
    MESSAGE(name_of(role), " on 1 of ", group.size(), " tensor ranks: ", ratio);
    CHECK(std::abs(ratio * group.size() - 1) < 0.01);
  }
  for (const int tensor : {1, group.size() == 4 ? 2 : group.size()}) {
    if (group.size() / tensor > 2) continue;  // The batch has two rows.
    const size_t peak = usage_of_a_step(group, tensor, device).peak - before;
    const StepSetup setup{.model = kWide,
                          .training = {.batch = 2, .optimizer = {.shard = true}},
                          .device = device,
                          .ranks = group.size(),
                          .tensor = tensor};
    const size_t planned = plan_step(setup).value_or(StepMeasurement()).peak_bytes;
    CHECK(static_cast<double>(planned) == doctest::Approx(static_cast<double>(peak)).epsilon(0.01));
  }
}

void check_split_model(const Group& group, Device device) {
  random::seed(3);
  const Gpt whole(kWide, device);
  Gpt model = whole.clone();
  model.split_over(group);
  const Tensor ids = random::integers({2, 8}, 8);
  const auto logits = [&](const Gpt& of) { return of.logits(ids).value().to_vector<double>(); };
  CHECK(largest_difference(logits(model), logits(whole)) < 1e-4);
  CHECK(generate(model, {1, 2}, {.tokens = 5, .temperature = 0, .graph = false}) ==
        generate(whole, {1, 2}, {.tokens = 5, .temperature = 0}));
  CHECK(model.parameters().element_count() == whole.parameters().element_count());
  CHECK(logits(model.clone()) == logits(whole));

  const std::vector<double> before = logits(model);
  save_model("split", {model});
  group.sum(0);
  CHECK(logits(load_model("split", {.device = device}).model) == logits(whole));
  model.parameters().copy_from(Gpt(kWide).parameters());
  CHECK(logits(model) != before);
  model.parameters().load("split");
  CHECK(logits(model) == before);

  CHECK_THROWS_WITH_AS(export_model("exported", {model}), doctest::Contains("clone() returns a whole one"),
                       Error);
  CHECK_THROWS_WITH_AS(model.split_over(group), doctest::Contains("already split"), Error);
  CHECK_THROWS_WITH_AS(Optimizer(model.parameters()), doctest::Contains("needs a group"), Error);
}

void on_each_tensor_rank(Device device) {
  const Group job = Group::world();
  REQUIRE(job.size() > 1);
  check_split_bytes(job, device);
  check_split_model(job, device);
  check_collectives(job, device);
  const Group same_parity = job.split([](int rank) { return rank % 2; });
  CHECK(same_parity.sum(job.rank() % 2) == (job.rank() % 2) * same_parity.size());
  check_collectives(same_parity, device);
  check_dropped_transfer(job, device);
}

}  // namespace

TEST_CASE("tensor ranks: every layout gives one process's losses, with and without LoRA" *
          doctest::skip(!has_mpi())) {
  check_tensor_losses(Device::cpu);
}
TEST_CASE("tensor ranks: the layouts give one process's losses [gpu]" *
          doctest::skip(!has_mpi() || !cuda_available())) {
  check_tensor_losses(Device::cuda);
}
TEST_CASE("tensor ranks: dropout, Muon, recomputation and packing give one process's losses" *
          doctest::skip(!has_mpi())) {
  check_other_options(Device::cpu);
}
TEST_CASE("tensor ranks: dropout, Muon, recomputation and packing give one process's losses [gpu]" *
          doctest::skip(!has_mpi() || !cuda_available())) {
  check_other_options(Device::cuda);
}

TEST_CASE("tensor ranks: the collective ops, the ledger, the plan and the files" *
          doctest::skip(!has_mpi())) {
  for (const int ranks : {2, 3, 4}) Job().check_on_each_rank(ranks, "on each tensor rank*cpu");
}
TEST_CASE("tensor ranks: the collective ops, the ledger, the plan and the files [gpu]" *
          doctest::skip(!has_mpi() || !cuda_available())) {
  Job().check_on_each_rank(2, "on each tensor rank*cuda");
}
// The two above launch these.
TEST_CASE("on each tensor rank, cpu" * doctest::skip()) { on_each_tensor_rank(Device::cpu); }
TEST_CASE("on each tensor rank, cuda" * doctest::skip()) { on_each_tensor_rank(Device::cuda); }

TEST_CASE("tensor ranks: a run that two saved resumes on one and on three" * doctest::skip(!has_mpi())) {
  TensorJob job(Device::cpu, kQwen3Form);
  for (const char* alone : {"base", "tuned"}) {
    const std::vector<Json> expected = job.rows(1, detail::join("--out ", alone));
    const std::vector<Json> first = job.rows(2, "--tensor 2 --out two --overwrite --stop-at 20");
    for (const int ranks : {1, 3}) {
      const std::string copy = detail::join(alone, ranks);
      std::filesystem::copy(job.folder / "two", job.folder / copy, std::filesystem::copy_options::recursive);
      std::vector<Json> rows = first;
      for (const Json& row :
           job.rows(ranks, detail::join("--resume --out ", copy, ranks > 1 ? " --tensor 3" : "")))
        rows.push_back(row);
      job.check_same(rows, expected, detail::join("resumed on ", ranks));
      const auto best = [&](const std::string& run) {
        return run_in(job.folder, "eval --json --device cpu --data a.txt --model " + run + "/best")
            .rows()
            .back()["loss"]
            .get<double>();
      };
      CHECK(std::abs(best(copy) - best(alone)) < 1e-4);
    }
    job.fine_tune("base");
  }
}

TEST_CASE("tensor ranks: a job's size must suit its layout" * doctest::skip(!has_mpi())) {
  const Job job;
  const auto on_four = [&](const char* layout) {
    return run_in(job.folder, job.flags + "--out run " + layout, on_ranks(4));
  };
  CHECK(on_four("--tensor 3").failed(1, "job's 4 ranks, but is 3. The numbers that would work are 1, 2, 4"));
  CHECK(on_four("--tensor 2 --ring 4")
            .failed(1, "2 groups of tensor ranks, but is 4. The numbers that would work are 1, 2"));
}

TEST_CASE("a group splits by colour, and a planned one transfers only in a dry run") {
  const Group job = Group::planned(12, 7), four = job.split([](int rank) { return rank / 4; });
  CHECK((four.size() == 4 && four.rank() == 3));
  const Group odd = four.split([](int rank) { return rank % 2; });
  CHECK((odd.size() == 2 && odd.rank() == 1));
  CHECK(odd == job.split([](int rank) { return rank == 5 || rank == 7; }));
  CHECK(job.split([](int rank) { return rank; }) == Group());
  CHECK_THROWS_AS(job.sum(1), Error);
  const memory::DryRun dry_run;
  CHECK(all_gather(Tensor::zeros({2, 3}), 1, four).shape() == Shape{2, 12});
}

TEST_CASE("a layout that cannot work is refused, with those that would") {
  const TempFolder folder;
  folder.write("a.txt", wordy_text(500));
  const auto refuses = [&](const std::string& arguments, const std::string& saying) {
    const Outcome outcome = run_in(folder, arguments + " --device cpu");
    CHECK_MESSAGE(outcome.failed(1, saying), outcome.errors);
  };
  refuses("plan --preset gpt2 --tensor 5", "The numbers that would work are 1, 2, 3, 4, 6, 12");
  refuses("plan --form llama --heads 8 --kv-heads 2 --tensor 4",
          "KV heads (2), hidden units (384). The numbers that would work are 1, 2\n");
  refuses("plan --tensor 2 --ring 2 --ranks 6", "multiple of --tensor times --ring, which is 4");
  refuses("plan --preset speedrun --tensor 2", "cannot be split");
  refuses("train --data a.txt --out run --tensor 2", "launch it with mpirun");

  Gpt model({.layers = 1, .heads = 2, .width = 16});
  model.blocks[0].mlp.down.replacement = [](const Linear& base, const Var& x, const Var& residual) {
    return base(x, residual);
  };
  CHECK_THROWS_WITH_AS(model.split_over(Group::planned(2)), doctest::Contains("no LoRA adapter"), Error);
  CHECK(model.parameters().tensor_ranks() == Group());
}
