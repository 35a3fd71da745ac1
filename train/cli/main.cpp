#include "flashtape/train/cli/commands.h"

int main(int argc, char** argv) { return ft::cli::run_program(argc, argv, nullptr); }
