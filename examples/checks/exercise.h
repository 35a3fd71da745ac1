// What the exercises' checks share.
#pragma once

#include <algorithm>
#include <filesystem>
#include <iomanip>
#include <numeric>
#include <string>

#include "../lesson.h"

struct Gap {
  std::filesystem::path file;
  int line;
};

// Marks a gap for the student to fill.
[[noreturn]] inline void todo(const char* file = __builtin_FILE(), int line = __builtin_LINE()) {
  throw Gap{file, line};
}

using Values = std::vector<double>;

inline bool are_close(const Values& a, const Values& b) {
  return std::ranges::equal(a, b,
                            [](double x, double y) { return std::abs(x - y) <= 1e-6 * (1 + std::abs(y)); });
}

// What a likely mistake gives, and what to tell a student who has made it.
struct Mistake {
  Values result;
  const char* advice;
};

// Throws unless `found` is right. The error has the advice of the first mistake that explains the result, or
// else the `hint`.
inline void expect(const std::string& what, const Values& found, const Values& right,
                   const std::vector<Mistake>& mistakes, const std::string& hint) {
  if (are_close(found, right)) return;
  ft::require(found.size() == right.size(), what, " has ", found.size(), " numbers, but should have ",
              right.size(), ".");
  size_t at = 0;
  while (are_close({found[at]}, {right[at]})) ++at;
  const auto mistake =
      std::ranges::find_if(mistakes, [&](const Mistake& m) { return are_close(found, m.result); });
  ft::fail(found.size() > 1 ? "Element " + std::to_string(at) + " of " : "Your result for ", what, " is ",
           std::setprecision(14), std::round(found[at] * 1e4) / 1e4, ", but should be ",
           std::round(right[at] * 1e4) / 1e4, ".\n", mistake != mistakes.end() ? mistake->advice : hint);
}

struct Exercise {
  const char* title;
  std::string (*check)();  // It throws what is wrong, or returns a remark on the right answer.
};

// Returns the exit code, which is 0 if all are right.
inline int check_exercises(const std::vector<Exercise>& exercises) {
  size_t right = 0;
  for (const Exercise& exercise : exercises) {
    std::printf("%s: ", exercise.title);
    std::fflush(stdout);  // If the student's code crashes, this shows which exercise it was.
    try {
      std::printf("right\n%s\n\n", exercise.check().c_str());
      ++right;
    } catch (const Gap& gap) {
      std::printf("not done yet\nFill the gap in examples/exercises/%s, at line %d.\n\n",
                  gap.file.filename().c_str(), gap.line);
    } catch (const std::exception& error) {
      std::printf("WRONG\n%s\n\n", error.what());
    }
  }
  return right == exercises.size() ? 0 : 1;
}
