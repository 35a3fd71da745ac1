// flashtape_parity MODEL IN OUT DTYPE: the logits of IN's `ids` [B, T]; 30 greedy tokens after its `prompt`,
// if it has one; and then the losses of one AdamW step on each of its `batches` [steps, B, T + 1], if it has
// them.
#include <flashtape/flashtape.h>

#include <iostream>

int main(int argc, char** argv) try {
  ft::require(argc == 5, "usage: flashtape_parity MODEL IN OUT DTYPE");
  const ft::DType dtype = ft::parse_dtype(argv[4]);
  const ft::Device device = dtype == ft::DType::f64 ? ft::Device::cpu : ft::best_device();
  const ft::Gpt model = ft::load_model(argv[1], {.device = device, .dtype = dtype}).model;
  const auto in = ft::read_safetensors(argv[2]).tensors;
  ft::Safetensors out{{{"logits", model.logits(in.at("ids")).value()}}};
  if (in.contains("prompt")) {
    out.tensors["greedy"] = ft::Tensor::from(
        ft::generate(model, in.at("prompt").to_vector<int32_t>(), {.tokens = 30, .temperature = 0}));
  }
  if (in.contains("batches")) {
    const ft::Tensor& batches = in.at("batches");
    const ft::Tensor losses = out.tensors["losses"] = ft::Tensor::empty({batches.dim(0)});
    ft::AdamW optimizer(model.parameters(), {.learning_rate = 1e-4});
    for (int step = 0; step < batches.dim(0); ++step) {
      const ft::Tensor batch = batches.select(0, step);
      const int64_t end = batch.dim(1);
      losses.select(0, step).copy_from(ft::train_step(
          model, optimizer, {{"inputs", batch.slice(1, 0, end - 1)}, {"targets", batch.slice(1, 1, end)}}));
    }
  }
  ft::write_safetensors(argv[3], out);
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
