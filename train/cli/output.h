// Results go to stdout, for people or as JSON lines. Progress and notes go to stderr.
#pragma once

#include <fmt/core.h>

#include <cstdint>
#include <string>
#include <vector>

#include "flashtape/core/files/json.h"
#include "flashtape/train/stopwatch.h"
#include "flashtape/train/trainer.h"

namespace ft::cli {

using detail::Json;
using detail::or_null;
using Fields = detail::JsonFields;

// Each erases the progress line first. Control codes, which may come from a file's name or contents, are
// shown as text.
void print_json(const Fields& fields);
void print_line(const std::string& text);
void print_note(const std::string& text);  // unless it is empty
// Text such as a model's, with no line end added. A file or a pipe gets it exactly, and a terminal with
// control codes as text.
void print_text(const std::string& text);

// For a command that has work to save: from now on, a closed pipe or a full disk behind stdout does not end
// it.
void outlive_output();
// The errno of the first such failure, or 0.
int output_error();

// One line that a terminal rewrites in place. Into a file or a pipe it is written every ten seconds.
void show_progress(const std::string& text);
void show_progress(const TrainReport& report, int steps, const std::string& label = "");
inline void show_reading(const std::string& text) { show_progress(text); }  // a name for one overload
void clear_progress();

// The held-out metrics if the report has any, or else the step's, each after the separator.
std::string describe_metrics(const TrainReport& report, const char* separator);
std::string format_seconds(double seconds);
std::string format_count(int64_t count);
// The model's form and sizes, or for a model of the user's, the name of its task.
std::string describe(const Model& model, const std::string& task_name);

}  // namespace ft::cli
