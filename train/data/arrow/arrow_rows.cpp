// Reads Parquet and Arrow files with Apache Arrow. This is a module of its own, which links nothing of
// Flashtape.
#include <arrow/array.h>
#include <arrow/extension_type.h>
#include <arrow/io/file.h>
#include <arrow/ipc/reader.h>
#include <arrow/record_batch.h>
#include <arrow/scalar.h>
#include <arrow/util/byte_size.h>
#include <parquet/arrow/reader.h>
#include <parquet/metadata.h>

#include "flashtape/train/data/row_reader.h"

namespace ft::detail {
namespace {

using Batch = std::shared_ptr<arrow::RecordBatch>;
using Batches = std::function<Batch()>;  // It returns null at the end.
using ParseJson = Row (*)(std::string_view);

void check(const arrow::Status& status) {
  if (!status.ok()) throw Error(status.message());
}

template <class T>
T checked(arrow::Result<T> result) {
  check(result.status());
  return std::move(result).ValueUnsafe();
}

class Converter {
 public:
  explicit Converter(ParseJson parse_json) : parse_json_(parse_json) {}

  // A struct has every field that any row has, and those that this one lacks are null. They are left out.
  Row fields(const arrow::FieldVector& names, const arrow::ArrayVector& columns, int64_t at,
             bool keeps_nulls) const {
    Row::object_t all;
    all.reserve(columns.size());
    for (size_t i = 0; i < columns.size(); ++i) {
      if (Row field = value(*columns[i], at); keeps_nulls || !field.is_null())
        all.emplace_back(names[i]->name(), std::move(field));
    }
    return Row(std::move(all));
  }

 private:
  template <class Array>
  static const Array& as(const arrow::Array& array) {
    return static_cast<const Array&>(array);
  }

  template <class Array>
  Row items(const arrow::Array& array, int64_t at) const {
    const auto& lists = as<Array>(array);
    Row all = Row::array();
    for (int64_t i = 0; i < lists.value_length(at); ++i)
      all.push_back(value(*lists.values(), lists.value_offset(at) + i));
    return all;
  }

  Row value(const arrow::Array& array, int64_t at) const {
    using arrow::Type;
    if (array.IsNull(at)) return nullptr;
    switch (array.type_id()) {
      case Type::BOOL: return as<arrow::BooleanArray>(array).Value(at);
      case Type::INT32: return as<arrow::Int32Array>(array).Value(at);
      case Type::INT64: return as<arrow::Int64Array>(array).Value(at);
      case Type::DOUBLE: return as<arrow::DoubleArray>(array).Value(at);
      case Type::STRING:
      case Type::BINARY: return as<arrow::BinaryArray>(array).GetView(at);
      case Type::LARGE_STRING:
      case Type::LARGE_BINARY: return as<arrow::LargeBinaryArray>(array).GetView(at);
      case Type::STRING_VIEW:
      case Type::BINARY_VIEW: return as<arrow::BinaryViewArray>(array).GetView(at);
      case Type::LIST:
      case Type::MAP: return items<arrow::ListArray>(array, at);
      case Type::LARGE_LIST: return items<arrow::LargeListArray>(array, at);
      case Type::FIXED_SIZE_LIST: return items<arrow::FixedSizeListArray>(array, at);
      case Type::STRUCT:
        return fields(array.type()->fields(), as<arrow::StructArray>(array).fields(), at, false);
      case Type::DICTIONARY:
        return value(*as<arrow::DictionaryArray>(array).dictionary(),
                     as<arrow::DictionaryArray>(array).GetValueIndex(at));
      case Type::EXTENSION: {
        Row stored = value(*as<arrow::ExtensionArray>(array).storage(), at);
        const bool is_json =
            as<arrow::ExtensionArray>(array).extension_type()->extension_name() == "arrow.json";
        return is_json ? parse_json_(stored.get_ref<const std::string&>()) : stored;
      }
      default: {
        const std::string text = checked(array.GetScalar(at))->ToString();
        return arrow::is_numeric(array.type_id())
                   ? parse_json_(text.find('n') == std::string::npos ? text : "null")
                   : Row(text);
      }
    }
  }

  ParseJson parse_json_;
};

// Pages are read as they are needed, so a large row group takes no more memory than a small one.
Batches open_parquet(const std::shared_ptr<arrow::io::ReadableFile>& file) {
  parquet::ReaderProperties pages;
  pages.enable_buffered_stream();
  pages.set_buffer_size(1 << 16);
  pages.set_page_checksum_verification(true);
  parquet::ArrowReaderProperties columns;
  columns.set_pre_buffer(false);
  parquet::arrow::FileReaderBuilder builder;
  check(builder.Open(file, pages));
  const std::shared_ptr<parquet::arrow::FileReader> table = checked(builder.properties(columns)->Build());
  const std::shared_ptr<parquet::FileMetaData> about = table->parquet_reader()->metadata();
  double row_bytes = 1;
  for (int i = 0; i < about->num_row_groups(); ++i) {
    const auto group = about->RowGroup(i);
    row_bytes = std::max(row_bytes, static_cast<double>(group->total_byte_size()) /
                                        static_cast<double>(std::max<int64_t>(1, group->num_rows())));
  }
  table->set_batch_size(static_cast<int64_t>(std::clamp((8 << 20) / row_bytes, 1.0, 8192.0)));
  const std::shared_ptr<arrow::RecordBatchReader> batches = checked(table->GetRecordBatchReader());
  return [table, batches] { return checked(batches->Next()); };
}

// `datasets` writes Arrow's format for streams, and other programs that for files.
Batches open_arrow(const std::shared_ptr<arrow::io::ReadableFile>& file) {
  if (checked(file->ReadAt(0, 6))->ToString() == "ARROW1") {
    return [batches = checked(arrow::ipc::RecordBatchFileReader::Open(file)), next = 0]() mutable {
      return next < batches->num_record_batches() ? checked(batches->ReadRecordBatch(next++)) : nullptr;
    };
  }
  check(file->Seek(0));
  return [batches = checked(arrow::ipc::RecordBatchStreamReader::Open(file))] {
    return checked(batches->Next());
  };
}

class TableRows {
 public:
  TableRows(Batches batches, ParseJson parse_json) : batches_(std::move(batches)), converter_(parse_json) {}

  RowBlock operator()(size_t bytes) try {
    while (batch_ == nullptr || used_ == batch_->num_rows()) {
      if ((batch_ = batches_()) == nullptr) return {};
      check(batch_->ValidateFull());
      used_ = 0;
      row_bytes_ = 1 + arrow::util::TotalBufferSize(*batch_) / std::max<int64_t>(1, batch_->num_rows());
    }
    const int64_t rows = std::min<int64_t>(
        batch_->num_rows() - used_,
        std::clamp<int64_t>(2 * static_cast<int64_t>(bytes) / row_bytes_, 1, kMostRowsInABlock));
    RowBlock block{.bytes = static_cast<size_t>(rows * row_bytes_)};
    for (int64_t i = 0; i < rows; ++i) block.numbers.push_back(++number_);
    block.make = [converter = converter_, names = batch_->schema()->fields(), columns = batch_->columns(),
                  first = used_](size_t index) {
      return converter.fields(names, columns, first + static_cast<int64_t>(index), true);
    };
    used_ += rows;
    return block;
  } catch (const parquet::ParquetException& error) {
    throw Error(error.what());
  }

 private:
  Batches batches_;
  Converter converter_;
  Batch batch_;
  int64_t used_ = 0, row_bytes_ = 1, number_ = 0;
};

}  // namespace
}  // namespace ft::detail

void flashtape_open_table(const char* path, bool is_parquet, ft::detail::ParseJson parse_json,
                          ft::detail::RowReader* reader) try {
  using namespace ft::detail;
  const auto file = checked(arrow::io::ReadableFile::Open(path));
  *reader = {is_parquet ? "Parquet" : "Arrow", "row", false,
             TableRows(is_parquet ? open_parquet(file) : open_arrow(file), parse_json)};
} catch (const parquet::ParquetException& error) {
  throw ft::Error(error.what());
}
