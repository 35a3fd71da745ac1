#include "flashtape/train/cli/program.h"

int main(int argc, char** argv) { return ft::program_main(argc, argv, {}); }
