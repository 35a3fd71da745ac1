// Opt-in, as <flashtape/program.h>. Link flashtape::program, which a build has if FLASHTAPE_PROGRAM is on.
#pragma once

#include "flashtape/train/task.h"

namespace ft {

// A whole main() for a task. It has the flashtape program's `train`, `compare`, `plan` and `bench step`, with
// all of their flags that do not describe a GPT or its text, and it runs under mpirun. It returns the exit
// code.
int program_main(int argc, char** argv, const Task& task);

}  // namespace ft
