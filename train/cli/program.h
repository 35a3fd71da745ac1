// Gives a Task of your own the flashtape command line. <flashtape/flashtape.h> leaves this header out:
// include it as <flashtape/program.h>, and link flashtape::program, which is built if FLASHTAPE_PROGRAM is
// on.
#pragma once

#include "flashtape/train/tasks/task.h"

namespace ft {

// A complete main() for a task, which returns the exit code. It offers `train`, `report`, `compare`, `plan`
// and `bench step`, without the flags for what the task brings itself. A language model with a tokenizer also
// gets `sample`, `chat` and `eval`. Training also runs under mpirun.
int program_main(int argc, char** argv, const Task& task);

}  // namespace ft
