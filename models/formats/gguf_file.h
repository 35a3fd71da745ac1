// The GGUF container, version 3: keys with their values, a record for each tensor, and then the tensors'
// data.
#pragma once

#include "flashtape/core/files/files.h"
#include "flashtape/models/formats/gguf.h"

namespace ft::detail {

class GgufFile {
 public:
  static constexpr int kQ8Block = 32;

  // A value is a uint32_t, an int32_t, a float, a bool or a std::string, or a vector of one of those.
  template <class T>
  void set(const std::string& key, const T& value) {
    ++key_count_;
    append(keys_, key);
    if constexpr (std::ranges::range<T> && !std::is_same_v<T, std::string>) {
      append(keys_, kArrayType);
      append(keys_, type_of<typename T::value_type>());
      append(keys_, uint64_t{value.size()});
      for (const auto& item : value) append(keys_, item);
    } else {
      append(keys_, type_of<T>());
      append(keys_, value);
    }
  }

  // `values` is called when the file is written, so that only one tensor at a time is converted.
  void add_tensor(const std::string& name, const Shape& shape, GgufWeights type,
                  std::function<Tensor()> values);
  void write(const Path& path) const;

 private:
  static constexpr uint32_t kArrayType = 9;

  struct Entry {
    std::string name;
    GgufWeights type;
    std::function<Tensor()> values;
  };

  template <class T>
  static constexpr uint32_t type_of() {
    if constexpr (std::is_same_v<T, uint32_t>)
      return 4;
    else if constexpr (std::is_same_v<T, int32_t>)
      return 5;
    else if constexpr (std::is_same_v<T, float>)
      return 6;
    else if constexpr (std::is_same_v<T, bool>)
      return 7;
    else {
      static_assert(std::is_same_v<T, std::string>);
      return 8;
    }
  }

  template <class T>
  static void append(std::string& bytes, const T& number) {
    bytes.append(reinterpret_cast<const char*>(&number), sizeof(number));
  }
  static void append(std::string& bytes, const std::string& text) {
    append(bytes, uint64_t{text.size()});
    bytes += text;
  }

  std::string keys_, records_;
  uint64_t key_count_ = 0, data_bytes_ = 0;
  std::vector<Entry> tensors_;
};

// Sets the keys of the vocabulary, the special tokens and the chat template, for a model with `vocab` rows.
void set_tokenizer_keys(GgufFile& file, const Tokenizer& tokenizer, const CompanionFiles& companions,
                        int vocab);

}  // namespace ft::detail
