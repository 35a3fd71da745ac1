// Lesson 8: where the memory and the time of a training step go, for four entries of the race.
// With the argument --ops, it lists the bytes that are live after each op instead.
#include "8_step.h"

#include <array>
#include <string>

#include "lesson.h"

struct Entry {
  const char* name;
  ft::StepSetup step;
  ft::StepMeasurement plan;
};

std::vector<Entry> race_entries() {
  const auto entry = [](const char* name, const ft::StepSetup& step) {
    return Entry{name, step, planned(step)};
  };
  ft::StepSetup with_muon = race_step(ft::Preset("gpt2"));
  with_muon.training.optimizer.muon = true;
  return {entry("gpt2", race_step(ft::Preset("gpt2"))), entry("gpt2+muon", with_muon),
          entry("modern", race_step(ft::Preset("modern", 6))),
          entry("speedrun", race_step(ft::Preset("speedrun", 6)))};
}

double mebibytes(size_t bytes) { return static_cast<double>(bytes) / (1 << 20); }

void print_memory(const std::vector<Entry>& entries) {
  std::printf("%-10s %11s %7s | %6s %6s %6s  (MiB)\n", "", "parameters", "tokens", "model", "saved", "peak");
  for (const auto& [name, step, plan] : entries)
    std::printf("%-10s %11ld %7ld | %6.0f %6.0f %6.0f\n", name, parameters_in(step), tokens_in(step),
                mebibytes(plan.model_bytes), mebibytes(plan.saved_bytes), mebibytes(plan.peak_bytes));
}

void print_live_bytes(const std::vector<Entry>& entries) {
  std::puts("entry pass op weight_bytes gradient_bytes optimiser_bytes saved_bytes temporary_bytes");
  for (const Entry& entry : entries) {
    for (const ft::OpRecord& op : entry.plan.ops) {
      std::printf("%s %s %s", entry.name,
                  op.backward            ? "backward"
                  : op.op == "optimizer" ? "update"
                                         : "forward",
                  op.op.c_str());
      for (const ft::Role role : ft::kRoles) std::printf(" %zu", op.live[role]);
      std::puts("");
    }
  }
}

// An H100's advertised peak rates: bf16 floating-point operations, and bytes of traffic, in a millisecond.
constexpr double kFlopsPerMs = 989e9, kBytesPerMs = 3.35e9;

double floor_ms(const ft::OpRecord& op) { return std::max(op.flops / kFlopsPerMs, op.bytes / kBytesPerMs); }

enum Part { linear, attention, logits, optimizer, other };
constexpr std::array kPartNames{"linear", "attention", "logits", "optimiser", "other"};

Part part_of(const ft::OpRecord& op) {
  if (op.op == "attention") return attention;
  if (op.op == "linear_cross_entropy") return logits;
  if (op.op == "optimizer") return optimizer;
  return op.op.starts_with("linear") || op.op.ends_with("_mlp") ? linear : other;
}

void print_heading(const char* title) {
  std::printf("\n%s\n%-10s", title, "");
  for (const char* part : kPartNames) std::printf(" %9s", part);
  std::printf(" %9s\n", "step");
}

// Prints the milliseconds of each part of a step, and returns their sum.
double print_times(const char* name, const std::vector<ft::OpRecord>& ops,
                   double (*ms_of)(const ft::OpRecord&)) {
  std::array<double, kPartNames.size()> parts{};
  for (const ft::OpRecord& op : ops) parts.at(part_of(op)) += ms_of(op);
  double total = 0;
  std::printf("%-10s", name);
  for (const double ms : parts) {
    std::printf(" %9.2f", ms);
    total += ms;
  }
  std::printf(" %9.2f\n", total);
  return total;
}

void print_measured_times(const std::vector<Entry>& entries) {
  print_heading(("Milliseconds, measured on " + ft::describe(ft::Device::cuda)).c_str());
  for (const Entry& entry : entries) {
    try {
      print_times(entry.name, ft::log_step(entry.step), [](const ft::OpRecord& op) { return op.ms; });
    } catch (const ft::OutOfMemory&) {
      std::printf("%-10s skipped: it does not fit this GPU\n", entry.name);
    }
  }
}

void lesson() {
  const std::vector<Entry> entries = race_entries();
  print_memory(entries);
  const ft::StepMeasurement& gpt2 = entries.front().plan;
  check(gpt2.saved_bytes > gpt2.peak_bytes / 2, "saved tensors are most of gpt2's peak");
  check(gpt2.attention_saved_bytes < gpt2.saved_bytes / 100, "m and l are under 1% of what gpt2 saves");

  print_heading("Floors: the least time on an H100, in milliseconds");
  std::vector<double> ms_per_token;
  ms_per_token.reserve(entries.size());
  for (const Entry& entry : entries)
    ms_per_token.push_back(print_times(entry.name, entry.plan.ops, floor_ms) / tokens_in(entry.step));
  check(ms_per_token.back() < ms_per_token.front() / 3,
        "for each token, speedrun's floor is under a third of gpt2's");

  if (ft::cuda_available()) print_measured_times(entries);
}

int main(int argc, char** argv) {
  const bool lists_ops = argc > 1 && std::string(argv[1]) == "--ops";
  return run_lesson(lists_ops ? [] { print_live_bytes(race_entries()); } : lesson);
}
