#include "support.h"

using namespace test;

namespace {

std::string file_of(const std::string& header, const std::string& data) {
  const uint64_t size = header.size();
  return std::string(reinterpret_cast<const char*>(&size), 8) + header + data;
}

std::string entry(const std::string& name, const std::string& dtype, const std::string& shape,
                  const std::string& offsets) {
  return "\"" + name + R"(":{"dtype":")" + dtype + R"(","shape":)" + shape + R"(,"data_offsets":)" + offsets +
         "}";
}

}  // namespace

TEST_CASE("safetensors keeps every dtype, scalars, empty and strided tensors, and metadata") {
  const TempFolder folder;
  Safetensors written{{{"scalar", Tensor::full({}, 3)}, {"empty", Tensor::zeros({0, 2})}},
                      {{"note", "\"é\""}}};
  for (const DType dtype : {DType::f32, DType::bf16, DType::f16, DType::f64, DType::i32, DType::boolean}) {
    written.tensors[std::string(name_of(dtype))] =
        random::normal({3, 5}, 4, DType::f32).to(dtype).transpose(0, 1);
  }
  write_safetensors(folder / "a", written);
  const Safetensors read = read_safetensors(folder / "a");
  CHECK(read.metadata.at("note") == "\"é\"");
  for (const auto& [name, tensor] : written.tensors) {
    CHECK(read.tensors.at(name).dtype() == tensor.dtype());
    CHECK(largest_difference(read.tensors.at(name), tensor) == 0);
  }
  CHECK_ERROR(write_safetensors(folder / "no/such/folder", written), "No such file");
}

TEST_CASE("a file that breaks the format gets a message that names it and the cause") {
  const TempFolder folder;
  const auto read = [&](const std::string& header, size_t bytes) {
    return read_safetensors(folder.write("bad.st", file_of(header, std::string(bytes, '\1'))));
  };
  const std::string a = entry("a", "F32", "[1]", "[0,4]");
  CHECK_ERROR(read("{" + a + "}", 3), "bad.st as safetensors: it is truncated");
  CHECK_ERROR(read("{" + a + "}", 5), "after its last tensor");
  CHECK_ERROR(read("{" + a + "," + a + "}", 4), "repeats the key");
  CHECK_ERROR(read("{" + a + "," + entry("b", "F32", "[1]", "[2,6]") + "}", 6), "gap or an overlap");
  CHECK_ERROR(read("{" + entry("a", "F32", "[2]", "[0,4]") + "}", 4), "4 bytes do not hold F32 [2]");
  CHECK_ERROR(read("{" + entry("a", "F32", "[-1]", "[0,4]") + "}", 4), "expected a whole number");
  CHECK_ERROR(read("{" + entry("a", "C64", "[1]", "[0,8]") + "}", 8), "dtype C64");
  CHECK_ERROR(read("{" + entry("a", "I64", "[1]", "[0,8]") + "}", 8), "does not fit 32 bits");
  CHECK_ERROR(read(std::string(100'000, '['), 0), "nested more than 32 deep");
  CHECK_ERROR(read_safetensors(folder.write("text", "this is not a tensor file")), "header size");
}

TEST_CASE("a damaged safetensors file reads or throws an Error, and nothing else") {
  const TempFolder folder;
  write_safetensors(folder / "good",
                    {{{"a", Tensor::zeros({2, 3})}, {"b", Tensor::zeros({4}, DType::boolean)}}});
  const std::string good = bytes_of(folder / "good");
  Dice dice(6);
  int refused = 0;
  for (int trial = 0; trial < 1000; ++trial) {
    std::string bytes = good.substr(0, dice.one_in(10) ? dice.between(1, std::ssize(good)) : good.size());
    bytes[dice.between(0, std::ssize(bytes) - 1)] = dice.pick({'9', '0', '-', '"', '[', '}', '\xFF', '\0'});
    refused +=
        error_of([&] { read_safetensors(folder.write("bad", bytes)); }).starts_with("cannot read") ? 1 : 0;
  }
  CHECK(refused > 500);
}
