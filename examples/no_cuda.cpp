// A build without CUDA compiles this in place of each of the lessons' .cu programs.
#include "lesson.h"

int main() { return skip_for_lack_of_a_gpu(); }
