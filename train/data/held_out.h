// Which tokens are held out, when no other data is named for that.
#pragma once

#include "flashtape/train/data/corpus.h"

namespace ft::detail {

// Where each file ends in `all`, which are the tokens that were just read from the corpus.
std::vector<int64_t> file_ends(const Corpus& corpus, const Dataset& all,
                               const std::optional<Tokenizer>& tokenizer);

// Returns the tokens to train on, and about a tenth of them, up to `most`, to hold out. That is the end of a
// single file. Of several files, each gives its share from its middle, so that all of them are trained on,
// with their starts and their ends.
std::pair<Dataset, Dataset> hold_out(const Dataset& all, const std::vector<int64_t>& file_ends, int64_t most);

}  // namespace ft::detail
