// Gives a Task of your own the flashtape command line. <flashtape/flashtape.h> leaves this header out:
// include it as <flashtape/program.h>, and link flashtape::program, which is built if FLASHTAPE_PROGRAM is
// on.
#pragma once

#include "flashtape/train/task.h"

namespace ft {

// A complete main() for a task, which returns the exit code. It offers the commands `train`, `compare`,
// `plan` and `bench step`, without the flags that describe a GPT or its text. Training also runs under
// mpirun.
int program_main(int argc, char** argv, const Task& task);

}  // namespace ft
