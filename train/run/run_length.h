// How long a run is when its steps are not given, and what a scaled preset makes of that length.
#pragma once

#include "flashtape/train/run/prepare.h"

namespace ft::detail {

// For a new model of a scaled preset, on a text of this many tokens. Where the settings leave them open, it
// sets the depth by the budget, if there is one, and the dropout and the weight decay by the passes over the
// text.
void fit_preset_to_text(Settings& settings, int vocab, int64_t tokens, TimeBudget* budget);

// The same for a model that is trained further, once the run's steps are known. It only ever raises the two,
// and leaves alone what was `given`.
void regularise_for_length(const Settings& given, Settings& settings, Prepared& parts, const Note& note);

// A preset's peak rate undoes much of what a trained model knows, and a short run on text cannot win that
// back.
void lower_rate_of_short_run(Settings& settings, Prepared& parts, const Note& note);

// Turns the epochs or minutes that were `asked` into steps, in the settings and in the parts' options. The
// minutes come after the steps that are done.
void resolve_length(const Settings& asked, Settings& settings, Prepared& parts, TimeBudget* budget,
                    int steps_done, const Note& note);

// The stretches of a run that is resumed at `step` with a total of `steps`, and had the settings `stored`.
std::vector<int> stretches_from_here(const Settings& stored, int step, int steps);

// The most steps that a run on these parts chooses by itself.
int most_steps(const Settings& settings, const Prepared& parts);

}  // namespace ft::detail
