// Trains a small GPT on a text file, and prints a sample:  train_gpt FILE [STEPS]
#include <flashtape/flashtape.h>

#include <iostream>
#include <string>

int main(int argc, char** argv) try {
  ft::require(argc >= 2, "usage: train_gpt FILE [STEPS]");
  const int steps = argc > 2 ? std::stoi(argv[2]) : 500;

  const std::string text = ft::read_text(argv[1]);
  const ft::Tokenizer tokenizer = ft::Tokenizer::characters(text);
  const ft::Dataset data(tokenizer.encode(text));

  const ft::Device device = ft::best_device();
  const ft::DType dtype = device == ft::Device::cuda ? ft::DType::bf16 : ft::DType::f32;
  const ft::GptConfig config{.layers = 2, .heads = 4, .width = 128, .context = 64, .vocab = tokenizer.size()};
  const ft::Gpt model(config, device, dtype);
  ft::AdamW optimizer(model.parameters(), {.learning_rate = 2e-3});

  for (int step = 1; step <= steps; ++step) {
    const auto [inputs, targets] = data.random_batch(/*batch=*/12, config.context, /*seed=*/0, step);
    ft::Tape tape;  // records while it lives; with no tape, nothing is saved
    const ft::Var loss = model.loss(inputs, targets);
    tape.backward(loss);
    optimizer.step();
    if (step == 1 || step % 50 == 0) std::cout << "step " << step << "  loss " << loss.item() << '\n';
  }

  std::cout << "peak memory " << ft::memory::format_bytes(ft::memory::usage(device).peak) << "\n\n";
  std::cout << tokenizer.decode(ft::generate(model, /*prompt=*/{0}, {.tokens = 200})) << '\n';
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
