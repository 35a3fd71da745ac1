#include "flashtape/train/data/data_source.h"

#include "flashtape/core/files/foreign.h"
#include "flashtape/core/shared_library.h"
#include "flashtape/train/data/data_files.h"

namespace ft {
namespace {

using namespace detail;

// The version that the module was built for, as 2301 for 23.1, or 0 if the build found no Arrow.
constexpr int kArrowVersion =
#include "flashtape/arrow_version.inc"  // written by CMake
    ;

// A package's module has no run path to Arrow, and so finds it only if it is already loaded.
SharedLibrary load_arrow_module(const Path& for_file) {
  const std::string file = "libflashtape_arrow.so", usual = "/.local/share/flashtape";
  SharedLibrary module{file};
  if (module.error().empty()) return module;
  const std::string folder = environment("FLASHTAPE_ARROW", environment("HOME") + usual);
  const std::string parquet = join("/libparquet.so.", kArrowVersion);
  if (SharedLibrary({folder + parquet, folder + "/pyarrow" + parquet}).error().empty())
    module = SharedLibrary{file};
  require(module.error().empty(), "cannot read ", for_file.native(),
          ", since Apache Arrow does not load from ", folder, " or the system (", module.error(),
          "). Install it with `python3 -m pip install --target ~", usual, " pyarrow",
          kArrowVersion != 0 ? join("~=", kArrowVersion / 100, '.', kArrowVersion % 100,
                                    ".0`, or set FLASHTAPE_ARROW to the folder that has it")
                             : "`, and build Flashtape again");
  return module;
}

RowReader open_table(const InputFile& file, bool is_parquet) {
  const SharedLibrary module = load_arrow_module(file.name);
  RowReader reader;
  try {
    module.function<decltype(flashtape_open_table)>("flashtape_open_table")(file.location.c_str(), is_parquet,
                                                                            parse_row, &reader);
  } catch (const Error& error) {
    const std::string start = bytes_at(open_for_reading(file.location).get(), 0, 512);
    if (!start.starts_with("PAR1") && !start.starts_with("ARROW1") && !start.starts_with('\xFF'))
      refuse_foreign(file.name, start);
    fail("cannot read ", file.name.native(), is_parquet ? " as Parquet: " : " as Arrow: ", error.what());
  }
  return reader;
}

}  // namespace

std::string RowPlace::to_string() const {
  return number == 0 ? file.string() : join(file.string(), ", ", unit, " ", number);
}

OpenText::OpenText(const InputFile& file, const TextOptions& options)
    : reader(file, options.encoding,
             "If it is text, name its encoding: --encoding gbk for Chinese, --encoding latin1 or cp1252 for "
             "Western languages, --encoding utf-16le, or another that iconv -l lists") {}

DataSource::DataSource(const InputFile& file, const TextOptions& options, Otherwise otherwise)
    : place_{file.name} {
  const bool reads_tables = options.rules == DataRules::current;
  if (reads_tables && is_arrow_table(file.name)) {
    InputFile seekable = file;
    seekable.keep();
    rows_ = open_table(seekable, has_extension(file.name, {".parquet", ".pq"}));
  } else {
    text_ = std::make_shared<OpenText>(file, options);
    text_->read_more();
    if (reads_tables && is_csv(file.name)) {
      rows_ = explaining("cannot read " + file.name.string() + " as CSV", [&] {
        return open_csv(text_, has_extension(file.name, {".csv"}) ? ',' : '\t', options);
      });
    } else if (is_json_lines(file.name) || otherwise == Otherwise::json ||
               (otherwise == Otherwise::json_if_it_starts_so && starts_like_json(text_->unread))) {
      rows_ = open_json(text_);
    }
  }
  if (rows_) place_.unit = rows_->unit;
}

std::string DataSource::cannot_read() const {
  return join("cannot read ", place_.file.native(), " as ", rows_->format);
}

RowBlock DataSource::read_block(size_t bytes) {
  return explaining(cannot_read(), [&] { return rows_->read(bytes); });
}

Row DataSource::make_row(const RowBlock& block, size_t index) const try {
  return block.make(index);
} catch (...) {
  rethrow_with(join(cannot_read(), ", at ", place_.unit, " ", block.numbers[index]));
}

std::optional<Row> DataSource::first_row() {
  const RowBlock block = read_block(1);
  return block.numbers.empty() ? std::nullopt : std::optional(make_row(block, 0));
}

void DataSource::make_rows(const RowBlock& block, const std::function<void(size_t, Row, int)>& use) const {
  const size_t rows = block.numbers.size(), tasks = std::clamp<size_t>(block.bytes >> 15, 1, rows);
  parallel_tasks(static_cast<int64_t>(tasks), [&](size_t task, int thread) {
    for (size_t i = rows * task / tasks; i < rows * (task + 1) / tasks; ++i) {
      Row row = make_row(block, i);
      try {
        use(i, std::move(row), thread);
      } catch (...) {
        rethrow_with("cannot use " + RowPlace{place_.file, block.numbers[i], place_.unit}.to_string());
      }
    }
  });
}

std::string read_text(const Path& path, const TextOptions& options) {
  return OpenText(path, options).read_all();
}

}  // namespace ft
