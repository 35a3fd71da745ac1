// The command line. Exit codes: 0, 1 for an error, and 2 for wrong usage.
#include "flashtape/train/cli/program.h"

#include <csignal>
#include <cstring>
#include <thread>

#include "flashtape/train/cli/command.h"
#include "flashtape/train/cli/out_of_memory.h"

namespace ft::cli {
namespace {

constexpr const char* kGettingStarted = R"(Getting started:
  flashtape demo
  flashtape train --data my.txt --preset modern --minutes 2 --out runs/mine
  flashtape sample --model runs/mine --prompt "The "

`flashtape SUBCOMMAND --help` lists a subcommand's flags, with examples.
In a source checkout, `./run` builds and runs flashtape, and `./run lesson` lists the lessons.)";

// As the launchers tell it, so that no job has to be joined for a message.
bool is_later_rank() {
  return detail::environment("OMPI_COMM_WORLD_RANK",
                             detail::environment("PMI_RANK", detail::environment("SLURM_PROCID", "0"))) !=
         "0";
}

// Flashtape's own task is empty. Another gets the commands that suit what it has.
std::vector<std::unique_ptr<Command>> add_commands(CLI::App& app, const Task& task) {
  const bool is_flashtape = !task.model && !task.training.defined() && !task.objective.has_loss();
  const bool has_text = !task.model || task.tokenizer;
  std::vector<std::unique_ptr<Command>> commands;
  const auto offer = [&](bool suits, CLI::App& parent, std::initializer_list<AddCommand*> adders) {
    for (AddCommand* add : adders) {
      if (suits) commands.push_back(add(parent, task));
    }
  };
  offer(is_flashtape, app, {add_demo});
  offer(true, app, {add_train});
  offer(has_text, app, {add_sample, add_chat, add_generate, add_eval});
  offer(!task.model, app, {add_tokenize, add_export});
  offer(true, app, {add_report, add_compare, add_plan});
  offer(is_flashtape, app, {add_attend});
  CLI::App& bench =
      *app.add_subcommand("bench", is_flashtape ? "Time attention, decoding, generation or a training step"
                                                : "Time a training step")
           ->require_subcommand(1);
  offer(is_flashtape, bench, {add_bench_attention, add_bench_decode, add_bench_generate});
  offer(true, bench, {add_bench_step});
  // These come last, or the subcommands would inherit them.
  if (is_flashtape)
    bench.footer("Examples:\n  flashtape bench attention --seq 1024\n  flashtape bench step --preset tiny");
  if (is_flashtape) app.footer(kGettingStarted);
  return commands;
}

// Sets `group` if the command joins the other ranks of a job.
int parse_and_run(int argc, char** argv, const std::string& name, const Task& task, Group& group) {
  CLI::App app(task.name.empty()
                   ? "Flashtape trains small transformers, and shows what flash attention saves."
                   : task.name,
               name);
  app.set_version_flag("--version", "flashtape " FLASHTAPE_VERSION);
  app.require_subcommand(0, 1);
  const std::vector<std::unique_ptr<Command>> commands = add_commands(app, task);
  check_all_values(app);
  const auto chosen = [&] {
    const auto found =
        std::ranges::find_if(commands, [](const auto& command) { return command->app.parsed(); });
    return found == commands.end() ? nullptr : found->get();
  };

  Command* command = nullptr;
  try {
    app.parse(argc, argv);
    command = chosen();
    if (command == nullptr) return print_note(app.help()), 2;
    command->settings =
        command->flags.over(command->config.empty() ? Settings() : Settings::load(command->config));
    command->check_usage();
  } catch (const CLI::ParseError& error) {
    if (chosen() != nullptr && chosen()->joins_ranks() && is_later_rank()) return 0;  // rank 0 says it
    std::ostringstream message;  // it may repeat an argument
    const int code = app.exit(error, std::cout, message);
    print_note(message.str().substr(0, message.str().rfind('\n')));
    return code == 0 ? 0 : 2;
  }
  if (command->joins_ranks()) group = Group::world();
  command->apply_settings();
  const int code = command->run();
  if (code != 0 || output_error() == 0) return code;
  require(output_error() == EPIPE, "cannot write to standard output: ", std::strerror(output_error()));
  return 128 + SIGPIPE;
}

}  // namespace
}  // namespace ft::cli

int ft::program_main(int argc, char** argv, const Task& task) {
  using namespace cli;
  const std::string name = argc > 0 ? std::filesystem::path(argv[0]).filename().string() : "flashtape";
  std::signal(SIGXFSZ, SIG_IGN);  // a limit on file sizes is then an error like a full disk
  explain_out_of_memory_in_destructors();
  Group group;
  try {
    return parse_and_run(argc, argv, name, task, group);
  } catch (const std::exception& error) {
    // If every rank has this error, rank 0 ends the job before the others repeat it.
    if (group.rank() > 0) std::this_thread::sleep_for(std::chrono::seconds(2));
    const std::string who = group.rank() > 0 ? detail::join(", rank ", group.rank()) : "";
    if (dynamic_cast<const std::bad_alloc*>(&error) != nullptr) {
      print_out_of_memory();
    } else {
      print_note(detail::join(name, who, ": ", error.what()));
    }
    if (group.size() > 1) group.abort(1);
    return 1;
  }
}
