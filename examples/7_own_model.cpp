// Lesson 7: an op of our own, inside an encoder-decoder of our own, which learns to reverse digits.
#include <unistd.h>

#include <filesystem>
#include <string>

#include "lesson.h"

// y = max(x, 0)^2, so dx = 2 max(x, 0) dy.
ft::Var squared_relu(const ft::Var& x) {
  const ft::Var r = ft::relu(x.value());  // r is not tracked, and so neither is y.
  const ft::Var y = r * r;
  return ft::record("squared_relu", {x}, y.value(), {{"r", r.value()}}, [](ft::Backward& pass) {
    const ft::Var dx = 2 * pass.saved("r") * pass.output_grad();
    pass.add_grad(0, dx.value());
  });
}

// The same op as a formula, whose derivative is found for us.
ft::Var mapped_squared_relu(const ft::Var& x) {
  return ft::map([](auto a) { return where(a > 0, a * a, 0); }, x);
}

constexpr int kDigits = 10, kStart = kDigits, kLength = 8, kWidth = 32, kHeads = 4;

struct Attention {
  Attention(ft::Parameters& all, const std::string& name)
      : norm(all, name + ".norm", kWidth),
        q(all, name + ".q", kWidth, kWidth),
        k(all, name + ".k", kWidth, kWidth),
        v(all, name + ".v", kWidth, kWidth),
        out(all, name + ".out", kWidth, kWidth) {}

  // The queries come from x [B, Tq, C]. The keys and values come from `encoded` [B, Tk, C], if it is given,
  // and otherwise from x too.
  ft::Var operator()(const ft::Var& x, ft::Causal causal, const ft::Var& encoded = {}) const {
    const auto heads = [](const ft::Var& y) { return ft::reshape(y, {y.dim(0), y.dim(1), kHeads, -1}); };
    const ft::Var normed = norm(x), other = encoded.defined() ? encoded : normed;
    const ft::Var o = ft::attention(heads(q(normed)), heads(k(other)), heads(v(other)), {.causal = causal});
    return x + out(ft::reshape(o, x.shape()));
  }

  ft::Norm norm;
  ft::Linear q, k, v, out;
};

struct Mlp {
  Mlp(ft::Parameters& all, const std::string& name)
      : norm(all, name + ".norm", kWidth),
        up(all, name + ".up", kWidth, 2 * kWidth),
        down(all, name + ".down", 2 * kWidth, kWidth) {}

  ft::Var operator()(const ft::Var& x) const { return x + down(squared_relu(up(norm(x)))); }

  ft::Norm norm;
  ft::Linear up, down;
};

struct Reverser {
  ft::Parameters all;  // first, since the other members add to it
  ft::Var tokens = all.add("tokens", ft::random::normal({kDigits + 1, kWidth}, 0.1));
  ft::Var positions = all.add("positions", ft::random::normal({kLength, kWidth}, 0.1));
  Attention encoder_self{all, "encoder.self"}, decoder_self{all, "decoder.self"}, cross{all, "decoder.cross"};
  Mlp encoder_mlp{all, "encoder.mlp"}, decoder_mlp{all, "decoder.mlp"};
  ft::Norm encoder_norm{all, "encoder.norm", kWidth}, decoder_norm{all, "decoder.norm", kWidth};
  ft::Linear to_logits{all, "to_logits", kWidth, kDigits};

  ft::Var embed(const ft::Tensor& ids) const {
    return ft::embedding(tokens, ids) + ft::slice(positions, 0, 0, ids.dim(1));
  }
  ft::Var encode(const ft::Tensor& source) const {
    return encoder_norm(encoder_mlp(encoder_self(embed(source), ft::Causal::none)));
  }
  // For each of the tokens `so_far` [B, T], returns the logits of the digit that follows it: [B, T, 10].
  ft::Var decode(const ft::Tensor& so_far, const ft::Var& encoded) const {
    const ft::Var x = decoder_self(embed(so_far), ft::Causal::bottom_right);
    return to_logits(decoder_norm(decoder_mlp(cross(x, ft::Causal::none, encoded))));
  }
};

// [B, 1 + length]: the start token, and then each row of `source` backwards.
ft::Tensor answer_to(const ft::Tensor& source) {
  ft::Tensor answer = ft::Tensor::full({source.dim(0), 1 + kLength}, kStart, ft::DType::i32);
  for (int t = 0; t < kLength; ++t) answer.select(1, kLength - t).copy_from(source.select(1, t));
  return answer;
}

// The model's own answer: it takes its likeliest digit each time, and reads that back.
ft::Tensor generate(const Reverser& model, const ft::Tensor& source) {
  ft::Tensor answer = ft::Tensor::full({source.dim(0), 1 + kLength}, kStart, ft::DType::i32);
  const ft::Var encoded = model.encode(source);
  for (int t = 1; t <= kLength; ++t) {
    const ft::Var logits = model.decode(answer.slice(1, 0, t), encoded);
    answer.select(1, t).copy_from(ft::argmax(logits, -1).select(1, t - 1));
  }
  return answer;
}

std::string digits(const ft::Tensor& rows, int row) {
  std::string text;
  for (const int id : rows.select(0, row).to_vector<int32_t>())
    text += id == kStart ? "" : std::to_string(id);
  return text;
}

void lesson() {
  ft::check_gradients([](const std::vector<ft::Var>& in) { return squared_relu(in[0]); },
                      {ft::random::normal({4, 5})});
  std::puts("ok: squared_relu passes the gradient checker");  // or it would have thrown

  const ft::Var sample = ft::Var::parameter(ft::random::normal({4, 5}));
  const auto gradient_of = [&](const auto& op) {
    sample.zero_grad();
    ft::Tape tape;
    tape.backward(ft::sum(op(sample)));
    return sample.grad().to_vector();
  };
  check(gradient_of(mapped_squared_relu) == gradient_of(squared_relu), "ft::map finds the same gradient");

  const Reverser model;
  ft::AdamW optimizer(model.all, {.learning_rate = 3e-3});
  for (int step = 1; step <= 300; ++step) {
    const ft::Tensor source = ft::random::integers({32, kLength}, kDigits), answer = answer_to(source);
    const ft::Tensor first_eight = answer.slice(1, 0, kLength), last_eight = answer.slice(1, 1, 1 + kLength);
    ft::Tape tape;
    const ft::Var loss = ft::cross_entropy(model.decode(first_eight, model.encode(source)), last_eight);
    tape.backward(loss);
    optimizer.step();
    if (step == 1 || step % 100 == 0) std::printf("step %3d  loss %.3f\n", step, loss.item());
  }

  const ft::Tensor source = ft::random::integers({200, kLength}, kDigits);
  const ft::Tensor got = generate(model, source), wanted = answer_to(source);
  int right = 0;
  for (int b = 0; b < source.dim(0); ++b) right += digits(got, b) == digits(wanted, b);
  std::printf("%s -> %s\n%d of 200 new sequences reversed\n", digits(source, 0).c_str(),
              digits(got, 0).c_str(), right);
  check(right >= 196, "the model has learned to reverse");

  const std::string path =
      std::filesystem::temp_directory_path() / ("reverser-" + std::to_string(getpid()) + ".safetensors");
  model.all.save(path);
  const Reverser loaded;
  loaded.all.load(path);
  std::remove(path.c_str());
  check(generate(loaded, source).to_vector<int32_t>() == got.to_vector<int32_t>(),
        "the model that was read from the file gives the same answers");
}

int main() { return run_lesson(lesson); }
